"""One layer whose weights vLLM processes after loading: where they arrive, and how to process them again."""

from collections.abc import Collection
from types import FunctionType

import torch
from torch import nn

from changeover.engines.vllm import processing, releases
from changeover.engines.vllm.snapshot import Snapshot, overwrite, same_view
from changeover.errors import ChangeoverError, UnsupportedError, describe
from changeover.tracing.sandbox import same_bytes

_PERIOD = 1_000_003
"""Trial values repeat, so that checking them needs no second copy. No repacking moves data by this prime."""


class Layer:
    def __init__(self, name: str, module: nn.Module, others: Collection[int], device: torch.device) -> None:
        self.name, self.module, self._others, self._device = name, module, others, device
        self.built, self._fixed = processing.as_built(module)
        self._attention = processing.is_attention(module)
        if self._attention:
            # Its KV scales become Python numbers, so they get no place to arrive in. The rest load in place.
            self._fixed |= self.built.keys() & module._parameters.keys()
            self.built = {}
        self.homes = {name: self._home(name) for name in self.built}
        """Views of live memory that can take the checkpoint's format. None where there is no room."""
        self.inlets = {
            name: processing.parameter_like(built, module, self._none(built))
            for name, built in self.built.items()
        }
        """What the loader sees. The objects last, so that a plan does; their memory comes and goes."""

    def pattern(self) -> tuple[object, ...]:
        """Equal for layers that processing treats alike."""
        module, method = self.module, processing.method_of(self.module)
        flags = [(key, value) for key, value in vars(module).items() if isinstance(value, bool | None)]
        tensors = [*self.built.items(), *module.named_parameters(recurse=False)]
        return type(module), type(method), *flags, *((n, t.dtype, t.shape, t.stride()) for n, t in tensors)

    def is_loadable(self) -> bool:
        """Whether its parameters still have the classes and attributes that its loader relies on."""
        pairs = ((built, self.module._parameters.get(name)) for name, built in self.built.items())
        return all(
            type(live) is type(built) and vars(built).keys() <= vars(live).keys() for built, live in pairs
        )

    def provide(self) -> None:
        for name, inlet in self.inlets.items():
            home = self.homes[name]
            inlet.data = self._blank(self.built[name]) if home is None else home

    def release(self) -> None:
        for inlet in self.inlets.values():
            inlet.data = self._none(inlet)

    def unpack(self, parameters: dict[str, torch.Tensor]) -> None:
        """Make it look as it did before processing. The caller puts back what it had."""
        for registry in (self.module._parameters, self.module._buffers):
            for name in [name for name, held in registry.items() if held is not None]:
                if name not in self._fixed:
                    del registry[name]
        self.module._parameters.update(parameters)  # type: ignore[arg-type]

    def repack(self, dtype: torch.dtype) -> None:
        """Process what has arrived, and leave the results at the addresses of the last ones."""
        live = self._snapshot()
        try:
            self._prepare({name: inlet.data for name, inlet in self.inlets.items()})
            self._process(dtype)
            after = self._snapshot()
            pairs = self._changes(live, after)
        finally:
            live.restore()
        overwrite(pairs)
        vars(self.module).update(after.closures)
        self.release()

    def is_plain(self, dtype: torch.dtype) -> bool:
        """Whether processing does nothing, by trying it on scratch memory. Raises if `repack` would fail."""
        if not all(built.is_floating_point() for built in self.built.values()):
            return False  # packed integers: made-up ones could be taken for indices
        block = torch.empty(_PERIOD, dtype=torch.float32, device=self._device)
        block.uniform_(0.25, 1, generator=torch.Generator(self._device).manual_seed(0))
        trial = {name: self._blank(built) for name, built in self.built.items()}
        for tensor in trial.values():
            for part in _parts(tensor):
                part.copy_(block[: len(part)])
        live, backups = self._snapshot(), []
        try:
            self._prepare(trial)
            before = self._snapshot()
            # Processing may update in place what it derived last time.
            bystanders = [t.untyped_storage() for p, t in before.tensors.items() if p[0] not in trial]
            backups = [(storage, storage.clone()) for storage in bystanders if storage.device.type != "meta"]
            self._process(dtype)
            after = self._snapshot()
            pairs = self._changes(live, after, trial=True)
            touched = not all(same_bytes(storage, backup) for storage, backup in backups)
        finally:
            live.restore()
            for storage, backup in backups:
                storage.copy_(backup)
        return (
            not touched
            and all(name in self.built or name in self._fixed for (name,) in live.parameters)
            and after.closures == live.closures
            and after.numbers.items() >= live.numbers.items()
            and all(
                any(same_view(new, tensor) for tensor in trial.values()) or _same(old, new)
                for old, new in pairs
            )
            and all(self._untouched(name, tensor, after, block) for name, tensor in trial.items())
        )

    def _untouched(self, name: str, trial: torch.Tensor, after: Snapshot, block: torch.Tensor) -> bool:
        home, live, new = self.homes[name], self.module._parameters.get(name), after.tensors.get((name,))
        if (
            home is None
            or live is None
            or new is None
            or not (same_view(home, live) and same_view(new, trial))
        ):
            return False
        return all(_same(part, block[: len(part)].to(part.dtype)) for part in _parts(trial))

    def _prepare(self, values: dict[str, torch.Tensor]) -> None:
        self.unpack(
            {n: processing.parameter_like(self.built[n], self.module, data) for n, data in values.items()}
        )
        if not self._attention:
            processing.forget_processing(self.module)

    def _process(self, dtype: torch.dtype) -> None:
        try:
            if self._attention:
                releases.finish_attention(self.module, dtype)
            else:
                processing.method_of(self.module).process_weights_after_loading(self.module)
        except Exception as error:
            raise self._refusal(describe(error)) from error

    def _changes(
        self, live: Snapshot, after: Snapshot, trial: bool = False
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if self._device.type != "cpu":
            for name, closure in after.closures.items():
                if closure is not live.closures.get(name) and _holds_tensors(closure):
                    raise self._refusal(f"{name} hides tensors, which CUDA graphs would keep")
        try:
            return live.changes(after, numbers=not trial)
        except ChangeoverError as error:
            raise self._refusal(str(error)) from None

    def _refusal(self, cause: str) -> ChangeoverError:
        return UnsupportedError(
            f"vLLM's processing of {self.name} can't be repeated in place ({cause}). Start the engine with "
            "another kernel backend or quantisation."
        )

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.module, self._others)

    def _home(self, name: str) -> torch.Tensor | None:
        built, live = self.built[name], self.module._parameters.get(name)
        if live is None:
            return None
        if (live.dtype, live.shape, live.stride()) == (built.dtype, built.shape, built.stride()):
            return live.data
        storage = live.untyped_storage()
        if not (built.is_contiguous() and built.nbytes <= live.nbytes == storage.nbytes()):
            return None
        return torch.empty(0, dtype=built.dtype, device=live.device).set_(
            storage, 0, built.shape, built.stride()
        )

    def _blank(self, built: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(built.shape, built.stride(), dtype=built.dtype, device=self._device)

    def _none(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, dtype=like.dtype, device=self._device)


def _parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.as_strided((tensor.numel(),), (1,)).split(_PERIOD)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(*(t.contiguous().view(-1).view(torch.uint8) for t in (a, b.to(a.device))))


def _holds_tensors(closure: FunctionType) -> bool:
    return any(isinstance(cell.cell_contents, torch.Tensor) for cell in closure.__closure__ or ())
