"""One rank of a LocalEngine: `python -m` runs this, and it answers requests one at a time."""

import os
import traceback
from typing import TYPE_CHECKING

from changeover.engines.base.state import Guard
from changeover.engines.local.channel import Channel, Crash, Seat, meet_parent
from changeover.engines.local.messages import (
    LOAD_SECONDS,
    Answer,
    Attach,
    Completion,
    Detach,
    Generate,
    Load,
    Move,
    Progress,
    Receive,
    Request,
    Share,
    Stage,
)
from changeover.errors import ChangeoverError, describe

if TYPE_CHECKING:
    from changeover.sync.receiver import Receiver


class Worker:
    def __init__(self, channel: Channel, seat: Seat, load: Load) -> None:
        # These take seconds, and come after `meet_parent` so that an orphan does not sit through them.
        import transformers

        from changeover.engines.local.group import join_group, take_device
        from changeover.engines.local.loading import load_shard
        from changeover.engines.local.memory import Memory
        from changeover.engines.local.sampling import Sampler
        from changeover.memory.devices import identify
        from changeover.sync.timeline import Timeline

        transformers.logging.disable_progress_bar()
        devices = take_device(seat, load.device)
        if seat.size > 1:
            join_group(seat, devices, max(load.timeout, LOAD_SECONDS))
        self._seat = seat
        self._model = load_shard(load, devices, seat.rank)
        self._sampler = Sampler(self._model, load, devices[seat.rank], lambda: channel.send(Progress()))
        self._receiver: Receiver | None = None
        self._gpu = identify(devices[seat.rank]) if devices[seat.rank].type == "cuda" else None
        self._memory = Memory(self._model, devices[seat.rank], load.kv_cache_bytes, load.timeout)
        self._guard = Guard()  # it outlives each link's Receiver, as the weights do
        self._timeline = Timeline()

    def answer(self, request: Request) -> Answer:
        completions: list[Completion] = []
        guard, timeline, failure = self._guard, self._timeline, None
        try:
            match request:
                case Generate():
                    guard.admit()
                    timeline.begin("generate")
                    completions = self._sampler.generate(request, guard.version, self._memory.slab)
                case Attach():
                    self._attach(request)
                case Receive():
                    self._receive()
                case Share():
                    self._memory.share(request.ranks_on)
                case Move():
                    timeline.begin(request.stage)
                    self._move(request.stage)
                case Detach():
                    self._detach()
        except Exception as error:
            # Only a ChangeoverError is known to reach all ranks at the same point. After any other, this
            # rank's peers may be waiting in a collective that it will never join.
            if self._seat.size > 1 and not isinstance(error, ChangeoverError):
                raise
            failure = _explain(error)
        timeline.end()
        phases, timeline.phases = timeline.phases, []
        return Answer(
            version=guard.version,
            state=guard.state,
            refusal=guard.refusal,
            gpu=self._gpu,
            phases=phases,
            error=failure,
            completions=completions if self._seat.rank == 0 else [],
        )

    def _move(self, stage: Stage) -> None:
        guard, memory = self._guard, self._memory
        match stage:
            case "sleep":
                memory.adopt()
                guard.sleep(memory.sleep)
            case "wake_weights":
                guard.wake_weights(memory.wake_weights)
            case "restore":
                guard.restore(memory.restore)
            case "wake_cache":
                guard.wake_cache(memory.wake_cache)

    def _attach(self, request: Attach) -> None:
        from changeover.sync.receiver import Receiver

        self._detach()
        self._receiver = Receiver(
            self._model,
            request.address,
            timeout=request.timeout,
            replica=request.replica,
            replica_size=self._seat.size,
            token=request.token,
        )

    def _receive(self) -> None:
        if self._receiver is None:
            raise ChangeoverError("The engine has no link. Call changeover.connect first.")
        self._guard.begin_update()
        try:
            report = self._receiver.receive()
        except BaseException:
            self._guard.end_update(None, wrote=self._receiver.broken)
            raise
        self._guard.end_update(report.version, wrote=True)
        self._timeline.phases += report.phases

    def _detach(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            receiver.close()


def _explain(error: Exception) -> str:
    if isinstance(error, ChangeoverError):
        return str(error)
    if "out of memory" in str(error):
        return f"{describe(error)} Lower max_batch or max_new_tokens, or raise tp."
    traceback.print_exception(error)
    return f"{describe(error)} (its traceback is on standard error)"


def main() -> None:
    channel, seat = meet_parent(Request)
    # The engine shares its cores with a trainer. OpenMP threads that spin while one of them is descheduled
    # make CPU generation several times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        request = channel.receive()
        worker = Worker(channel, seat, request)
        while request is not None:
            channel.send(worker.answer(request))
            request = channel.receive()
    except Exception as error:
        channel.send(Crash(_explain(error)))
        channel.receive()


if __name__ == "__main__":
    main()
