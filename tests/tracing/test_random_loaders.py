"""Random loaders, which mix copies, arithmetic and assignments, against their own real runs."""

import random
from collections import Counter
from itertools import count

import torch

from changeover import ChangeoverError
from tests.support.weights import Tensors, assert_same, checkpoint, syncs

SPEC = dict.fromkeys("abc", (4, 4))
SOURCES = ["t", "t", "t", "t.t()", "t * 2", "t.flip(0)", "torch.cat([t[2:], t[:2]])"]
LOADS = [
    "{w}.copy_({t})",
    "{w}.copy_({t})",
    "{w}.data = ({t}).clone()",
    "{w}[:2], {w}[2:] = t[:2], ({t})[2:]",
]
EXTRAS = [
    "{x}{part}.mul_(2)",
    "{x}{part}.fill_(3)",
    "{x}{part}.add_({y}{part}.clone())",
    "{x}.div_({y}.abs().max().item() + 1)",
    "{x}.data = {y}.t().contiguous()",
    "m.d{part}.copy_({y}{part} * 2)",
    "m.d = {y} * 2",
    "m.d = {y}.t()",
    "m.new = {x} + {y}",
    "m.new = {y}.t()",
]


def draw_loader(draw):
    def extras():
        while draw.random() < 0.45:
            x, y, part = draw.choice("abcd"), draw.choice("abc"), draw.choice(["", "", "[2:]", "[:, 1]"])
            yield draw.choice(EXTRAS).format(x=f"m.{x}", y=f"m.{y}", part=part)

    lines = ["def load_weights(m, weights):", " for name, t in weights:"]
    for name in SPEC:
        load = draw.choice(LOADS).format(w=f"m.{name}", t=draw.choice(SOURCES))
        lines.append(f"  if name == {name!r}: " + "; ".join([load, *extras()]))
    return "\n ".join(["\n".join(lines), *extras()])


def engine(code, *versions):
    exec(code, {"torch": torch}, methods := {})
    module = type("Engine", (Tensors,), methods)(checkpoint(SPEC, -1))
    module.d = torch.ones(4, 4)
    with torch.no_grad():
        for version in versions:
            module.load_weights(checkpoint(SPEC, version).items())
    return module


def is_sound(code):
    """Whether it runs, and what it leaves depends only on what it is given."""
    try:
        assert_same(engine(code, 0, 1, 2), engine(code, 2))
    except (AssertionError, RuntimeError):
        return False
    return True


def outcome(address, seed):
    """A sync is exact, or is refused before it writes."""
    draw = random.Random(seed)
    code = next(filter(is_sound, (draw_loader(draw) for _ in count())))
    module, version, fallback = engine(code, 0), 0, None
    try:
        for _, (report, _) in syncs(address, SPEC, module):
            assert_same(module, engine(code, version := report.version))
            fallback = report.fallback
    except ChangeoverError as error:
        assert "same memory" in str(error) or "no engine rank takes" in str(error), code
        assert_same(module, engine(code, version))
        return "refused"
    except AssertionError as error:
        error.add_note(f"seed {seed}:\n{code}")
        raise
    return "untraced" if fallback == len(SPEC) else "traced"


def test_syncs_are_exact_and_few_are_refused(address):
    """Refusing everything, or leaving everything to the real loader, would be exact too."""
    outcomes = Counter(outcome(f"{address}{seed}", seed) for seed in range(40))
    assert outcomes["refused"] <= 8 and outcomes["traced"] >= 15, outcomes
