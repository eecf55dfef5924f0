"""One scheduler process: its requests, and its agreement with the others of its tensor-parallel group."""

from collections.abc import Callable
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from changeover.engines.base.admission import Scheduler
from changeover.engines.sglang import releases
from changeover.engines.sglang.releases import message
from changeover.engines.sglang.versions import Versions
from changeover.errors import ChangeoverError, Fault


class Ranks:
    """The schedulers of one tensor-parallel group. They run in step, so each decision must be unanimous."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()

    def any(self, *flags: bool) -> list[bool]:
        if self.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32, device="cpu")
        dist.all_reduce(votes, group=self._group)
        return [bool(vote) for vote in votes.tolist()]

    def gather(self, text: str) -> list[str]:
        if self.size == 1:
            return [text]
        data = text.encode()
        longest = torch.tensor([len(data) + 1], device="cpu")
        dist.all_reduce(longest, dist.ReduceOp.MAX, group=self._group)
        mine = torch.frombuffer(bytearray(data.ljust(int(longest))), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(everyone, mine, group=self._group)
        return [one.numpy().tobytes().decode().rstrip() for one in everyone]

    def together(self, step: Callable[[], object]) -> None:
        """If it fails on one rank, raise on all: what follows has a barrier in it."""
        failure = ""
        try:
            step()
        except Exception as error:
            failure = msgspec.json.encode(Fault.of(error)).decode()
        if failure := max(self.gather(failure)):
            raise msgspec.json.decode(failure, type=Fault).error()

    def barrier(self) -> None:
        dist.barrier(self._group)


class SGLangScheduler(Scheduler):
    def __init__(self, scheduler: Any, ranks: Ranks, dispatch: Callable[[list[Any]], None]) -> None:
        """`dispatch` is SGLang's own."""
        self._scheduler, self._ranks, self._dispatch = scheduler, ranks, dispatch
        self._versions = Versions(scheduler)
        self._lora_keys: dict[str, int] = {}
        """By the id of each of our adapters, a number that no other version of it has had."""
        self._unkeyed = False

    def admit(self, request: Any) -> None:
        self.admit_all([request])

    def admit_all(self, requests: list[Any]) -> None:
        """The prefix cache keeps requests with different `extra_key`s apart."""
        for request in requests if self._lora_keys else ():
            for one in getattr(request, "batch", [request]) if releases.kind_of(request) == "work" else ():
                if one.lora_id not in self._lora_keys:
                    continue
                # An embedding request has no key, and a streaming session keeps its KV whatever the key.
                keyed = hasattr(one, "extra_key")
                self._unkeyed |= not keyed or one.session_params is not None
                if keyed:
                    one.extra_key = f"{one.extra_key or ''}|{self._lora_keys[one.lora_id]}|"
        self._dispatch(requests)

    def refuse(self, request: Any, reason: str) -> None:
        if releases.kind_of(request) == "abort":  # it was held behind requests that it may be meant for
            return
        for one in getattr(request, "batch", [request]):
            for item in getattr(one.mm_inputs, "mm_items", ()):
                getattr(item, "release_transport_proxies", tuple)()
            releases.to_front(
                self._scheduler, message("AbortReq", rid=one.rid, finished_reason=_finish(reason)), one
            )

    def running(self) -> bool:
        return self.agree(not self._scheduler.is_fully_idle())

    def suspend(self, *, keep_kv: bool) -> bool:
        scheduler, was_paused = self._scheduler, releases.is_paused(self._scheduler)
        scheduler.pause_generation(
            message("PauseGenerationReqInput", mode="in_place" if keep_kv else "retract")
        )
        releases.WATCHED_BATCH.set(scheduler, None)  # or the watchdog takes a long sync for a hung batch
        with releases.ignoring_queue(scheduler) as options:
            busy = self.agree(not (keep_kv or scheduler.is_fully_idle(**options)))
        if busy and not was_paused:
            self.resume()  # a grammar is being compiled, or a cache written, and that needs the loop
        return not busy

    def resume(self) -> None:
        self._scheduler.continue_generation(message("ContinueGenerationReqInput", torch_empty_cache=False))

    def abort(self, reason: str | None = None) -> None:
        self._scheduler.abort_request(message("AbortReq", abort_all=True, finished_reason=_finish(reason)))

    def clear_caches(self) -> None:
        if (images := releases.IMAGES.get()) is not None:
            images.clear()  # the vision tower's outputs, which SGLang's own flush may leave
        with releases.ignoring_queue(self._scheduler):
            if self.agree(not self._scheduler.flush_cache(empty_cache=False)):
                raise ChangeoverError("SGLang refused to clear its prefix cache")

    def publish(self, version: int) -> None:
        self._versions.publish(str(version))

    def publish_lora(self, name: str, *, keep_cache: bool) -> bool:
        own = releases.lora_reference(name).lora_id
        self._lora_keys[own] = self._lora_keys.get(own, 0) + (not keep_cache)
        return not self._unkeyed

    def agree(self, flag: bool) -> bool:
        return self._ranks.any(flag)[0]


def _finish(reason: str | None) -> dict[str, Any] | None:
    return None if reason is None else {"type": "abort", "status_code": 503, "message": reason}
