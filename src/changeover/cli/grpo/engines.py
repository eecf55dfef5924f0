"""The engines that `--engine` can start. Each kind's module is imported only if it is chosen."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from changeover.cli.grpo.job import Job

if TYPE_CHECKING:
    import torch

    from changeover.engines.local import Completion

KINDS = {
    "local": "changeover.cli.grpo.local_engine",
    "sglang": "changeover.cli.grpo.sglang_engine",
    "vllm": "changeover.cli.grpo.vllm_engine",
}
"""Each module has `Generator(job, device, dtype)`. The engine will sleep between rollouts."""


class Generator(Protocol):
    engine: Any
    """What `connect` takes."""

    def generate(
        self, prompts: Sequence[Sequence[int]], *, max_new_tokens: int, temperature: float, seed: int
    ) -> "list[Completion]":
        """As `LocalEngine.generate`. The loop decodes the tokens and knows the version."""

    def close(self) -> None: ...


class Own(Generator, Protocol):
    """One that this process has started."""

    def make_room(self) -> None:
        """For a trainer that has yet to load. The engine may then refuse requests until the first rollout."""


Start = Callable[[Job, "torch.device", "torch.dtype"], Generator]


def serving(job: Job, device: "torch.device", dtype: "torch.dtype") -> Own:
    generator: Own = import_module(KINDS[job.engine]).Generator(job, device, dtype)
    return generator


def start(job: Job, device: "torch.device", dtype: "torch.dtype") -> Generator:
    generator = serving(job, device, dtype)
    generator.make_room()
    return generator
