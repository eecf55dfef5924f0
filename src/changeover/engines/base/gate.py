"""Where commands enter an engine: each gets the engine to rest if it must, and then goes to every rank."""

import logging
import time
from collections.abc import Callable, Generator

import msgspec

from changeover.engines.base.admission import Admission, Operation, Scheduler
from changeover.engines.base.messages import RESTING, Answer, Command, LinkConfig
from changeover.engines.base.state import KV_CACHE, State, furthest
from changeover.errors import ChangeoverError, Fault, describe
from changeover.sync.engine_interface import answer_seconds

log = logging.getLogger("changeover")
Ask = Callable[[Command], list[Answer]]
Reply = Callable[[list[Answer]], None]


class Gate:
    def __init__(self, scheduler: Scheduler, *, paused: bool = False) -> None:
        self.admission, self._scheduler = Admission(scheduler, paused=paused), scheduler
        self._state: tuple[State, int] = "serving", 0
        self._stale = False
        """Whether the caches hold what must never be served."""

    def submit(self, command: Command, ask: Ask, reply: Reply) -> None:
        """`ask` gives a command to each `Rank`. `reply` is called once: now, or from a later poll."""
        self.admission.submit(self._operation(command, ask, reply))

    def observe(self, answers: list[Answer]) -> list[Answer]:
        """Take note of the ranks' states. The engine's own calls for memory and weights end with this too."""
        admission = self.admission
        if answers and (state := (furthest(one.state for one in answers), answers[0].version)) != self._state:
            log.info("engine: %s, at version %d (was %s, at version %d)", *state, *self._state)
            self._state = state
        admission.refusal = next((answer.refusal for answer in answers if answer.refusal), None)
        admission.broken = any(answer.state == "broken" for answer in answers)
        self._stale |= any(KV_CACHE in answer.released for answer in answers)
        if self._stale and admission.refusal is None:
            try:
                self._scheduler.clear_caches()
                self._stale = False
            except Exception as error:
                admission.refusal = f"Stale caches couldn't be cleared ({describe(error)}). Sync again."
                failed = {"fault": Fault(admission.refusal), "refusal": admission.refusal}
                answers = [msgspec.structs.replace(one, **failed) for one in answers]
        admission.settle()
        return answers

    def _operation(self, command: Command, ask: Ask, reply: Reply) -> Operation:
        start = time.monotonic()
        log.debug("engine: %s begins", command.verb)
        try:
            answers = yield from self._carry_out(command, ask)
        except Exception as error:
            if not isinstance(error, ChangeoverError):
                log.exception("%s failed", command.verb)
            fault = Fault.of(error)
            refusal = fault.message if fault.engine_serves is False else self.admission.refusal
            answers = [Answer(fault=fault, refusal=refusal)]
        log.debug("engine: %s took %.3f s", command.verb, time.monotonic() - start)
        reply(answers)

    def _carry_out(self, command: Command, ask: Ask) -> Generator[None, None, list[Answer]]:
        admission, verb, config = self.admission, command.verb, command.config
        prepared = admission.reserved
        if verb in ("pause", "receive", "resume", "sleep", "detach"):
            admission.reserve(None)
        if verb in ("apply", "rollback"):
            # Nothing is paused for a version that some rank lacks.
            answers = ask(Command("landed", config, version=command.version))
            if verb == "apply" and any(answer.untraced for answer in answers):
                command = Command("learn", config)
            elif _failed(answers):
                return answers
        for step in ("wake_weights", "restore") if verb == "prefetch" else ():
            if _failed(answers := ask(Command(step, config))):
                return self.observe(answers)
        if verb in RESTING:
            # A link that would be refused mustn't cost anyone their requests.
            if self._scheduler.running() and _failed(answers := ask(Command("check", config))):
                return answers
            keep_kv = config.keep_cache and verb not in ("sleep", "rollback")
            yield from admission.rest(config.in_flight, config.timeout, keep_kv=keep_kv)
        if (
            verb in ("receive", "apply", "rollback")
            and not prepared
            and _failed(answers := ask(Command("pause", config)))
        ):
            return answers
        answers = ask(command)
        if verb == "receive" and config.lora:
            return self.observe(answers if _failed(answers) else self._load_lora(config, ask))
        if command.verb == "learn":
            answers = [msgspec.structs.replace(answer, untraced=True) for answer in answers]
        elif verb in ("apply", "rollback") and _failed(answers):
            answers = self._undo(command, answers, ask)
        if verb == "pause" and not _failed(answers):
            # The trainer's other engines may take a whole timeout to drain.
            admission.reserve(2 * answer_seconds(config.timeout))
        if command.verb in ("receive", "apply", "rollback"):
            self._stale |= any(answer.state == "broken" for answer in answers)
            if not _failed(answers):
                self._stale |= not config.keep_cache or verb == "rollback"
                self._scheduler.publish(answers[0].version)
        return self.observe(answers)

    def _load_lora(self, config: LinkConfig, ask: Ask) -> list[Answer]:
        """The caches keep what the base and the other adapters have computed."""
        if _failed(answers := ask(Command("load_lora", config))):
            after = ask(Command("undo_lora", config))
            self._stale |= _failed(after)
            return _with_faults(after, answers)
        apart = self._scheduler.publish_lora(config.lora, keep_cache=config.keep_cache)
        # A request that was kept would go on from the older version's KV.
        self._stale |= (self._scheduler.running() or not apart) and not config.keep_cache
        log.info("engine: adapter %s is at version %d", config.lora, answers[0].lora_version)
        return answers

    def _undo(self, command: Command, answers: list[Answer], ask: Ask) -> list[Answer]:
        """The ranks that succeeded follow those that failed back. If they can't, the engine serves
        nothing."""
        after = answers
        if any(answer.fault is None for answer in answers):
            whole = command.verb == "apply" and all(a.version != command.version for a in answers if a.fault)
            if not whole or _failed(
                after := ask(Command("rollback", command.config, version=command.version))
            ):
                after = ask(Command("withhold", command.config))
        return _with_faults(after, answers)


def _with_faults(after: list[Answer], failed: list[Answer]) -> list[Answer]:
    return [msgspec.structs.replace(now, fault=then.fault) for now, then in zip(after, failed, strict=True)]


def _failed(answers: list[Answer]) -> bool:
    return any(answer.error is not None for answer in answers)
