"""Dispatches a scheduler's incoming requests, whichever front end they came by."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from changeover.engines.base.admission import Operation
from changeover.engines.base.gate import Gate
from changeover.engines.base.messages import Answer, Command, decode_command, encode
from changeover.engines.base.rank import Rank
from changeover.engines.sglang import releases
from changeover.engines.sglang.adapter import SGLangAdapter
from changeover.engines.sglang.carrier import command_in, to_message
from changeover.engines.sglang.scheduler import Ranks, SGLangScheduler
from changeover.engines.sglang.stock import StockUpdates
from changeover.errors import ChangeoverError, Fault, describe

log = logging.getLogger("changeover")


class Dispatcher:
    def __init__(self, scheduler: Any, dispatch: Callable[[list[Any]], None]) -> None:
        """`dispatch` is SGLang's own."""
        self._scheduler, self._dispatch, self._ranks = scheduler, dispatch, Ranks(scheduler.tp_cpu_group)
        adapter = SGLangAdapter(scheduler, self._ranks)
        self._rank = Rank(adapter)
        self._updates = StockUpdates(self._ranks, self._rank, adapter.weights)
        self._requests = SGLangScheduler(scheduler, self._ranks, dispatch)
        self._gate = Gate(self._requests, paused=releases.is_paused(scheduler))
        self.admission = self._gate.admission

    def take(self, requests: list[Any]) -> None:
        """On every turn of the loop."""
        admission, kinds = self.admission, list(map(releases.kind_of, requests))
        if not (admission.closed or admission.refusal) and {None, "work", "abort"}.issuperset(kinds):
            self._requests.admit_all(requests)
            return
        for request, kind in zip(requests, kinds, strict=True):
            if kind == "work":
                admission.arrive(request)
            elif kind in (None, "abort"):
                self._dispatch([request])
                if kind == "abort" and admission.held:
                    admission.arrive(request)  # again, after those that it may be meant for
            elif (text := command_in(request)) is not None:
                self._command(request, text)
            else:
                admission.submit(self._stock(request))
        if admission.closed:
            admission.poll()
        self._dispatch([])

    def _command(self, request: Any, text: str) -> None:
        def reply(answers: list[Answer]) -> None:
            releases.reply(self._scheduler, releases.output_for(request, True, to_message(answers)), request)

        try:
            command = decode_command(text)
        except ChangeoverError as error:
            reply([Answer(fault=Fault.of(error))])
        else:
            self._gate.submit(command, self._ask, reply)

    def _ask(self, command: Command) -> list[Answer]:
        return self._gathered(self._rank.answer(command))

    def _gathered(self, mine: Answer) -> list[Answer]:
        texts = self._ranks.gather(encode([mine]))
        return [msgspec.json.decode(text, type=list[Answer])[0] for text in texts]

    def _stock(self, request: Any) -> Operation:
        """One of SGLang's own control requests. A mistake gets an error, and doesn't end the engine."""
        rank, kind = self._rank, releases.kind_of(request)
        try:
            if kind == "release" and rank.tags(request.tags) - rank.guard.released:
                yield from self.admission.rest("drain", rank.config.timeout, keep_kv=False)
            output = self._run(request, kind)
        except Exception as error:
            name = type(request).__name__
            log.error("%s failed: %s", name, error, exc_info=not isinstance(error, ChangeoverError))
            unanswered = kind in ("pause", "continue")
            output = None if unanswered else releases.output_for(request, False, describe(error))
        self._gate.observe(self._gathered(rank.status()))
        if output is not None:
            releases.reply(self._scheduler, output, request)

    def _run(self, request: Any, kind: str | None) -> Any:
        admission, stock = self.admission, partial(self._scheduler._request_dispatcher, request)
        match kind:
            case "release" | "resume":
                (self._rank.release if kind == "release" else self._rank.resume)(request.tags)
                return releases.output_for(request, True, "")
            case "pause":
                admission.paused = True
                return stock()
            case "continue":
                admission.unpause()
                return None if admission.refusal or admission.reserved else stock()
            case "read":
                if not self._rank.guard.weights_awake:
                    raise ChangeoverError("The engine's weights are released. Resume them first.")
                return stock()
        return self._updates.run(request, stock)
