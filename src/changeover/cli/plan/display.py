"""A plan as text, and its traffic as a picture."""

import math
from xml.sax.saxutils import escape

import numpy as np

from changeover.cli.plan.estimate import Outcome, gigabytes
from changeover.cli.plan.traffic import by_host

_MOST_ROWS = 16
_MOST_CELLS = 64


def text(outcome: Outcome) -> str:
    hardware, memory, times = outcome.hardware, outcome.memory, outcome.estimated_seconds
    lines = [
        f"{outcome.model}: {outcome.tensors:,} tensors, {gigabytes(outcome.model_bytes)}, on {hardware.gpus} "
        f"GPUs. Engine replicas: {outcome.replicas}.",
        "",
        f"{'Ranks':14}{'each sends':>26}{'each receives':>26}",
    ]
    step = -(-hardware.gpus // _MOST_ROWS)
    for start in range(0, hardware.gpus, step):
        last = min(start + step, hardware.gpus) - 1
        sent, received = (_span(loads[start : last + 1]) for loads in (outcome.sent, outcome.received))
        lines.append(f"{f'{start} to {last}' if last > start else str(start):14}{sent:>26}{received:>26}")
    lines += ["", "The busiest links"]
    lines += [f"  {link.name:28}{gigabytes(link.bytes):>12}{link.seconds:10.3f} s" for link in outcome.links]
    if outcome.network_lower_bound:
        ratio = outcome.network_bytes / outcome.network_lower_bound
        lines.append(
            f"  The network's is {ratio:.2f}x its lower bound, {gigabytes(outcome.network_lower_bound)}."
        )
    lines += [
        "",
        f"Memory on the fullest GPU, beside the reserve of {gigabytes(hardware.reserve)}",
    ]
    lines += [f"  {phase:28}{gigabytes(nbytes):>12}" for phase, nbytes in memory.phases.items()]
    if outcome.network_peers:
        lines.append(
            f"  Of the reserve, rings and {outcome.network_peers} NCCL peers take an estimated "
            f"{gigabytes(outcome.network_memory)}"
            + (": raise it." if outcome.network_memory > hardware.reserve else ".")
        )
    if memory.phases["train"] > hardware.gpu_memory - hardware.reserve:
        lines.append(
            "  Training doesn't fit, even before activations, unless the optimizer stays on the host."
        )
    lines += [
        f"  The KV cache can have {gigabytes(memory.kv_cache)}"
        + ("." if memory.kv_tokens is None else f": {memory.kv_tokens:,} tokens a replica."),
        f"  Set gpu_memory_utilization, or mem_fraction_static, to {memory.gpu_memory_utilization:.2f}, "
        f"and leave_free to {memory.leave_free:.2f}.",
        "  With {:.2f} and {:.2f} instead, the trainer's parameters stay on the GPU.".format(
            *memory.keeping_parameters
        )
        if memory.keeping_parameters
        else "  The trainer's parameters can't stay on the GPU during a rollout.",
        f"  A host pins up to {gigabytes(memory.pinned_per_host)} for the offloaded trainer.",
        "",
        "Estimated times, with every link at its full rate",
        f"  {'sync':28}{times.sync:10.3f} s",
        f"  {'gather and broadcast':28}{times.gather_and_broadcast:10.3f} s",
        f"  {'offload and reload':28}{times.offload_and_reload:10.3f} s",
    ]
    return "\n".join(lines)


def _span(loads: list[int]) -> str:
    low, high = gigabytes(min(loads)), gigabytes(max(loads))
    return low if low == high else f"{low} to {high}"


def picture(outcome: Outcome, matrix: np.ndarray) -> str:
    """SVG: a cell for each pair of GPUs, or with many, of hosts."""
    unit = "GPU" if len(matrix) <= _MOST_CELLS else "host"
    cells = matrix if unit == "GPU" else by_host(matrix, outcome.hardware.gpus_per_host)
    count, left, top, side = len(cells), 60, 70, 512
    size = side / count

    def label(x: float, y: float, words: str, more: str = "") -> str:
        return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="middle" {more}>{escape(words)}</text>'

    printable = "".join(character for character in outcome.model if character.isprintable())
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        label(left + side / 2, 20, f"{printable[-50:]}: the darkest cell is {gigabytes(cells.max())}"),
        label(left + side / 2, 42, f"to the engine on {unit}"),
        label(-top - side / 2, 20, f"from the trainer on {unit}", 'transform="rotate(-90)"'),
        f'<rect x="{left}" y="{top}" width="{side}" height="{side}" fill="none" stroke="#bbb"/>',
    ]
    for number in range(0, count, math.ceil(count / 16)):
        middle = (number + 0.5) * size
        parts += [label(left + middle, top - 8, str(number)), label(left - 16, top + middle + 4, str(number))]
    for (source, target), nbytes in np.ndenumerate(cells):
        if nbytes:
            parts.append(
                f'<rect x="{left + target * size:.2f}" y="{top + source * size:.2f}" width="{size:.2f}" '
                f'height="{size:.2f}" fill="#17456e" opacity="{0.06 + 0.94 * nbytes / cells.max():.2f}">'
                f"<title>{source} to {target}: {gigabytes(nbytes)}</title></rect>"
            )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {left + side + 16} {top + side + 16}" '
        'font-family="sans-serif" font-size="12" fill="#222">\n' + "\n".join(parts) + "\n</svg>\n"
    )
