"""What a sync needs of a trainer's model."""

import os
from collections.abc import Sequence
from typing import Any

from changeover.sources.shards import Model, Shards, bring_up_to_date, opener


class Source:
    def __init__(self, model: Model, hf_config: Any, ignore: Sequence[str]) -> None:
        self._holder, self._ignore = opener(model, hf_config, ignore), ignore
        self.from_files = isinstance(model, str | os.PathLike)

    def refresh(self, *, settled: bool) -> None:
        bring_up_to_date(self._holder(), settled=settled)

    def learn(self) -> Shards:
        return Shards(self._holder, self._ignore)


def open_source(model: Model, hf_config: Any, ignore: Sequence[str]) -> Source:
    return Source(model, hf_config, ignore)
