"""The options of `changeover push`."""

import json
import math
from typing import Annotated, Any

from typer import Argument, Option

from changeover.cli.push.display import watch
from changeover.errors import ChangeoverError
from changeover.sync.wording import worded

MAX_ENGINES = 256


def push(
    checkpoint: Annotated[
        str, Argument(help="A safetensors file or folder, or a name on the Hugging Face Hub.")
    ],
    to: Annotated[list[str], Option(metavar="URL...", help="SGLang or vLLM servers on this host.")],
    more: Annotated[list[str] | None, Argument(hidden=True, metavar="URL")] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    version: Annotated[
        int | None,
        Option(min=0, max=(1 << 62) - 1, help="The weights' version.", show_default="the engines' next"),
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Tensors of the checkpoint that aren't sent.")
    ] = None,
    frozen: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Parameters of the engine that keep their values.")
    ] = None,
    in_flight: Annotated[str, Option(help="drain, abort or keep the running requests.")] = "drain",
    keep_cache: Annotated[
        bool, Option("--keep-cache", help="Reuse prefixes that the old weights made.")
    ] = False,
    verify: Annotated[
        bool, Option(help="Compare checksums of the files and of the engines' weights.")
    ] = True,
    timeout: Annotated[float, Option(min=1, max=1e6, help="The most seconds without progress.")] = 300,
    as_json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Load a checkpoint into running engines. One that is damaged or doesn't fit leaves them as they were."""
    urls = [url.strip() for given in (*to, *(more or ())) for url in given.split(",") if url.strip()]
    if not 0 < len(urls) <= MAX_ENGINES:
        raise ChangeoverError(
            f"--to needs from 1 to {MAX_ENGINES} addresses, such as http://localhost:30000."
        )
    if checkpoint.startswith(("http://", "https://")):
        raise ChangeoverError("Name the checkpoint first: changeover push CHECKPOINT --to URL...")
    if math.isnan(timeout):
        raise ChangeoverError("--timeout must be a number.")

    from changeover.cli.push.deliver import deliver
    from changeover.cli.push.locate import locate
    from changeover.engines.dispatch import adapt
    from changeover.sources.safetensors import Checkpoint

    # Both are checked before an engine is asked to do anything, and the cheaper mistake is found first.
    policy: Any = in_flight.lower()
    flags = {"timeout": f"--timeout, which is {timeout:g} s", "in_flight": "--in-flight {}"}
    with worded(flags | {"ignore": "--ignore", "frozen": "--frozen"}):
        engine = adapt(urls, timeout=timeout, in_flight=policy, keep_cache=keep_cache, frozen=frozen or ())
        path = locate(checkpoint, revision)
        Checkpoint(path).tensors()
        report = deliver(
            path, engine, version=version, timeout=timeout, verify=verify, ignore=ignore or (), watch=watch
        )
    if as_json:
        fields = ("version", "seconds", "bytes", "fallback")
        print(json.dumps({name: getattr(report, name) for name in fields} | {"engines": len(urls)}))
    else:
        where = "the engine" if len(urls) == 1 else f"{len(urls)} engines"
        amount = f"{report.bytes / 1e9:.3g} GB in {report.seconds:.2f} s"
        print(f"Version {report.version} is in {where}: {amount}{', verified' if verify else ''}.")
