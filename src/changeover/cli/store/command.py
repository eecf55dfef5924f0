"""The options of the commands that read a store."""

import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from changeover.cli.push.display import watch
from changeover.errors import ChangeoverError, VerificationError

if TYPE_CHECKING:
    from changeover.store.history import History

Address = Annotated[str, Argument(metavar="STORE", help="s3://BUCKET/FOLDER or file:///FOLDER.")]
Timeout = Annotated[float, Option(min=1, max=1e6, help="The most seconds that a request may take.")]


@contextmanager
def opened(address: str, timeout: float) -> Iterator["History"]:
    from changeover.control.address import is_store, shown
    from changeover.store.history import History
    from changeover.store.objects import Store

    if math.isnan(timeout):
        raise ChangeoverError("--timeout must be a number.")
    if not is_store(address):
        raise ChangeoverError(f"{shown(address)} is not a store. Write s3://BUCKET/FOLDER or file:///FOLDER.")
    with closing(Store(address, timeout, f"--timeout, which is {timeout:g} s")) as store:
        yield History(store)


def versions(
    store: Address,
    timeout: Timeout = 60,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object for each version.")] = False,
) -> None:
    """List the versions in a store, in the order in which they were published."""
    from changeover.store.objects import Missing

    with opened(store, timeout) as history:
        sequences, damaged = history.sequences(), []
        if not sequences:
            raise ChangeoverError(f"{history.store} has no version. Check the address.")
        if not as_json:
            print(f"{'Version':>10}  {'Published (UTC)':19}  {'Full, MB':>12}  {'Delta, MB':>12}")
        for sequence in sequences:
            try:
                record = history.record(sequence)
            except Missing:  # pruned since the listing
                continue
            except VerificationError as error:
                damaged.append(str(error))
                continue
            time = datetime.fromtimestamp(record.time, UTC)
            sizes = {
                "full_bytes": record.full_bytes if record.full else None,
                "delta_bytes": record.delta_bytes if record.parent else None,
            }
            if as_json:
                print(json.dumps({"version": record.version, "published": time.isoformat()} | sizes))
            else:
                full, delta = ("-" if size is None else f"{size / 1e6:,.2f}" for size in sizes.values())
                print(f"{record.version:>10}  {time:%Y-%m-%d %H:%M:%S}  {full:>12}  {delta:>12}")
    if damaged:
        raise VerificationError("\n".join(damaged))


def export(
    store: Address,
    folder: Annotated[str, Argument(help="A new or empty folder.")],
    version: Annotated[int | None, Option(min=0, help="Which version.", show_default="the newest")] = None,
    timeout: Timeout = 60,
) -> None:
    """Write a version in a store as a checkpoint that transformers loads."""
    with opened(store, timeout) as history:
        from changeover.store.export import CONFIG, export

        record, path = history.find(version), Path(os.path.expanduser(folder))
        with watch(lambda: (history.store.done_bytes, history.store.total_bytes), "Reading", "Read"):
            export(history, record, path)
    print(f"Version {record.version} is in {folder}: {record.full_bytes / 1e9:.3g} GB, verified.")
    if not (path / CONFIG).exists():
        print(f"The trainer's model had no {CONFIG}. Copy the model's into that folder.", file=sys.stderr)
