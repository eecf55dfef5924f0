"""`wrap_trl`: a TRL trainer whose weights reach vLLM through a link."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from changeover import ChangeoverError, UnsupportedError, connect
from changeover.frameworks.trl import private
from changeover.frameworks.trl.private import HOOKS

Trainer = TypeVar("Trainer")
_NOT_OPTIONS = {"model", "engine", "group", "hf_config", "optimizer", "offload", "leave_free"}
"""Those of `connect` that TRL decides: it has the model and the engine, and its trainer stays on the GPU."""


def wrap_trl(trainer_class: type[Trainer], **options: Any) -> type[Trainer]:
    """A subclass of TRL's `GRPOTrainer` or `RLOOTrainer`, or of yours, that syncs with changeover.

    It takes the class and not a trainer, because TRL's constructor already puts the engine to sleep, or opens
    an NCCL group with it. `options` are those of `connect`.
    """
    if not (home := private.home_of(trainer_class)):
        raise UnsupportedError(
            f"wrap_trl takes the class GRPOTrainer or RLOOTrainer, or a subclass, and was given "
            f"{trainer_class!r:.120}. Write changeover.wrap_trl(GRPOTrainer)(model=..., args=...)."
        )
    if hasattr(trainer_class, "_changeover"):
        raise ChangeoverError(f"{trainer_class.__name__} is wrapped already. Call wrap_trl on it only once.")
    known = inspect.signature(connect).parameters.keys() - _NOT_OPTIONS
    if unknown := sorted(options.keys() - known):
        raise ChangeoverError(f"wrap_trl has no option {unknown[0]!r}. It has {', '.join(sorted(known))}.")
    HOOKS.require()
    if (adapter := options.get("adapter")) is not None:
        HOOKS.require(private.ADAPTERS)
    if warning := HOOKS.warning(HOOKS.installed):
        logging.getLogger("changeover").warning("%s", warning)
    stock: Any = trainer_class

    class Wrapped(stock):
        _changeover: "_Syncer" = cast(Any, None)

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._changeover = syncer = _Syncer(self, options)
            with private.diverted(home, syncer.meet, syncer.sync, adapter):
                super().__init__(*args, **kwargs)
            if not syncer.has_met:
                raise UnsupportedError(
                    "The trainer has no vLLM engine for changeover to sync. Set use_vllm=True in its "
                    "configuration, or leave out wrap_trl."
                )

        def train(self, *args: Any, **kwargs: Any) -> Any:
            private.expire_weights(self)
            try:
                return super().train(*args, **kwargs)
            finally:
                private.expire_weights(self)  # it may have loaded its best checkpoint
                self._changeover.close()

        def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
            private.expire_weights(self)
            return super().evaluation_loop(*args, **kwargs)

    Wrapped.__name__ = Wrapped.__qualname__ = trainer_class.__name__
    return Wrapped


class _Syncer:
    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        self._trainer, self._options = trainer, options
        self.has_met = False
        self._owes_base = options.get("adapter") is not None
        self._engine: Any = None
        self._model: Any = None
        self._link: Any = None

    def meet(self, engine: Any) -> None:
        """A link that sends nothing refuses an unfit engine now. It also leaves the engine guarded, so that
        TRL's own sleeps keep what no sync rewrites, and nothing is served from weights that they dropped."""
        connect({}, engine, **self._options).close()
        self._engine, self.has_met = engine, True

    def sync(self) -> None:
        # accelerate shards and wraps the model only when training or evaluation starts.
        if (model := self._trainer.model_wrapped) is not self._model:
            self.close()
            if self._owes_base:
                self._send_base(model)
            self._link, self._model = connect(model, self._engine, **self._options), model
        private.log(self._trainer, self._link.sync().metrics())

    def _send_base(self, model: Any) -> None:
        """Once. The engine has loaded the checkpoint that the model names, which the model needn't equal."""
        options = {name: value for name, value in self._options.items() if name != "adapter"}
        with (
            connect(model, self._engine, **options) as link,
            self._trainer.accelerator.unwrap_model(self._trainer.model).disable_adapter(),
        ):
            link.sync()
        self._owes_base = False

    def close(self) -> None:
        link, self._link, self._model = self._link, None, None
        if link is not None:
            link.close()
