"""A model with no weights, and the values that the bench gives it. Any process can make any version."""

import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterator

import torch
from torch import nn

from changeover.cli.bench.job import PRESETS, Job
from changeover.errors import ChangeoverError
from changeover.tracing.transformers import conversions

MAX_TENSORS = 1_000_000
Weights = Iterator[tuple[str, torch.Tensor]]


class Blueprint:
    def __init__(self, job: Job) -> None:
        with torch.device("meta"):
            self.module = _build(job)
        self._convert = next(conversions(self.module), dict)
        first_names: dict[int, str] = {}
        state = self.module.state_dict(keep_vars=True)
        self._state = {n: t.detach() for n, t in state.items() if first_names.setdefault(id(t), n) == n}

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

    def checkpoint(self, whole: Callable[[str], torch.Tensor] | None = None) -> Weights:
        """The checkpoint's tensors, by transformers' own conversion of the `whole` state-dict tensors."""
        for _, layer in itertools.groupby(self._state, key=lambda name: re.findall(r"\d+", name)[:1]):
            yield from self._convert(
                {name: (whole or self._state.__getitem__)(name) for name in layer}
            ).items()

    def version(self, version: int, device: torch.device) -> Weights:
        return self.checkpoint(lambda name: self.values(name, version, device))


def _build(job: Job) -> nn.Module:
    if equal := re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", job.model.lower()):
        count, kib = map(int, equal.groups())
        if not (0 < count <= MAX_TENSORS and kib):
            raise ChangeoverError(f"--model {job.model}: give 1 to {MAX_TENSORS} tensors of at least 1 KiB")
        return nn.ParameterList(torch.empty(kib, 512, dtype=torch.bfloat16) for _ in range(count))

    from transformers import AutoModelForCausalLM

    from changeover.engines.local.config import read_config, unloadable

    model = os.path.expanduser(PRESETS.get(job.model.lower(), job.model))
    try:
        config = read_config(model, job.trust_remote_code)
    except ChangeoverError as error:
        if os.path.lexists(model):
            raise
        raise ChangeoverError(f"{error} The presets are {', '.join(PRESETS)}.") from error
    try:
        if job.layers is not None:
            config.get_text_config().num_hidden_layers = job.layers
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, trust_remote_code=job.trust_remote_code
        )
    except Exception as error:
        raise unloadable(job.model, error) from error
