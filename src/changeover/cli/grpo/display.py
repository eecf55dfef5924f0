"""Show a run: results on standard output, progress on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator

import msgspec
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from changeover.cli.grpo.job import Status, Step

_COLUMNS: dict[str, Callable[[Step], str]] = {
    "step": lambda step: str(step.step),
    "reward": lambda step: f"{step.reward:.3f}",
    "sync s": lambda step: f"{step.sync_seconds:.3f}",
    "hand-over s": lambda step: f"{step.handover_seconds:.3f}",
    "generate s": lambda step: f"{step.generate_seconds:.2f}",
    "train s": lambda step: f"{step.train_seconds:.2f}",
    "sync GB/s": lambda step: f"{step.sync_gb_per_second:.2f}",
    "log-prob gap": lambda step: f"{step.logprob_gap:.1e}",
}
_SKIPPED: dict[str, Callable[[Step], str]] = {
    "sent MB": lambda step: f"{step.sync_bytes / 1e6:.1f}",
    "skipped MB": lambda step: f"{step.skipped_bytes / 1e6:.1f}",
}


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show(events: Iterable[Status | Step], as_json: bool, *, skipped: bool = False) -> list[Step]:
    columns = _COLUMNS | (_SKIPPED if skipped else {})
    steps: list[Step] = []
    with _progress() as announce:
        for event in events:
            if isinstance(event, Status):
                announce(event.text)
                continue
            announce(None)
            if as_json:
                print(msgspec.json.encode(msgspec.structs.asdict(event)).decode(), flush=True)
            else:
                if not steps:
                    print("  ".join(columns))
                print("  ".join(cell(event).rjust(len(name)) for name, cell in columns.items()), flush=True)
            steps.append(event)
    return steps


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str | None], None]]:
    """A function that shows the current phase, or with None clears it so that a result can be printed."""
    console = Console(stderr=True)
    if not console.is_interactive:
        start = time.monotonic()
        yield lambda text: note(f"[{time.monotonic() - start:4.0f} s] {text}") if text else None
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    progress = Progress(
        *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4
    )
    task = progress.add_task("Starting the trainer ranks")

    def announce(text: str | None) -> None:
        if text is None:
            progress.stop()
        else:
            progress.update(task, description=text)
            progress.start()

    with progress:
        yield announce
