"""One scheduler as the Host of a Rank: its memory by tag, and what must follow a sync."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from changeover.engines.base.messages import LinkConfig
from changeover.engines.sglang.private import CACHE_TAGS, GRAPHS, WEIGHTS, Seat
from changeover.engines.sglang.weights import Weights
from changeover.errors import ChangeoverError, describe
from changeover.memory.devices import identify


class Ranks:
    """The schedulers of one tensor-parallel group. They run in step, so each decision must be unanimous."""

    def __init__(self, seat: Seat) -> None:
        self._group, self._size = seat.group, seat.size

    def any(self, *flags: bool) -> list[bool]:
        votes = torch.tensor(flags, dtype=torch.int32, device="cpu")
        if self._size > 1:
            dist.all_reduce(votes, group=self._group)
        return [bool(vote) for vote in votes.tolist()]

    def gather(self, text: str) -> list[str]:
        if self._size == 1:
            return [text]
        data = text.encode()
        longest = torch.tensor([len(data) + 1], device="cpu")
        dist.all_reduce(longest, dist.ReduceOp.MAX, group=self._group)
        mine = torch.frombuffer(bytearray(data.ljust(int(longest))), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self._size)]
        dist.all_gather(everyone, mine, group=self._group)
        return [one.numpy().tobytes().decode().rstrip() for one in everyone]

    def together(self, step: Callable[[], object]) -> None:
        """If it fails on one rank, raise on all: what follows has a barrier in it."""
        failure = ""
        try:
            step()
        except Exception as error:
            failure = describe(error)
        if failure := max(self.gather(failure)):
            raise ChangeoverError(failure)


class SchedulerAdapter:
    def __init__(self, seat: Seat, ranks: Ranks) -> None:
        self._seat, self._ranks, self._weights = seat, ranks, Weights(*seat.models())
        self.module, self.rank, self.keeps_weights = self._weights.module, seat.rank, seat.keeps_weights
        self.group, self.group_size = f"/dp{seat.copy}" if seat.copy else "", seat.size
        self.quantize, self.frozen = self._weights.quantize, self._weights.frozen
        self.gpu = None if seat.device.type == "cpu" else identify(seat.device)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._weights.load_weights(weights)

    def caches(self) -> Iterable[torch.Tensor]:
        return ()

    def check(self, *, sleeps: bool) -> None:
        if reason := self._seat.obstacle(keep_cache=True):
            raise ChangeoverError(reason)
        self._weights.check()
        if sleeps and self.gpu is not None and not self._seat.can_sleep:
            raise ChangeoverError(
                "It can't give up its GPU memory. Start it with --enable-memory-saver, or connect with "
                "neither optimizer= nor offload=."
            )

    def check_update(self, terms: LinkConfig) -> None:
        if reason := self._seat.obstacle(terms.keep_cache):
            raise ChangeoverError(reason)
        if self._seat.in_session:
            raise ChangeoverError("One of SGLang's own updates is open. Call end_weight_update first.")
        self._weights.check_derived(terms.frozen)

    def release(self, tags: Iterable[str] = (WEIGHTS, *CACHE_TAGS)) -> None:
        # The memory saver ends the process if a tag is paused or resumed twice.
        if awake := set(tags) - self._seat.released:
            self._synchronize()
            self._seat.release(awake)

    def wake_weights(self) -> None:
        # A layer may keep a tensor from the capture of a graph, and the static state is written back to it.
        self.resume([WEIGHTS, GRAPHS] if self._seat.graphs_sleep else [WEIGHTS])

    def wake_cache(self) -> None:
        self.resume(CACHE_TAGS)

    def resume(self, tags: Iterable[str]) -> None:
        if asleep := set(tags) & self._seat.released:
            self._ranks.together(lambda: self._check_room(asleep))
            self._seat.resume(asleep)
            self._synchronize()

    @contextmanager
    def updating(self, terms: LinkConfig, wrote: Callable[[], bool]) -> Iterator[None]:
        with self._weights.unpacked(terms.frozen, wrote):
            yield
        self._synchronize()
        asleep = "kv_cache" in self._seat.released  # and so empty already
        if not (terms.keep_cache or self._seat.flush() or asleep):
            raise ChangeoverError("SGLang refused to clear its prefix cache. Sync again.")

    def _check_room(self, tags: set[str]) -> None:
        """The memory saver also ends the process if it runs out. This sum is a lower bound."""
        if self.gpu is None or not self._seat.can_sleep:
            return
        needed = self._seat.cache_bytes() if "kv_cache" in tags else 0
        if WEIGHTS in tags:
            storages = (parameter.untyped_storage() for parameter in self.module.parameters())
            needed += sum({s.data_ptr(): s.nbytes() for s in storages if s.device.type == "cuda"}.values())
        if (free := torch.cuda.mem_get_info(self._seat.device)[0]) < needed:
            raise ChangeoverError(
                f"Waking {' and '.join(sorted(tags))} needs {needed / 2**30:.2f} GiB on {self.gpu}, where "
                f"{free / 2**30:.2f} GiB is free. Offload more, or lower --mem-fraction-static."
            )

    def _synchronize(self) -> None:
        if self.gpu is not None:
            torch.cuda.synchronize(self._seat.device)
