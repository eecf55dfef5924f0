"""transformers' KV cache, laid out in memory that was set aside for it.

Only layers of full attention go there. Sliding windows and recurrent states are small, and stay torch's.
"""

from typing import Any

import torch
import torch.distributed as dist
from transformers.cache_utils import DynamicCache, DynamicLayer

from changeover.errors import ChangeoverError
from changeover.memory.chunk import round_up

_ALIGNMENT = 256


class _Slab:
    def __init__(self, memory: torch.Tensor) -> None:
        self._memory, self._taken = memory, 0

    def take(self, like: torch.Tensor, length: int) -> torch.Tensor:
        shape = torch.Size((*like.shape[:-2], length, like.shape[-1]))
        start, nbytes = self._taken, shape.numel() * like.element_size()
        self._taken += round_up(nbytes, _ALIGNMENT)
        return self._memory[start : start + nbytes].view(like.dtype).view(shape)


class _Layer(DynamicLayer):
    def __init__(self, slab: _Slab, length: int) -> None:
        super().__init__()
        self._slab, self._length = slab, length
        self._rooms: list[torch.Tensor] = []

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        start, states = self.get_seq_length(), (key_states, value_states)
        if not self._rooms:
            self.lazy_initialization(*states)
            self._rooms = [self._slab.take(new, self._length) for new in states]
        end = start + key_states.shape[-2]
        for room, new in zip(self._rooms, states, strict=True):
            room[..., start:end, :] = new
        self.keys, self.values = (room[..., :end, :] for room in self._rooms)
        return self.keys, self.values


class Caches:
    """Every rank of an engine makes the same calls."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        self._config = model.config.get_text_config(decoder=True)
        self._token_bytes: int | None = None
        self._layers: list[int] = []
        self._name = "past_key_values"
        """What `generate` calls a cache, in its arguments and its output. Newer releases say "cache"."""

    def capacity(self, memory: torch.Tensor | None, longest: int) -> int | None:
        """How many tokens fit on every rank, or None if there is no limit. One sequence has `longest`."""
        if memory is None or not (token_bytes := self._measure()):
            return None
        tokens = torch.tensor([max(memory.nbytes - 2 * len(self._layers) * _ALIGNMENT, 0) // token_bytes])
        if dist.is_initialized():
            dist.all_reduce(tokens, dist.ReduceOp.MIN)
        if tokens < longest:
            raise ChangeoverError(
                f"The KV cache holds {int(tokens):,} tokens, and one sequence needs {longest:,}. "
                "Raise kv_cache_bytes or tp, or lower max_new_tokens."
            )
        return int(tokens)

    def options(self, memory: torch.Tensor | None, length: int) -> dict[str, Any]:
        """For `generate`: an empty cache for sequences of up to `length`."""
        if memory is None or not self._measure():
            return {}
        cache, slab = DynamicCache(config=self._config), _Slab(memory)
        for index in self._layers:
            cache.layers[index] = _Layer(slab, length)
        return {self._name: cache}

    def _measure(self) -> int:
        """The bytes for each token, from generating one. 0 if the model has a cache of its own kind."""
        if self._token_bytes is None:
            ids = torch.zeros(1, 1, dtype=torch.long, device=self._device)
            output = self._model.generate(
                input_ids=ids, attention_mask=ids + 1, max_new_tokens=1, return_dict_in_generate=True
            )
            self._name = "cache" if hasattr(output, "cache") else self._name
            cache = getattr(output, self._name)
            layers: Any = cache.layers if type(cache) is DynamicCache else []
            self._layers = [
                index
                for index, layer in enumerate(layers[: len(DynamicCache(config=self._config).layers)])
                if type(layer) is DynamicLayer and layer.get_seq_length() == 1
            ]
            self._token_bytes = sum(layers[n].keys.nbytes + layers[n].values.nbytes for n in self._layers)
        return self._token_bytes
