"""The weight-transfer backend "changeover", for programs that drive vLLM by its own update calls.

`init_info` holds the fields of `LinkConfig`, and each `update_weights` is one whole sync. The engine core
turns the calls into commands, since only it can deal with requests in flight.
"""

import os
from typing import Any, NoReturn

import msgspec
from vllm.distributed.weight_transfer.base import WeightTransferEngine

from changeover.control.address import is_tcp
from changeover.engines.base.messages import Answer, Command, LinkConfig
from changeover.engines.vllm import worker
from changeover.errors import ChangeoverError


class Updates:
    """Nothing changes outside `update_weights`, so a session that is never finished does no harm."""

    def __init__(self) -> None:
        self._config: LinkConfig | None = None
        self._started = False

    def command_for(self, method: str, *args: Any, **kwargs: Any) -> Command | None:
        if method == "init_weight_transfer_engine":
            self._config = _config_of(args[0] if args else kwargs.get("init_info"))
            if not is_tcp(self._config.address):
                os.makedirs(self._config.address, mode=0o700, exist_ok=True)
            return Command("attach", self._config)
        if method == "shutdown_weight_transfer_engine":
            config, self._config, self._started = self._config, None, False
            return None if config is None else Command("detach", config)
        if method == "start_draft_weight_update":
            raise ChangeoverError("A draft model is part of each update. Call start_weight_update.")
        if method != "start_weight_update" and not self._started:
            raise ChangeoverError(f"{method} is out of order. Call start_weight_update first.")
        self._started = method != "finish_weight_update"
        if method != "update_weights":
            return None
        if self._config is None:
            self._started = False
            raise ChangeoverError("The engine doesn't know the Sender yet. Call init_weight_transfer_engine.")
        return Command("receive", self._config)

    def result(self, answers: list[Answer]) -> list[None]:
        """As with vLLM's own backends, a failure ends the session."""
        self._started &= not any(answer.error for answer in answers)
        return worker.results(answers)


def _config_of(init_info: object) -> LinkConfig:
    try:
        config = msgspec.convert(init_info, LinkConfig)
        if not config.address:
            raise ValueError("`address` is missing")
    except (msgspec.ValidationError, ValueError) as error:
        raise ChangeoverError(
            f"init_info is wrong: {error!s:.200}. Give the Sender's address, and optionally token, "
            "timeout, replica, frozen, in_flight and keep_cache."
        ) from None
    return config


class Backend(WeightTransferEngine):
    """What each worker builds for this name. Only a call that has gone around the engine core reaches it."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ChangeoverError(
            "changeover's updates can't go straight to a worker. Make the calls on the LLM or the server."
        )

    parse_init_info = parse_update_info = init_transfer_engine = trainer_send_weights = _refuse
    start_weight_update = receive_weights = finish_weight_update = _refuse

    def shutdown(self) -> None:
        """It holds nothing."""
