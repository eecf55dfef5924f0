"""The options of `changeover push`."""

import json
import math
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from changeover.cli.push.display import watch
from changeover.cli.store.command import opened
from changeover.errors import ChangeoverError
from changeover.sync.wording import worded

if TYPE_CHECKING:
    from changeover.sync.report import Report

MAX_ENGINES = 256
_PHRASES = {
    "give the trainer a tcp:// address": "give --address tcp://IP:0, with an IP address of this host",
    "trainer rank 0's host": "this host",
    "rank 0's host": "this host",
}


def push(
    checkpoint: Annotated[
        str, Argument(help="A safetensors file or folder, a name on the Hugging Face Hub, or a store.")
    ],
    to: Annotated[list[str], Option(metavar="URL...", help="SGLang or vLLM servers.")],
    more: Annotated[list[str] | None, Argument(hidden=True, metavar="URL")] = None,
    follow: Annotated[
        bool, Option("--follow", help="Push each new version in the store, until interrupted.")
    ] = False,
    address: Annotated[
        str | None, Option(metavar="tcp://IP:0", help="Where engines on other hosts reach this command.")
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    version: Annotated[
        int | None,
        Option(
            min=0,
            max=(1 << 62) - 1,
            help="The weights' version.",
            show_default="the engines' next, or a store's newest",
        ),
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

    from changeover.cli.push import deliver
    from changeover.cli.push import follow as stores
    from changeover.cli.push.locate import locate
    from changeover.control.address import is_store, is_tcp, shown
    from changeover.engines.dispatch import adapt
    from changeover.sources.safetensors import Checkpoint

    stored = "://" in checkpoint
    if follow and (version is not None or not is_store(checkpoint)):
        raise ChangeoverError("--follow needs a store, such as s3://BUCKET/FOLDER, and no --version.")
    if stored and revision is not None:
        raise ChangeoverError("--revision is for a model on the hub. For a store, give --version.")
    if address is not None and not is_tcp(address):
        raise ChangeoverError(
            f"--address is {shown(address)}. Give tcp://IP:0, with an IP address of this host."
        )

    def tell(report: "Report") -> None:
        if as_json:
            fields = ("version", "seconds", "bytes", "wire_bytes", "fallback")
            line = json.dumps({name: getattr(report, name) for name in fields} | {"engines": len(urls)})
        else:
            where = "the engine" if len(urls) == 1 else f"{len(urls)} engines"
            amount = f"{report.bytes / 1e9:.3g} GB in {report.seconds:.2f} s"
            line = f"Version {report.version} is in {where}: {amount}{', verified' if verify else ''}."
        print(line, flush=True)

    # Both are checked before an engine is asked to do anything, and the cheaper mistake is found first.
    policy: Any = in_flight.lower()
    flags = {"timeout": f"--timeout, which is {timeout:g} s", "in_flight": "--in-flight {}"}
    with worded(flags | {"ignore": "--ignore", "frozen": "--frozen"}, _PHRASES):
        engine = adapt(urls, timeout=timeout, in_flight=policy, keep_cache=keep_cache, frozen=frozen or ())
        delivering = partial(
            deliver.delivering,
            engine=engine,
            address=address,
            timeout=timeout,
            verify=verify,
            ignore=ignore or (),
            watch=watch,
            delta=follow and verify and address is not None,
        )
        if stored:
            with opened(checkpoint, timeout) as history:
                if not follow:
                    return tell(stores.push_version(history, version, delivering))
                with closing(stores.follow(history, delivering)) as reports:
                    for report in reports:
                        tell(report)
        else:
            Checkpoint(path := locate(checkpoint, revision)).tensors()
            with delivering(path) as send:
                tell(send(version))
    return None
