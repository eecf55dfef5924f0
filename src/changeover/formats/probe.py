"""Find which checkpoint tensors an engine keeps quantised, by watching where its loader puts them."""

from collections.abc import Mapping

import torch

from changeover.formats.base import Format
from changeover.layout.records import Spec, dtype_named
from changeover.tracing.check import families_of
from changeover.tracing.learn import culprits
from changeover.tracing.sandbox import Engine
from changeover.tracing.trace import Trace

_MAX_PASSES = 256


class _Probe(Trace):
    def __init__(self, engine: Engine, tensors: Mapping[str, Spec], dtype: str) -> None:
        super().__init__(engine, tensors)
        self._dtype = dtype_named(dtype)
        self.placed: set[str] = set()
        self.narrow: set[str] = set()

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        node = self.symbols.node_of(source)
        names = set(map(str, node.roots())) if node else set()
        self.placed |= names
        if target.dtype == self._dtype:
            self.narrow |= names
        return target


def kept_narrow(engine: Engine, format_: Format, tensors: Mapping[str, Spec]) -> set[str]:
    """Some loaders refuse a narrowing cast, and some any cast. So matrices are first offered narrow, and
    after a refusal, those with names like the refused one's are offered the other way.

    It raises nothing: the trace that follows says what is wrong.
    """
    left, narrow = dict(tensors), set()
    families, wide = families_of(tensors), set[object]()
    refused: set[str] = set()
    for _ in range(_MAX_PASSES):
        offered, stored = {}, {}
        for name, spec in left.items():
            if format_.applies_to(spec) and families[name] not in wide:
                stored[name + format_.stored_suffix] = name
                offered[name + format_.stored_suffix] = format_.stored(spec)
            else:
                offered[name] = spec
        probe, failed = _Probe(engine, offered, format_.dtype), set()
        try:
            probe.record()
        except Exception as error:
            failed = {stored.get(name, name) for name in culprits(probe, error)}
        narrow |= {stored.get(name, name) for name in probe.narrow}
        if not failed:
            break
        wide ^= {families.get(name, name) for name in failed}
        settled = {stored.get(name, name) for name in probe.placed} | (failed & refused)
        left = {name: spec for name, spec in left.items() if name not in settled}
        refused |= failed
    return {name for name in narrow if format_.applies_to(tensors[name])}
