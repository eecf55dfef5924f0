"""Real syncs between two processes, on the CPU and for each ordered pair of GPUs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from changeover.cli.doctor.findings import Finding, failure, ok, warning
from changeover.cli.doctor.trial import Outcome, Trial
from changeover.engines.local.workers import Workers
from changeover.errors import ChangeoverError, some

_NAME = "sharing"
_REMEDY = (
    "Let both processes share PID and IPC namespaces (--pid=host --ipc=host for two containers), and see "
    "`nvidia-smi topo -p2p r` for pairs that the hardware or its IOMMU keeps apart."
)


def sharing(devices: Sequence[str], timeout: float, *, narrow: bool = False) -> Iterator[Finding]:
    """`devices` are GPUs' UUIDs, or "cpu"."""
    try:
        outcomes = run_trial(Trial(list(devices), narrow, timeout))
    except ChangeoverError as error:
        yield failure(_NAME, f"The trial didn't finish: {error}", "See its output above, or raise --timeout.")
        return
    yield from judge(outcomes, on_cpu=devices[0] == "cpu", narrow=narrow)


def run_trial(trial: Trial) -> list[Outcome]:
    count = len(trial.devices)
    workers = Workers("changeover.cli.doctor.trial", 2 * count, Outcome, "trial")
    try:
        workers.send(trial, trial.timeout)
        # A process reports its own timeout, so it gets longer.
        return [workers.next(set(range(2 * count)), 2 * trial.timeout)[1] for _ in range(2 * count * count)]
    finally:
        workers.close()


def judge(outcomes: Sequence[Outcome], *, on_cpu: bool, narrow: bool) -> Iterator[Finding]:
    """Pairs that fared alike are one finding."""
    results: dict[tuple[int, int], Outcome] = {}
    # There is one from each side. The first error is the cause, and only the sender has routes.
    for outcome in outcomes:
        known = results.get(pair := (outcome.source, outcome.target))
        if known is None or (known.error is None and (outcome.error or outcome.routes)):
            results[pair] = outcome
    alike: dict[tuple[str | None, tuple[str, ...]], list[str]] = defaultdict(list)
    for (source, target), outcome in sorted(results.items()):
        alike[outcome.error, tuple(outcome.routes)].append(f"{source} to {target}")
    for (error, routes), pairs in alike.items():
        where = (
            f"all {len(pairs)} pairs of GPUs" if len(pairs) == len(results) > 1 else f"GPU {some(pairs, 8)}"
        )
        where = "Between processes, " + ("on the CPU" if on_cpu else where)
        where += ", each seeing only its own GPU" if narrow else ""
        if error is not None:
            yield failure(_NAME, f"{where}: {error}", "Follow that message, and any finding above.")
        elif set(routes) == {"direct"}:
            yield ok(_NAME, f"{where}: exact and direct, from torch's memory and from an arena.")
        else:
            text = f"exact but slower: {routes[0]} from torch's memory, {routes[-1]} from an arena."
            hint = "Check the allocator's settings. " if routes[-1] == "direct" else ""
            yield warning(_NAME, f"{where}: {text}", hint + _REMEDY)
    if strays := sorted({gpu for outcome in outcomes for gpu in outcome.strays}):
        yield warning(
            _NAME,
            f"Syncs gave processes on other GPUs a context on {some(strays)}. Each takes memory there.",
            "Show each process only its own GPU, with CUDA_VISIBLE_DEVICES, or leave room for them.",
        )
