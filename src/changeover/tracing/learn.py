"""Learn a recipe from an engine's own loader: trace what can be traced, and check the trace."""

import logging
import traceback
from collections.abc import Hashable, Mapping

import torch

from changeover.errors import MismatchError, describe, some
from changeover.layout.inventory import local_of
from changeover.layout.records import Layout, Spec
from changeover.tracing.check import Group, Samples, agrees, groups_of
from changeover.tracing.dry_run import DryRun
from changeover.tracing.recipe import Assign, Recipe
from changeover.tracing.sandbox import Engine, Sandbox
from changeover.tracing.symbolic import Symbolic
from changeover.tracing.trace import Trace

log = logging.getLogger("changeover")
MAX_PASSES = 8
"""Each pass withholds more tensors from the trace. After the last, the real loader gets them all."""


class _UnknownName(MismatchError):
    """The loader has nowhere to put the one tensor that this names."""


def learn(engine: Engine, tensors: Mapping[str, Spec], aliases: Mapping[str, str]) -> Recipe:
    """The recipe for a trainer that sends `tensors`. The engine is left as it was."""
    while True:
        try:
            return _learn(engine, Samples(tensors, aliases, engine.device))
        except _UnknownName as error:
            # Checkpoints hold a tied tensor once, so a loader need only know one of its names.
            (unknown,) = error.tensors
            first = aliases.get(unknown, unknown)
            tensors = {name: spec for name, spec in tensors.items() if name != unknown}
            if not any(aliases.get(name, name) == first for name in tensors):
                raise


def _learn(engine: Engine, samples: Samples) -> Recipe:
    tensors = samples.tensors
    withheld: set[str] = set()
    for _ in range(MAX_PASSES):
        outcome = _attempt(engine, samples, withheld)
        if isinstance(outcome, Recipe):
            break
        withheld = withheld | outcome if outcome - withheld else set(tensors)
    else:
        outcome = _attempt(engine, samples, set(tensors))
    assert isinstance(outcome, Recipe)
    # A flag that the loader sets may also steer it, so it stays under watch.
    assigned = [
        s.op for s in outcome.epilogue if isinstance(s.op, Assign) and not isinstance(s.args[0], bool)
    ]
    engine.inventory.expect_assignments([(op.container, op.key) for op in assigned])
    if outcome.fallback:
        log.warning(
            "the engine's loader can't be traced for %s, which will be assembled whole at every sync. "
            "If it does arithmetic on its input, let it copy first and do that on the parameter.",
            some(outcome.fallback),
        )
    return outcome


def _attempt(engine: Engine, samples: Samples, withheld: set[str]) -> Recipe | set[str]:
    """A recipe that leaves `withheld` to the real loader, or more tensors to withhold."""
    tensors = samples.tensors
    offered = {name: spec for name, spec in tensors.items() if name not in withheld}
    recipe, groups = Recipe(Layout({}, [])), []
    if offered:
        trace = Trace(engine, offered)
        try:
            trace.record()
        except Exception as error:
            if trace.error is not None:
                raise trace.error from None
            if not withheld:
                _raise_if_real(engine, samples, error)
            return set(map(str, trace.symbols.untraceable)) or culprits(trace, error)
        if trace.error is not None:
            raise trace.error
        if trace.strayed or trace.parted:
            return set(tensors)
        recipe, groups = trace.recipe, groups_of(trace.recipe)
        suspect = [g for g in groups if g.buffers & trace.suspect]
        if trace.symbols.untraceable or trace.suspect:
            return set(map(str, trace.symbols.untraceable)) | _tensors_of(suspect)

    touched: set[int] = set()
    if withheld:
        # A tensor that the trace left unused may have been waiting for one that was withheld.
        dry_run = DryRun(engine)
        try:
            dry_run.load(samples.real(name for name in tensors if name not in recipe.layout.tensors))
        except Exception as error:
            if offered:
                return set()
            raise _blame(dry_run, samples, error) from error
        # What the trace saw of the fallback's tensors, their values or their memory, would be out of date.
        if recipe.consulted & dry_run.written or (offered and dry_run.parted):
            return set(tensors)
        # In a load, the epilogue's writes may have come after the fallback's reads.
        if late := [g for g in groups if any(step.writes & dry_run.inputs for step in g.recipe.epilogue)]:
            return _tensors_of(late)
        recipe.fallback = [name for name in tensors if name in dry_run.taken or _empty(tensors[name])]
        recipe.covered += dry_run.overwritten
        touched = dry_run.inputs | dry_run.written

    patterns: dict[Hashable, list[Group]] = {}
    for group in groups:
        patterns.setdefault((group.pattern(), not touched.isdisjoint(group.buffers)), []).append(group)
    wrong = [
        group
        for alike in patterns.values()
        if not agrees(engine, alike[0], samples, recipe.fallback if touched & alike[0].buffers else [])
        for group in alike
    ]
    return _tensors_of(wrong) if wrong else recipe


def _empty(spec: Spec) -> bool:
    return 0 in spec.shape


def _tensors_of(groups: list[Group]) -> set[str]:
    return {name for group in groups for name in group.recipe.layout.tensors}


def _raise_if_real(engine: Engine, samples: Samples, error: Exception) -> None:
    """Tell a loader that rejects the weights from one that can't work on storage-less tensors."""
    dry_run = DryRun(engine)
    try:
        dry_run.load(samples.among_blanks(()))
    except Exception as again:
        if type(again) is type(error):
            raise _blame(dry_run, samples, again) from again


def _tensors_in_scope(error: Exception) -> list[torch.Tensor]:
    """The tensors in the local variables of the frames that raised, innermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [v for frame in frames[::-1] for v in frame.f_locals.values() if isinstance(v, torch.Tensor)]


def culprits(trace: Trace, error: Exception) -> set[str]:
    if trace.current is not None:
        return {trace.current}
    symbolic = next((t for t in _tensors_in_scope(error) if isinstance(t, Symbolic)), None)
    return set() if symbolic is None else set(map(str, symbolic.node.roots()))


def _blame(sandbox: Sandbox, samples: Samples, error: Exception) -> MismatchError:
    """A loader's own errors seldom name the tensor or both shapes, so find them."""
    name, what = sandbox.current, "the weights"
    if name is not None:
        what = f"{name} (shape {list(samples.tensors[name].shape)} on the trainer)"
    buffers = (sandbox.buffer_of(local_of(tensor)) for tensor in _tensors_in_scope(error))
    buffer = None if isinstance(error, LookupError) else next((b for b in buffers if b is not None), None)
    for entry in sandbox.engine.inventory.entries:
        if entry.local.view.buffer == buffer:
            what += f" for {entry.name} (shape {list(entry.local.size)} in the engine)"
            break
    message = (
        f"the engine's loader rejected {what}: {describe(error):.500}; build both sides from the same "
        "configuration, or list a tensor that has no effect on the logits in Sender(ignore=...)"
    )
    if name is None:
        return MismatchError(message)
    unknown = isinstance(error, KeyError | AttributeError | ValueError)
    return (_UnknownName if unknown else MismatchError)(message, tensors=[name])
