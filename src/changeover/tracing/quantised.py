"""Find which checkpoint tensors an engine keeps in FP8, by watching where its loader puts them."""

from collections.abc import Mapping

import torch

from changeover.formats.fp8_block import FP8
from changeover.layout.records import WIDE, Spec, dtype_named
from changeover.tracing.check import unnumbered
from changeover.tracing.learn import culprits
from changeover.tracing.sandbox import Engine
from changeover.tracing.trace import Trace

_MAX_PASSES = 256


class _Probe(Trace):
    def __init__(self, engine: Engine, tensors: Mapping[str, Spec]) -> None:
        super().__init__(engine, tensors)
        self.placed: set[str] = set()
        self.narrow: set[str] = set()

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        node = self.symbols.node_of(source)
        names = set(map(str, node.roots())) if node else set()
        self.placed |= names
        if target.dtype == dtype_named(FP8):
            self.narrow |= names
        return target


def can_be_quantised(spec: Spec) -> bool:
    return spec.dtype in WIDE and len(spec.shape) > 1 and 0 not in spec.shape


def kept_in_fp8(engine: Engine, tensors: Mapping[str, Spec]) -> set[str]:
    """Some loaders refuse a narrowing cast, and some any cast. So matrices are first offered in FP8, and
    after a refusal, those with names like the refused one's are offered the other way.

    It raises nothing: the trace that follows says what is wrong.
    """
    left, narrow = dict(tensors), set()
    wide: set[str] = set()
    refused: set[str] = set()
    for _ in range(_MAX_PASSES):
        offered = {
            name: Spec(spec.shape, FP8) if can_be_quantised(spec) and unnumbered(name) not in wide else spec
            for name, spec in left.items()
        }
        probe, failed = _Probe(engine, offered), set()
        try:
            probe.record()
        except Exception as error:
            failed = culprits(probe, error)
        narrow |= probe.narrow
        if not failed:
            break
        wide ^= set(map(unnumbered, failed))
        settled = probe.placed | (failed & refused)
        left = {name: spec for name, spec in left.items() if name not in settled}
        refused |= failed
    return {name for name in narrow if can_be_quantised(tensors[name])}
