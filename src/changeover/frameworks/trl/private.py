"""Every name of TRL's that changeover relies on. Importing this needs neither TRL nor torch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from changeover.engines.base.hooks import Hooks
from changeover.frameworks.trl.adapters import largest_rank, serving_adapter

HOOKS = Hooks("trl", "TRL", oldest="1.20.0", newest="1.20.0")

_TRAINERS = {"trl.trainer.grpo_trainer": "GRPOTrainer", "trl.trainer.rloo_trainer": "RLOOTrainer"}
for _module, _name in _TRAINERS.items():
    HOOKS.members(_module, "VLLMGeneration")
    HOOKS.members(f"{_module}:{_name}", "vllm_generation _last_loaded_step _metrics")
HOOKS.members(
    "trl.generation.vllm_generation:VLLMGeneration",
    "mode llm vllm_client enable_sleep_mode _llm_weights_sleeping sync_weights",
)
HOOKS.members("trl.generation.vllm_client:VLLMClient", "base_url init_communicator")
_EMPTY_CACHE = HOOKS.need("trl.generation.vllm_generation:empty_cache")
ADAPTERS = "adapters"
# The module's `LLM` is vLLM's, so no hook can name it. If TRL went round it, the engine would be refused.
HOOKS.members(
    "trl.generation.vllm_generation", "VLLMGeneration._init_vllm VLLMGeneration.model", feature=ADAPTERS
)
HOOKS.members("trl.generation.vllm_client:VLLMClient", "model", feature=ADAPTERS)


def home_of(kind: object) -> str:
    """The module of the trainer that this class is, or derives from. Empty for anything else."""
    bases = kind.__mro__ if isinstance(kind, type) else ()
    return next((one.__module__ for one in bases if _TRAINERS.get(one.__module__) == one.__name__), "")


@contextmanager
def diverted(
    home: str, meet: Callable[[Any], None], sync: Callable[[], None], adapter: str | None
) -> Iterator[None]:
    """A trainer that is made in this block calls `sync` in place of its own weight sync.

    Every rank calls `meet` with its engine, as `connect` takes it, before TRL has done anything to it. With
    `adapter`, the engine generates with the adapter of that name.
    """
    module: Any = import_module(home)
    stock: Any = module.VLLMGeneration

    class Generation(stock):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            if self.mode == "server":  # only the main process has a client
                meet(self.vllm_client.base_url if hasattr(self, "vllm_client") else None)

        def _init_vllm(self) -> None:
            if adapter is None:
                super()._init_vllm()
                return
            maker: Any = import_module(stock.__module__)
            make, maker.LLM = (
                maker.LLM,
                partial(serving_adapter, maker.LLM, adapter, largest_rank(self.model)),
            )
            try:
                super()._init_vllm()
            finally:
                maker.LLM = make

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "llm":  # TRL's next step is a sleep, which would lose what no sync rewrites
                meet(value)
            elif name == "vllm_client":  # its next step is an NCCL group, which nothing would use
                value.init_communicator = lambda *args, **kwargs: None
            super().__setattr__(name, value)

        def sync_weights(self) -> None:
            if self.mode == "colocate" and self.enable_sleep_mode:
                _EMPTY_CACHE.get()()  # the engine's weights are about to wake
            sync()
            if adapter is not None and hasattr(self, "vllm_client"):
                self.vllm_client.model = adapter
            self._llm_weights_sleeping = False

    module.VLLMGeneration = Generation
    try:
        yield
    finally:
        module.VLLMGeneration = stock


def expire_weights(trainer: Any) -> None:
    """TRL syncs when the step's number has changed, and so would miss weights that were loaded since."""
    trainer._last_loaded_step = -1


def log(trainer: Any, metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        trainer._metrics["train" if trainer.model.training else "eval"][name].append(value)
