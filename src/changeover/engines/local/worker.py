"""One rank of a LocalEngine: `python -m` runs this, and it answers requests one at a time."""

import os
import traceback

from changeover.engines.local.channel import Channel, Crash, Placement, meet_parent
from changeover.engines.local.messages import (
    LOAD_SECONDS,
    Completion,
    Control,
    Generate,
    Halt,
    Load,
    Progress,
    Release,
    Request,
    Result,
    Resume,
)
from changeover.errors import ChangeoverError, Fault, describe

_TRACED = ("sleep", "wake_weights", "restore", "wake_cache")


class Worker:
    def __init__(self, channel: Channel, placement: Placement, load: Load) -> None:
        # These take seconds, and come after `meet_parent` so that an orphan does not sit through them.
        import transformers

        from changeover.engines.base.rank import Rank
        from changeover.engines.local.adapter import LocalAdapter
        from changeover.engines.local.group import join_group, take_device
        from changeover.engines.local.loading import load_shard
        from changeover.engines.local.sampling import Sampler
        from changeover.sync.timeline import Timeline

        def progress() -> bool:
            channel.send(Progress())
            return channel.waiting()  # only a Halt is sent before the answer

        transformers.logging.disable_progress_bar()
        devices = take_device(placement, load.device)
        if placement.size > 1:
            join_group(placement, devices, max(load.timeout, LOAD_SECONDS))
        self._placement = placement
        model = load_shard(load, devices, placement.rank)
        self._sampler = Sampler(model, load, devices[placement.rank], progress)
        self._adapter = LocalAdapter(model, devices[placement.rank], placement, load)
        self._rank = Rank(self._adapter)
        self._timeline = Timeline()

    def answer(self, request: Request) -> Result:
        rank, timeline = self._rank, self._timeline
        answer = rank.status()
        completions: list[Completion] = []
        halted = False
        match request:
            case Generate():
                timeline.begin("generate")
                completions, failure = self._generate(request)
                answer = rank.status(failure)
                halted = any(self._sampler.unfinished(one, request) for one in completions)
            case Control(command):
                if command.verb in _TRACED and (command.verb == "sleep" or answer.state != "serving"):
                    timeline.begin(command.verb)
                answer = rank.answer(command)
                if command.verb == "receive" and rank.report is not None:
                    timeline.phases += rank.report.phases
            case Release():
                answer = rank.attempt(rank.release)
            case Resume(tags):
                answer = rank.attempt(lambda: rank.resume(tags))
        timeline.end()
        phases, timeline.phases = timeline.phases, []
        return Result(answer, phases, completions if self._placement.rank == 0 else [], halted)

    def _generate(self, request: Generate) -> tuple[list[Completion], Fault | None]:
        try:
            return self._sampler.generate(request, self._rank.guard.version, self._adapter.slab), None
        except Exception as error:
            # Only a ChangeoverError is known to reach all ranks at the same point. After any other, this
            # rank's peers may be waiting in a collective that it will never join.
            if self._placement.size > 1 and not isinstance(error, ChangeoverError):
                raise
            return [], _explain(error)


def _explain(error: Exception) -> Fault:
    import torch

    if isinstance(error, ChangeoverError):
        return Fault.of(error)
    if isinstance(error, torch.OutOfMemoryError):
        return Fault(f"{describe(error)} Lower max_batch or max_new_tokens, or raise tp.")
    traceback.print_exception(error)
    return Fault(f"{describe(error)} (its traceback is on standard error)")


def main() -> None:
    channel, placement = meet_parent(Request)
    # The engine shares its cores with a trainer. OpenMP threads that spin while one of them is descheduled
    # make CPU generation several times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        request = channel.receive()
        worker = Worker(channel, placement, request)
        while request is not None:
            if not isinstance(request, Halt):
                channel.send(worker.answer(request))
            request = channel.receive()
    except Exception as error:
        channel.send(Crash(_explain(error)))
        channel.receive()


if __name__ == "__main__":
    main()
