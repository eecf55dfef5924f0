"""The errors that the library raises, and the form in which they travel between processes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self


class ChangeoverError(RuntimeError):
    """Its message names the tensor or rank concerned, the cause and the remedy.

    Attributes:
        ranks: the ranks at fault, as the message calls them.
        tensors: every tensor concerned. The message names only the first few.
        engine_serves: whether the engines' weights are whole; from a link, whether they would also take a
            request now. None if this rank can't know.
    """

    def __init__(
        self,
        *args: object,
        ranks: Iterable[str] = (),
        tensors: Iterable[str] = (),
        engine_serves: bool | None = None,
    ) -> None:
        super().__init__(*args)
        self.ranks, self.tensors, self.engine_serves = tuple(ranks), tuple(tensors), engine_serves

    def saying(self, message: str) -> Self:
        """The same error in other words."""
        return type(self)(message, ranks=self.ranks, tensors=self.tensors, engine_serves=self.engine_serves)

    def reword(self, spellings: Mapping[str, str]) -> None:
        """Remedies are written for `Sender` and `Receiver`. What is built on those names its own settings."""
        message = str(self)
        for ours, theirs in spellings.items():
            message = message.replace(ours, theirs)
        self.args = (message,)


class TimedOutError(ChangeoverError):
    """A rank, an engine or a GPU made no progress in time. The message says which timeout expired."""


class PeerLostError(ChangeoverError):
    """Another process has died or closed, or can't be reached."""


class MismatchError(ChangeoverError):
    """The two sides, or two ranks of one side, disagree about tensors, shapes, versions or settings."""


class VerificationError(ChangeoverError):
    """What was read back from an engine isn't what the trainer holds."""


class UnsupportedError(ChangeoverError):
    """A model, setting or release is one that changeover can't sync."""


_KINDS = {
    kind.__name__: kind
    for kind in (TimedOutError, PeerLostError, MismatchError, VerificationError, UnsupportedError)
}


@dataclass(frozen=True)
class Fault:
    """An error as plain data, for a message."""

    message: str
    kind: str = ""
    ranks: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()
    engine_serves: bool | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        if not isinstance(error, ChangeoverError):
            return cls(describe(error))
        kind = next((name for name, one in _KINDS.items() if isinstance(error, one)), "")
        return cls(str(error), kind, error.ranks, error.tensors, error.engine_serves)

    @classmethod
    def joined(cls, faults: Iterable["Fault"]) -> "Fault":
        """Several as one, of the first one's kind."""
        found = list(dict.fromkeys(faults))
        ranks = dict.fromkeys(rank for fault in found for rank in fault.ranks)
        tensors = dict.fromkeys(tensor for fault in found for tensor in fault.tensors)
        message = some(list(dict.fromkeys(fault.message for fault in found)), separator="; ")
        return cls(message, found[0].kind, tuple(ranks), tuple(tensors), found[0].engine_serves)

    def on(self, rank: str) -> "Fault":
        """As told by the rank that met it."""
        return replace(
            self, message=f"{rank}: {self.message}", ranks=tuple(dict.fromkeys((rank, *self.ranks)))
        )

    def error(self) -> ChangeoverError:
        kind = _KINDS.get(self.kind, ChangeoverError)
        return kind(self.message, ranks=self.ranks, tensors=self.tensors, engine_serves=self.engine_serves)


def merged(errors: Sequence[BaseException]) -> ChangeoverError:
    """Several as one. A timeout may only follow from another's failure, so any other kind comes first."""
    faults = list(map(Fault.of, errors))
    kinds = sorted((fault.kind for fault in faults), key=lambda kind: (not kind, kind == "TimedOutError"))
    message = "\n".join(dict.fromkeys(fault.message for fault in faults))
    return replace(Fault.joined(faults), message=message, kind=kinds[0]).error()


def describe(error: BaseException) -> str:
    """The text of any exception, fit to be shown on another rank."""
    if isinstance(error, ChangeoverError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def some(names: list[str], most: int = 5, separator: str = ", ") -> str:
    """The first few of a list that may be thousands long."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + rest
