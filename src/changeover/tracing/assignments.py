"""Find what a loader has assigned to a module's attributes, and put back what was there."""

from collections.abc import Iterable, Iterator
from operator import is_
from typing import Any, NamedTuple

from torch import nn

from changeover.layout.attributes import Nest, items_of, tensors_within

ABSENT: Any = object()


class Change(NamedTuple):
    """Either value may be ABSENT."""

    container: Any
    key: Any
    old: Any
    new: Any
    is_flag: bool
    """Something of the module's own became True or False. Engines mark stale caches that way."""


class Assignments:
    """Shallow copies of a module's containers, taken before a loader runs."""

    def __init__(self, module: nn.Module, nests: Iterable[Nest]) -> None:
        registries = [
            Nest(container, shared=False)
            for part in module.modules()
            for container in (
                part._parameters,
                part._buffers,
                part._modules,
                part._non_persistent_buffers_set,
            )
        ]
        self._saved = [
            (nest, dict(nest.container) if isinstance(nest.container, dict) else list(nest.container))
            for nest in (*registries, *nests)
        ]

    def changes(self) -> Iterator[Change]:
        for nest, before in self._saved:
            for key, old, new in _changes(nest.container, before):
                yield Change(nest.container, key, old, new, isinstance(new, bool) and not nest.shared)

    def undo(self) -> None:
        """Other threads may be reading the module, so nothing that stays is ever absent."""
        for nest, before in self._saved:
            container = nest.container
            if isinstance(container, set) and not nest.shared:
                container.intersection_update(before)
                container.update(before)
            for key, old, new in _changes(container, before):
                if nest.shared and not (tensors_within(old) or tensors_within(new)):
                    continue
                if isinstance(container, list):
                    container[:] = before
                elif old is ABSENT:
                    del container[key]
                else:
                    container[key] = old


def _same(container: Any, before: Any) -> bool:
    """Nearly all are, and this finds out with no loop in Python."""
    same = len(container) == len(before) and all(map(is_, container, before))
    return same and (not isinstance(container, dict) or all(map(is_, container.values(), before.values())))


def _changes(container: Any, before: Any) -> list[tuple[Any, Any, Any]]:
    if isinstance(container, set) or not (container or before) or _same(container, before):
        return []
    olds, news = dict(items_of(before)), dict(items_of(container))
    pairs = ((key, olds.get(key, ABSENT), news.get(key, ABSENT)) for key in olds | news)
    return [(key, old, new) for key, old, new in pairs if old is not new]
