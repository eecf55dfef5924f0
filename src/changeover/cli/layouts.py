"""Layouts as they are typed on a command line, such as `fsdp:dp=2` or `local:tp=1`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from changeover.errors import ChangeoverError

MAX_RANKS = 64
"""Each rank is a process on this host."""


@dataclass(frozen=True)
class Parallelism:
    kind: str
    sizes: dict[str, int]
    """Every dimension of the kind. Those that were not typed are 1."""
    typed: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def ranks(self) -> int:
        return math.prod(self.sizes.values())

    def __str__(self) -> str:
        sizes = ",".join(f"{name}={size}" for name, size in self.sizes.items())
        return f"{self.kind}:{sizes}" if sizes else self.kind


def parse_layout(
    text: str, kinds: Mapping[str, Sequence[str]], option: str, most: int = MAX_RANKS
) -> Parallelism:
    """Read `kind[:name=size,...]`, ignoring case and spaces.

    `kinds` maps each kind that the caller supports to its dimensions; `option` names the flag in errors.
    With another `most`, no processes start on this host, and it limits each size but not their product.
    """

    def refuse(cause: str) -> ChangeoverError:
        forms = (
            f"{kind}:{','.join(f'{name}=N' for name in names)}" if names else kind
            for kind, names in kinds.items()
        )
        return ChangeoverError(f"{option} {text!r}: {cause}. Write {' or '.join(forms)}.")

    kind, _, rest = (part.strip() for part in text.lower().partition(":"))
    if kind not in kinds:
        raise refuse(f"unknown kind {kind!r}")
    given: dict[str, int] = {}
    for item in filter(str.strip, rest.split(",")):
        name, _, size = (part.strip() for part in item.partition("="))
        if name not in kinds[kind]:
            raise refuse(f"{kind} has no dimension {name!r}")
        if name in given:
            raise refuse(f"{name} is given twice")
        if not re.fullmatch(r"[0-9]{1,9}", size) or not 1 <= int(size) <= most:
            raise refuse(f"{name} must be a whole number from 1 to {most}")
        given[name] = int(size)
    layout = Parallelism(kind, {name: given.get(name, 1) for name in kinds[kind]}, frozenset(given))
    if most == MAX_RANKS and layout.ranks > most:
        raise refuse(f"that is {layout.ranks} processes, and the limit is {MAX_RANKS}")
    return layout
