"""The seam for trainers: a `Source` says which boxes of which checkpoint tensors this rank holds, and where.

To support another kind of trainer, put a file with a subclass of `Source` into this folder. `open_source`
imports every file here, so none may import a trainer's package before it is given one of its objects.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from changeover.errors import ChangeoverError
from changeover.layout.inventory import Holder, Inventory, reshard
from changeover.layout.records import Layout
from changeover.plan.copies import Copy
from changeover.plugins import import_all
from changeover.sources.adapter import no_adapter
from changeover.sources.shards import Shards

Model = nn.Module | Sequence[nn.Module] | Mapping[str, torch.Tensor] | str | os.PathLike[str]


class Source(ABC):
    """One trainer rank's weights. A subclass needs `open`, and most need `layout` or `tensors`.

    Every rank calls `open` once, `refresh` at the start of each send, and `learn` whenever it has to plan.
    """

    accepts: ClassVar[str] = ""
    """What it can be given, in words, for the error about a model that no source takes."""
    precedence: ClassVar[int] = 0
    """The highest is asked first. Among equals, a subclass is asked before its parent."""
    takes_hf_config: ClassVar[bool] = False
    takes_adapter: ClassVar[bool] = False
    adapter: str | None = None
    """The LoRA adapter to send by itself. None sends the whole model, with its adapters merged."""

    def __init__(self, model: Any, ignore: Sequence[str]) -> None:
        self.model, self.ignore = model, ignore

    @classmethod
    @abstractmethod
    def open(cls, model: Any, hf_config: Any, ignore: Sequence[str]) -> "Source | None":
        """None if the model is of another kind."""

    def tensors(self) -> Holder:
        """What holds this rank's memory, under any names. Another object than before means a new plan."""
        return self.model

    def layout(self, inventory: Inventory) -> Layout:
        """Where the checkpoint's boxes lie in the inventory of `tensors()`.

        By default, names are its own, and a tensor that isn't a DTensor is whole, so its ranks must agree.
        """
        return inventory.layout()

    def refresh(self, *, settled: bool) -> None:  # noqa: B027
        """Make the tensors' values current. If `settled`, the trainer has no collective left to finish."""

    def admit(self, copies: Iterable[Copy], measured: bool) -> None:  # noqa: B027
        """With each plan, which it may refuse: what is read, and whether blocks are `measured` too."""

    def confirm(self) -> None:  # noqa: B027
        """After a verified transfer: raise if what was read can't be trusted."""

    def learn(self) -> Shards:
        reshard(holder := self.tensors())
        inventory = Inventory(holder, self.ignore)
        return Shards(
            inventory,
            self.layout(inventory),
            self.ignore,
            holds=lambda: self.tensors() is holder,
            plain_is_whole=type(self).layout is Source.layout,
        )


def open_source(
    model: Model,
    hf_config: Any,
    ignore: Sequence[str],
    among: type[Source] = Source,
    adapter: str | None = None,
) -> Source:
    """The most specific source that takes the model, of `among` and its subclasses."""
    import_all("changeover.sources")
    kinds = sorted(_family(among), key=lambda kind: (-kind.precedence, -len(kind.__mro__)))
    source = next(filter(None, (kind.open(model, hf_config, ignore) for kind in kinds)), None)
    if source is None:
        choices = sorted({kind.accepts for kind in kinds if kind.accepts})
        raise ChangeoverError(f"can't send a {type(model).__name__}; give {', or '.join(choices)}")
    if hf_config is not None and not source.takes_hf_config:
        raise ChangeoverError(
            f"hf_config is for a Megatron model, and this is a {type(model).__name__}; "
            "leave out Sender(hf_config=...)"
        )
    if adapter is not None:
        if not source.takes_adapter:
            raise no_adapter(model)
        source.adapter = adapter
    return source


def _family(kind: type[Source]) -> Iterator[type[Source]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _family(subclass)
