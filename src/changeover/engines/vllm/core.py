"""The engine core's end of every call: our commands, and those of vLLM's own that the Gate must know of.

Everything here runs on the core's own loop, so a wait is a Future that vLLM answers later.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import wraps
from typing import Any

import torch
from msgspec.structs import replace

from changeover.engines.base.gate import Gate
from changeover.engines.base.messages import RESTING, Answer, Command, decode_command, encode
from changeover.engines.base.state import KV_CACHE
from changeover.engines.vllm import releases, worker
from changeover.engines.vllm.backend import Updates
from changeover.engines.vllm.methods import COMMAND, STATUS
from changeover.engines.vllm.scheduler import CoreScheduler
from changeover.errors import ChangeoverError, Fault, UnsupportedError

_ATTRIBUTE = "_changeover"


def serve(core: Any, method: str, args: Any = (), kwargs: Any = None) -> Any:
    """The result of `collective_rpc`, or a Future of it."""
    if method == STATUS:
        ours = vars(core).get(_ATTRIBUTE)
        return [{"version": 0, "refusal": None, "holding": False} if ours is None else ours.status()]
    if method != COMMAND:
        ours = _taken_over(core)
        command = ours.updates.command_for(method, *args, **kwargs or {})
        return [None] if command is None else ours.submit(command, ours.updates.result)
    try:
        command = _for_all_ranks(core, decode_command(args[0] if len(args) == 1 else None))
        return _taken_over(core).submit(command, lambda answers: [encode(answers)])
    except Exception as error:
        return [encode([Answer(fault=Fault.of(error))])]


def _for_all_ranks(core: Any, command: Command) -> Command:
    """Under `external_launcher`, each rank of an engine has a core of its own, which a link takes for a whole
    replica. Under one name they are proved complete together, and commit or fail together.

    vLLM gives an engine consecutive ranks of the job. They include its data-parallel copies, which share out
    the experts.
    """
    parallel = core.vllm_config.parallel_config
    if parallel.distributed_executor_backend != "external_launcher":
        return command
    if command.config.atomic:
        raise UnsupportedError(
            "Under external_launcher the engine takes turns with the trainer. Leave out atomic=."
        )
    first = torch.distributed.get_rank() // parallel.world_size * parallel.world_size
    return replace(command, config=replace(command.config, replica=f"engine-{first}"))


def _taken_over(core: Any) -> "Core":
    if _ATTRIBUTE not in vars(core):
        releases.HOOKS.require()
        setattr(core, _ATTRIBUTE, Core(core))
    return getattr(core, _ATTRIBUTE)


class Core:
    def __init__(self, core: Any) -> None:
        """If any worker can't be driven, this raises and the engine stays as it was."""
        self._core, self._executor = core, core.model_executor
        self._rpc = self._executor.collective_rpc
        answers = self._on_workers(worker.take_over, sorted(self._executor.sleeping_tags))
        worker.results(answers)
        self._scheduler = CoreScheduler(core)
        self._gate = Gate(self._scheduler, paused=core.is_scheduler_paused())
        self._admission = self._gate.admission
        self._released = set(self._executor.sleeping_tags)
        self.updates = Updates()
        self._gate.observe(answers)
        self._divert_workers_calls()
        self._divert_pauses()
        self._divert_requests() if self._scheduler.has_loop else self._guard_steps()

    def status(self) -> dict[str, Any]:
        admission = self._admission
        return {"version": self._scheduler.version, "refusal": admission.refusal, "holding": admission.closed}

    def submit(self, command: Command, present: Callable[[list[Answer]], Any]) -> Any:
        scheduler, future = self._scheduler, Future[Any]()
        rests = command.verb in RESTING and command.config.in_flight != "keep"
        if rests and not scheduler.has_loop and scheduler.running():
            raise ChangeoverError(
                "Requests are queued in an engine that runs only when it is stepped. Call "
                'wait_for_completion first, or connect with in_flight="keep".'
            )

        def reply(answers: list[Answer]) -> None:
            try:
                self._tell_executor()
                future.set_result(present(answers))
            except Exception as error:
                future.set_exception(error)

        self._gate.submit(command, lambda one: self._ask(worker.answer, encode(one)), reply)
        return future.result() if future.done() else future

    def _on_workers(self, function: Callable[..., str], *args: Any) -> list[Answer]:
        return worker.decode(self._rpc(function, args=args))

    def _ask(self, function: Callable[..., str], *args: Any) -> list[Answer]:
        answers = self._on_workers(function, *args)
        self._released = {tag for answer in answers for tag in answer.released}
        return answers

    def _tell_executor(self) -> None:
        """Leave the core as its own sleep and wake would have."""
        woken = self._executor.sleeping_tags - self._released
        releases.set_sleeping(self._executor, self._released)
        if KV_CACHE in woken:
            releases.announce_cache(self._core)
        if woken and not self._released:
            self._admission.unpause()

    def _divert_workers_calls(self) -> None:
        def collective_rpc(method: Any, *rest: Any, **options: Any) -> Any:
            if method not in worker.STOCK_CALLS:
                return self._rpc(method, *rest, **options)
            options |= dict(zip(("timeout", "args", "kwargs"), rest, strict=False))
            answers = self._ask(worker.stock, method, options.get("args") or (), options.get("kwargs") or {})
            answers = self._gate.observe(answers)
            if self._admission.refusal is not None and self._scheduler.running():
                # The caller didn't pause first. Its requests wait until there are weights to run on.
                self._scheduler.suspend(keep_kv=True)
                if not self._admission.paused:
                    self._admission.unpause()
            return worker.results(answers)

        self._executor.collective_rpc = collective_rpc

    def _divert_pauses(self) -> None:
        stock = self._core.pause_scheduler

        @wraps(stock)  # vLLM reads the signature to decode a client's arguments
        def pause_scheduler(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            self._admission.paused = True
            return result

        self._core.pause_scheduler, self._core.resume_scheduler = pause_scheduler, self._admission.unpause

    def _divert_requests(self) -> None:
        stock, kinds, admission = self._core._handle_client_request, releases.MESSAGES.get(), self._admission

        def handle(kind: Any, message: Any) -> None:
            if kind == kinds.ADD:
                return admission.arrive(message)
            if kind == kinds.ABORT:
                admission.withdraw(lambda held: held[0].request_id in message)
            elif kind == kinds.WAKEUP:
                admission.poll()
            return stock(kind, message)

        self._core._handle_client_request = handle

    def _guard_steps(self) -> None:
        stock = self._core.step_fn

        def step() -> Any:
            if self._admission.closed:
                self._admission.poll()
            if (reason := self._admission.refusal) is not None:
                raise ChangeoverError(reason)
            return stock()

        self._core.step_fn = step
