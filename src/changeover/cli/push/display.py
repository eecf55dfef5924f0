"""The progress bar, on standard error."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

_PERIOD_SECONDS = 0.1


@contextlib.contextmanager
def watch(
    gauge: Callable[[], tuple[int, int]], doing: str = "Copying", did: str = "Copied"
) -> Iterator[None]:
    """Where standard error isn't a terminal, it gets a line for each tenth."""
    console, stop = Console(stderr=True), threading.Event()
    columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TransferSpeedColumn()
    bar = Progress(*columns, console=console, redirect_stdout=False, disable=not console.is_interactive)
    task, tenths = bar.add_task("Checking", total=None), 0

    def update() -> None:
        nonlocal tenths
        done, total = gauge()
        if total:
            bar.update(task, description=doing, completed=done, total=total)
            if bar.disable and 10 * done // total > tenths:
                tenths = 10 * done // total
                print(f"{did} {done / total:.0%} of {total / 1e9:.3g} GB", file=sys.stderr, flush=True)

    def follow() -> None:
        while not stop.wait(_PERIOD_SECONDS):
            update()

    follower = threading.Thread(target=follow, name="changeover-progress", daemon=True)
    with contextlib.nullcontext() if bar.disable else bar:
        follower.start()
        try:
            yield
        finally:
            stop.set()
            follower.join(10)
        update()
