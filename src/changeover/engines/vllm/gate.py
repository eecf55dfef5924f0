"""The engine core's part: requests in flight, admission and caches. The workers' Guards say what is allowed.

    open ──pause or sleep──▶ draining ──idle──▶ quiet ──receive, resume, or the sleep is done──▶ open

New requests are held while it isn't open. Once it is, they are served, or refused with the Guards' reason.
Everything here runs on the core's own loop, so a wait is a Future that vLLM answers later.
"""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

import msgspec

from changeover.engines.base.client import GRACE_SECONDS
from changeover.engines.base.messages import Answer, Command, LinkConfig, decode_command, encode
from changeover.engines.vllm.backend import terms_of
from changeover.engines.vllm.plugin import COMMAND
from changeover.engines.vllm.private import Core
from changeover.engines.vllm.rank import Status
from changeover.errors import ChangeoverError, describe


class Gate:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.refusal: str | None = None
        self._ranks: list[Status] = []
        self._engaged = self._closed = False
        self._wanted = True
        """Whether the user wants the scheduler to run. A pause of theirs outlasts a sync."""
        self._stale = False
        """Whether the caches hold what must never be served."""
        self._held: list[tuple[str, Any]] = []
        self._draining: Future[Any] | None = None
        self._alarm: tuple[float, threading.Timer, Callable[[], None]] | None = None
        self._backend_terms = LinkConfig()

    def command(self, text: object) -> Any:
        """One of ours. The result, or the Future's, is a list that holds the answers' JSON."""

        def failed(error: Exception) -> list[str]:
            return [encode([Answer(error=describe(error))])]

        try:
            command = decode_command(text)
            if self._core.config.parallel_config.distributed_executor_backend == "external_launcher":
                raise ChangeoverError(
                    "connect needs one handle to all of an engine's ranks, which external_launcher doesn't "
                    "give. Start the engine with another distributed_executor_backend."
                )
            if command.verb in ("pause", "sleep") or (command.verb == "receive" and not self._closed):
                return self._quietly(command.terms, lambda: self._carry_out(command), failed)
            self._not_draining()
            return self._carry_out(command)
        except Exception as error:
            return failed(error)

    def transfer(self, method: str, args: Any, kwargs: Any) -> Any:
        """One of vLLM's update calls, for our backend."""
        if method == "update_weights":
            terms = self._backend_terms
            return self._quietly(terms, lambda: self._update(terms, method, args, kwargs), None)
        results = self.stock(method, args, kwargs)
        if method == "init_weight_transfer_engine":
            self._backend_terms = terms_of(args[0] if args else kwargs["init_info"])
        return results

    def stock(self, method: str, args: Any, kwargs: Any) -> list[None]:
        """One of the workers' own methods."""
        self._ask(method, args, kwargs)
        self._settle()
        return self._results()

    def arrive(self, request: str, message: Any) -> None:
        if self._closed:
            self._held.append((request, message))
        elif self.refusal is not None:
            self._core.refuse(message, self.refusal)
        else:
            self._core.admit(message)

    def withdraw(self, requests: Collection[str]) -> None:
        self._held = [held for held in self._held if held[0] not in requests]

    def user_pause(self, *args: Any, **kwargs: Any) -> Any:
        result = self._core.pause(*args, **kwargs)
        self._wanted = False
        return result

    def user_resume(self) -> None:
        self._wanted = True
        self._settle()

    def check_deadline(self) -> None:
        if self._alarm is not None and time.monotonic() >= self._alarm[0]:
            self._alarm[2]()

    def _carry_out(self, command: Command) -> list[str]:
        core, terms = self._core, command.terms
        call: tuple[Any, ...] = COMMAND, [encode(command)], {}
        slept = set(core.sleeping_tags)
        if command.verb == "receive":
            self._receive(terms, *call)
        else:
            self._ask(*call)
        if self._engaged:
            core.sleeping_tags.clear()
            core.sleeping_tags.update(self._asleep())
        if slept and not core.sleeping_tags:
            self._wanted = True  # as after vLLM's own wake_up
        if "kv_cache" in slept - core.sleeping_tags:
            core.announce_cache()
        if command.verb == "pause" and not self._errors():
            # A trainer that dies now mustn't leave the engine closed for ever.
            self._set_alarm(2 * (terms.timeout + GRACE_SECONDS), self._open)
        elif command.verb in ("pause", "receive", "resume", "sleep"):
            self._open()
        else:
            self._settle()
        return [encode([rank.answer for rank in self._ranks])]

    def _update(self, terms: LinkConfig, *call: Any) -> list[None]:
        self._receive(terms, *call)
        self._open()
        return self._results()

    def _receive(self, terms: LinkConfig, *call: Any) -> None:
        self._ask(*call)
        committed = not self._errors()
        if committed:
            self._core.set_version(str(self._ranks[0].answer.version))
        self._stale |= committed and not terms.keep_cache

    def _quietly(
        self, terms: LinkConfig, work: Callable[[], Any], failed: Callable[[Exception], Any] | None
    ) -> Any:
        """Do `work` once no request is running. It leaves the gate closed, or opens it."""
        self._not_draining()
        core = self._core
        if not self._engaged:
            self._wanted = not core.is_paused()
        if not core.has_loop and terms.in_flight != "keep" and core.unfinished():
            raise ChangeoverError(
                "Requests are queued in an engine that runs only when it is stepped. Call "
                'wait_for_completion first, or connect with in_flight="keep".'
            )
        future: Future[Any] = Future()

        def finish(step: Callable[[], Any]) -> None:
            if self._draining is not future:
                return
            self._draining = None
            self._set_alarm(None, self._open)
            try:
                future.set_result(step())
            except Exception as error:
                self._open()
                future.set_exception(error) if failed is None else future.set_result(failed(error))

        def proceed() -> Any:
            core.pause("keep", False)
            return work()

        def give_up() -> None:
            raise ChangeoverError(
                f"{core.unfinished()} of its requests were still running after {terms.timeout:g} s, so it "
                'carries on as it was. Raise the timeout, or connect with in_flight="abort" or "keep".'
            )

        self._closed, self._draining = True, future
        self._set_alarm(terms.timeout, lambda: finish(give_up))
        if terms.in_flight != "drain":
            core.pause(terms.in_flight, False)
        core.when_idle(lambda: finish(proceed))
        return future.result() if future.done() else future

    def _not_draining(self) -> None:
        if self._draining is not None:
            raise ChangeoverError("It is waiting for requests to end, for another caller. Try again later.")

    def _ask(self, method: str, args: Any, kwargs: Any) -> None:
        core = self._core
        replies = core.ask_workers(sorted(core.sleeping_tags), method, args, kwargs)
        self._ranks = [msgspec.json.decode(reply, type=Status) for reply in replies]
        if any(rank.asleep is None for rank in self._ranks):
            return
        if not self._engaged:
            self._engaged = True
            if not self._closed:
                self._wanted = not core.is_paused()
            core.divert(self)
        self.refusal = next((rank.refusal for rank in self._ranks if rank.refusal), None)
        self._stale |= "kv_cache" in self._asleep()

    def _asleep(self) -> set[str]:
        return {tag for rank in self._ranks for tag in rank.asleep or ()}

    def _errors(self) -> list[str]:
        return list(dict.fromkeys(rank.answer.error for rank in self._ranks if rank.answer.error))

    def _results(self) -> list[None]:
        if errors := self._errors():
            raise ChangeoverError("\n".join(errors))
        return [None] * len(self._ranks)

    def _open(self) -> None:
        self._set_alarm(None, self._open)
        self._closed = False
        self._settle()

    def _settle(self) -> None:
        """Make the scheduler and the caches agree with the Guards."""
        core = self._core
        if self._closed:
            return
        if self._stale:
            try:
                core.forget_caches()
                self._stale = False
            except Exception as error:
                self.refusal = (
                    f"The engine's stale caches couldn't be cleared ({describe(error)}). Sync again."
                )
                first = self._ranks[0]
                self._ranks[0] = msgspec.structs.replace(first, answer=Answer(error=self.refusal))
        if self.refusal is not None and not core.is_paused():
            core.pause("keep", False)
        elif self.refusal is None and self._wanted and core.is_paused():
            core.resume()
        held, self._held = self._held, []
        for request, message in held:
            self.arrive(request, message)

    def _set_alarm(self, seconds: float | None, action: Callable[[], None]) -> None:
        if self._alarm is not None:
            self._alarm[1].cancel()
        self._alarm = None
        if seconds is not None:
            timer = threading.Timer(seconds, self._core.nudge)
            timer.daemon = True
            self._alarm = time.monotonic() + seconds, timer, action
            timer.start()
