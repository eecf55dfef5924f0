"""A model with no weights, and the values that the bench gives it. Any process can make any version."""

import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from changeover.arguments import whole_number
from changeover.cli.bench.job import PRESETS, Job
from changeover.errors import ChangeoverError
from changeover.plan.manifest import MAX_TENSORS
from changeover.tracing.transformers import conversions

MAX_LAYERS = 1000
Weights = Iterator[tuple[str, torch.Tensor]]


class Blueprint:
    def __init__(self, job: Job) -> None:
        with torch.device("meta"):
            self.module = _build(job)
        self._convert = next(conversions(self.module), dict)
        first_names: dict[int, str] = {}
        state = self.module.state_dict(keep_vars=True)
        self._state = {n: t.detach() for n, t in state.items() if first_names.setdefault(id(t), n) == n}
        require_few(job.model, self._count())

    def _count(self) -> int:
        """The checkpoint's tensors. Converting thousands of experts is slow, so like layers go once."""
        counted: dict[object, int] = {}
        total = 0
        for layer in _layers(self._state):
            form = tuple((re.sub(r"\d+", "", name), self._state[name].shape) for name in layer)
            if form not in counted:
                counted[form] = len(self._convert({name: self._state[name] for name in layer}))
            total += counted[form]
        return total

    def values(self, name: str, version: int, device: torch.device) -> torch.Tensor:
        """The whole of a tensor of the state dict."""
        like, generator = self._state[name], torch.Generator(device)
        generator.manual_seed(zlib.crc32(f"{version} {name}".encode()))
        drawn = like.dtype if like.is_floating_point() else torch.float32
        tensor = torch.empty(like.shape, dtype=drawn, device=device).uniform_(-100, 100, generator=generator)
        return tensor.to(like.dtype)

    def names(self) -> list[str]:
        """The state dict's, with each tied tensor once."""
        return list(self._state)

    def checkpoint(
        self, whole: Callable[[str], torch.Tensor] | None = None, names: Iterable[str] | None = None
    ) -> Weights:
        """The checkpoint's tensors, by transformers' own conversion of the `whole` state-dict tensors."""
        for layer in _layers(self._state if names is None else names):
            yield from self._convert(
                {name: (whole or self._state.__getitem__)(name) for name in layer}
            ).items()

    def version(self, version: int, device: torch.device) -> Weights:
        return self.checkpoint(lambda name: self.values(name, version, device))


def require_few(model: str, tensors: int) -> None:
    if tensors > MAX_TENSORS:
        raise ChangeoverError(
            f"{model} has {tensors:,} tensors, counting each expert's, and the limit is {MAX_TENSORS:,}. "
            "Use fewer --layers."
        )


def _layers(names: Iterable[str]) -> Iterator[list[str]]:
    return (list(layer) for _, layer in itertools.groupby(names, lambda name: re.findall(r"\d+", name)[:1]))


def _build(job: Job) -> nn.Module:
    if equal := re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", job.model.lower()):
        count, kib = map(int, equal.groups())
        if not (0 < count <= MAX_TENSORS and kib):
            raise ChangeoverError(f"--model {job.model}: give 1 to {MAX_TENSORS} tensors of at least 1 KiB")
        return nn.ParameterList(torch.empty(kib, 512, dtype=torch.bfloat16) for _ in range(count))

    import transformers

    from changeover.engines.local.config import read_config, unloadable

    model = os.path.expanduser(PRESETS.get(job.model.lower(), job.model))
    try:
        config = read_config(model, job.trust_remote_code)
    except ChangeoverError as error:
        # An error with no cause is about the file itself, and not about what transformers makes of it.
        if (config := error.__cause__ and _by_architecture(model)) is None:
            if os.path.lexists(model):
                raise
            raise ChangeoverError(f"{error} The presets are {', '.join(PRESETS)}.") from error
    if job.layers is not None:
        text = config.get_text_config()
        text.num_hidden_layers = job.layers
        if kinds := vars(text).get("layer_types"):
            text.layer_types = list(itertools.islice(itertools.cycle(kinds), job.layers))
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for name in ("depth", "num_hidden_layers"):
            if type(layers := getattr(part, name, None)) is int:
                whole_number(f"{name} in {job.model}", layers, 0, MAX_LAYERS)
    multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto: Any = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    try:
        return auto.from_config(config, dtype=torch.bfloat16, trust_remote_code=job.trust_remote_code)
    except Exception as error:
        raise unloadable(job.model, error) from error


def _by_architecture(model: str) -> Any:
    """A configuration of its own type may name an architecture that transformers has. Engines go by that."""
    import transformers

    try:
        fields, _ = transformers.PreTrainedConfig.get_config_dict(model)
        if fields.pop("model_type", None) in transformers.CONFIG_MAPPING:
            return None
        fields.pop("auto_map", None)
        return getattr(transformers, fields["architectures"][0]).config_class(**fields)
    except Exception:
        return None
