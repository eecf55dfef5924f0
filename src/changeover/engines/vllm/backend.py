"""The weight-transfer backend "changeover", for programs that drive vLLM by its own update calls.

`init_info` holds the fields of `LinkConfig`, and each `update_weights` is one `Receiver.receive`.
"""

import os
from dataclasses import dataclass
from typing import Any

import msgspec
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferUpdateInfo

from changeover.engines.base.messages import Command, LinkConfig, Verb
from changeover.engines.base.rank import Rank
from changeover.errors import ChangeoverError


@dataclass
class NoInfo(WeightTransferUpdateInfo):
    """The Sender says what it sends."""


def terms_of(init_info: object) -> LinkConfig:
    try:
        terms = msgspec.convert(init_info, LinkConfig)
        if not terms.address:
            raise ValueError("`address` is missing")
    except (msgspec.ValidationError, ValueError) as error:
        raise ChangeoverError(
            f"init_info is wrong: {error!s:.200}. Give the Sender's directory as address, and optionally "
            "timeout, replica, frozen, in_flight and keep_cache."
        ) from None
    return terms


class Backend(WeightTransferEngine):
    init_info_cls, update_info_cls = LinkConfig, NoInfo
    supports_draft_weight_update = False
    rank: Rank | None = None
    """Set before any call that comes through the engine core."""
    _terms: LinkConfig | None = None

    def parse_init_info(self, init_dict: dict[str, Any]) -> LinkConfig:
        return terms_of(init_dict)

    def init_transfer_engine(self, init_info: LinkConfig) -> None:
        os.makedirs(init_info.address, mode=0o700, exist_ok=True)
        self._run("attach", init_info)
        self._terms = init_info

    def start_weight_update(self) -> None:
        """Nothing changes until `update_weights`, so a session that is never finished does no harm."""

    def receive_weights(self, update_info: NoInfo) -> None:
        self._run("pause", self._terms)
        self._run("receive", self._terms)

    def finish_weight_update(self) -> None:
        """`update_weights` has committed already."""

    def shutdown(self) -> None:
        if self._terms is not None:
            self._run("detach", self._terms)
        self._terms = None

    def _run(self, verb: Verb, terms: LinkConfig | None) -> None:
        if self.rank is None or terms is None:
            raise ChangeoverError("The engine doesn't know the Sender yet. Call init_weight_transfer_engine.")
        if error := self.rank.answer(Command(verb, terms)).error:
            raise ChangeoverError(error)
