"""verl's offloads, at the moments that verl chooses, made with `Offload`.

Tensors then keep their addresses, so engines read them where they lie and no plan is made twice.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from changeover.frameworks.verl.private import Trainer
from changeover.interrupts import held
from changeover.memory import cuda
from changeover.memory.devices import Devices
from changeover.memory.megatron import finish_gathers
from changeover.memory.offload import Offload, empty_cache, pin_ahead, wake_all
from changeover.memory.room import Room
from changeover.sync.offloader import SPARE_SHARE, TrainerOffloader


class Parts:
    """One model's parameters, gradients and optimizer state, which verl moves separately.

    verl has offloaded them once before we arrive, so each part's first load is verl's own.
    """

    def __init__(
        self, trainer: Trainer, timeout: float, room: Room | None, *, ours: bool, waits_for_sync: bool = False
    ) -> None:
        """`waits_for_sync`: after an update the parameters stay for the sync, and leave once it is over."""
        self._trainer, self._timeout, self._waits = trainer, timeout, waits_for_sync
        self.room = room
        self.is_ours = (
            ours and trainer.can_be_taken_over and (trainer.offloads_parameters or trainer.offloads_state)
        )
        self.moved_by_verl = trainer.offloads_parameters and not self.is_ours
        self._seconds: dict[str, float] = defaultdict(float)

        def part(*, parameters: bool = False, gradients: bool = False, state: bool = False) -> Offload:
            return Offload(
                trainer.model,
                trainer.optimizer if self.is_ours else None,
                parameters=parameters and self.is_ours,
                gradients=gradients and self.is_ours,
                optimizer_state=state and self.is_ours,
                timeout=timeout,
            )

        self.parameters = part(parameters=trainer.offloads_parameters)
        """It holds nothing if they stay on the GPU, or if verl moves them."""
        # In the order of leaving: the first adoption of a flat buffer needs room, which the state makes.
        self.offloads = {
            "state": part(state=trainer.offloads_state),
            "gradients": part(gradients=trainer.offloads_parameters),
            "parameters": self.parameters,
        }
        if room is not None:  # what is dropped doesn't have to be made up for
            self.offloads = {"gradients": self.offloads["gradients"]} | self.offloads
        self._with_verl = _chosen(
            trainer.offloads_parameters, trainer.offloads_parameters, trainer.offloads_state
        )
        self._asleep: set[str] = set()
        self.lingering = False
        """The parameters have been synced, and are yet to leave. If verl asks for them first, they stay."""
        if self.is_ours:
            trainer.divert(self._load, self._unload)

    def before_sync(self) -> None:
        """Afterwards the weights are whole and readable, and nothing queued will write to them."""
        trainer = self._trainer
        if self.is_ours:
            self._load(parameters=True, gradients=False, state=False)
            self.parameters._arrivals.finish()
        elif self.moved_by_verl and trainer.is_megatron:  # FSDP's are read on the host
            trainer.load(parameters=True, gradients=False, state=False)
        finish_gathers(trainer.model)
        self._wait_for_gpu()

    def after_sync(self) -> None:
        self.lingering = False
        if self.is_ours:
            self._unload(parameters=self._trainer.offloads_parameters, gradients=False, state=False)
        elif self.moved_by_verl:
            self._trainer.unload()
        empty_cache()

    def have_left(self) -> None:
        """A hand-over has put every part to sleep, or as much of it as had to go."""
        self._asleep |= self.offloads.keys()

    def take_seconds(self) -> dict[str, float]:
        """The time spent moving since the last call."""
        taken, self._seconds = self._seconds, defaultdict(float)
        return dict(taken)

    def _load(self, *, parameters: bool, gradients: bool, state: bool) -> None:
        wanted, self.lingering = _chosen(parameters, gradients, state), False
        with self._timed("reload"):
            with held():
                due = [
                    self.offloads[name]
                    for name in ("parameters", "gradients", "state")
                    if name in wanted & self._asleep
                ]
                wake_all(due, in_background=self.room is not None)
                self._asleep -= wanted
            if first := wanted & self._with_verl:
                self._trainer.load(**{name: name in first for name in self.offloads})
                self._with_verl -= first
                if "parameters" in first:
                    self._trainer.forget_host_copies()
                if torch.cuda.is_initialized():
                    self._wait_for_gpu()
                    torch._C._host_emptyCache()  # or torch would keep verl's copies pinned beside ours
                pin_ahead([self.parameters, self.offloads["state"]], self.room)

    def _unload(self, *, parameters: bool, gradients: bool, state: bool, updated: bool = False) -> None:
        stay = self._waits and updated
        due = _chosen(parameters and not stay, gradients, state) - self._asleep - self._with_verl
        if not due:
            return
        with self._timed("offload"):
            self._trainer.drop_workspaces()
            for name, offload in self.offloads.items():
                if name in due:
                    self._asleep.add(name)
                    offload._sleep(self.room)

    def _wait_for_gpu(self) -> None:
        if torch.cuda.is_initialized():
            Devices(cuda.in_use()).wait(self._timeout, all_streams=True)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - start


def _chosen(parameters: bool, gradients: bool, state: bool) -> set[str]:
    flags = {"parameters": parameters, "gradients": gradients, "state": state}
    return {name for name, on in flags.items() if on}


def has_room(engine_bytes: int) -> bool:
    gpus = list(map(cuda.memory, cuda.in_use())) if torch.cuda.is_initialized() else []
    return len(gpus) == 1 and 0 < engine_bytes <= gpus[0][0] - SPARE_SHARE * gpus[0][1]


class OnDemand(TrainerOffloader):
    """The trainer's part in a hand-over under verl. Whatever else its settings offload has left already, and
    nothing comes back until verl asks for it.

    Where there is room, the parameters leave only once the engine serves. Their copy to the host takes longer
    than all the rest, and while it runs the engine's own calls to the driver wait behind it.
    """

    def __init__(self, model: Any, parts: Parts, others: list[Parts], timeout: float) -> None:
        # With leave_free, some of the rest has stayed, and has to go if the GPU has become fuller since.
        self._shared = [one for one in (parts, *others) if parts.room and one.is_ours]
        rest = [offload for one in self._shared for offload in one.offloads.values()]
        super().__init__(model, None, [parts.parameters, *rest], timeout, parts.room)
        self._parts = parts
        self.engine_bytes = 0
        """The most that the engines' sleep has freed on this rank's GPU. 0 until a rollout has ended."""

    def leave_but_weights(self) -> None:
        self._parts.before_sync()
        empty_cache()
        self._parts.lingering = self._parts.is_ours and not self._room and has_room(self.engine_bytes)
        for parts in self._shared:
            parts.have_left()
        if not self._parts.lingering:
            super().leave_but_weights()

    def leave(self) -> None:
        if self._parts.lingering:
            empty_cache()
            return
        super().leave()
        if self._parts not in self._shared:
            self._parts.after_sync()

    def come_back(self) -> None:
        self.away = False
        self.abandon()
