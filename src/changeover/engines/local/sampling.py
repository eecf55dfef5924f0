"""Drive transformers' `generate`, keeping one log-probability for each token.

`generate_batch` is not used because it can't run models with multi-head latent attention.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from changeover.engines.local.cache import Caches
from changeover.engines.local.config import context_length
from changeover.engines.local.loading import load_tokenizer
from changeover.engines.local.messages import Completion, Generate, Load
from changeover.errors import ChangeoverError


class _Draw(LogitsProcessor):
    """Picks each token itself and leaves a greedy `generate` no other choice.

    transformers would report log-probabilities only by keeping every step's scores for the whole vocabulary.
    """

    def __init__(self, temperature: float, random: torch.Generator, progress: Callable[[], None]) -> None:
        self.logprobs: list[torch.Tensor] = []
        self._temperature = temperature
        self._random = random
        self._progress = progress

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        logprobs = (scores / (self._temperature or 1.0)).log_softmax(-1)
        if self._temperature:
            # NaN is reported after the batch. In `multinomial` it would be a fatal assertion on a GPU.
            tokens = torch.multinomial(logprobs.exp().nan_to_num_(1.0), 1, generator=self._random)
        else:
            tokens = scores.argmax(-1, keepdim=True)
        chosen = logprobs.gather(1, tokens)
        if dist.is_initialized():
            # A last-bit difference between ranks must not let their sequences, or their errors, part.
            both = torch.cat([tokens.double(), chosen.double()], dim=1)
            dist.broadcast(both, src=0)
            tokens, chosen = both[:, :1].long(), both[:, 1:].float()
        self.logprobs.append(chosen)
        self._progress()
        return scores.fill_(-torch.inf).scatter_(1, tokens, 0.0)


class Sampler:
    """Every rank of an engine makes the same calls, and raises the same ChangeoverErrors."""

    def __init__(self, model: Any, load: Load, device: torch.device, progress: Callable[[], None]) -> None:
        self._model = model
        self._device = device
        self._max_batch = load.max_batch
        self._progress = progress
        self._caches = Caches(model, device)
        rows = model.get_input_embeddings().weight.shape[0]  # only this rank's, if it is a plain shard
        self._vocabulary = max(rows, getattr(model.config.get_text_config(decoder=True), "vocab_size", 0))
        self._tokenizer: Any = None
        try:
            self._tokenizer = load_tokenizer(load.model, load.trust_remote_code)
        except ChangeoverError as error:
            self._why_no_tokenizer = str(error)
        stops = model.generation_config.eos_token_id
        if stops is None and self._tokenizer is not None:
            stops = self._tokenizer.eos_token_id
        self._stops = [] if stops is None else [stops] if isinstance(stops, int) else list(stops)
        # `generate` fills whatever a call leaves unset from here, so the checkpoint's penalties, beams and
        # banned tokens have to go.
        model.generation_config = GenerationConfig(eos_token_id=self._stops or None, pad_token_id=0)

    def generate(self, request: Generate, version: int, slab: torch.Tensor | None) -> list[Completion]:
        """`slab` is the KV cache's memory, if any was set aside."""
        prompts = [self._encode(*item, request.max_new_tokens) for item in enumerate(request.prompts)]
        random = torch.Generator(self._device).manual_seed(request.seed)
        # Similar lengths need less padding, and with the longest first, memory runs out early if at all.
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        done: dict[int, Completion] = {}
        capacity = self._caches.capacity(slab, max(map(len, prompts), default=0) + request.max_new_tokens)
        while len(done) < len(order):
            length = len(prompts[order[len(done)]]) + request.max_new_tokens
            size = self._max_batch if capacity is None else min(self._max_batch, capacity // length)
            indices = order[len(done) : len(done) + size]
            cache = self._caches.options(slab, length)
            batch = self._batch([prompts[index] for index in indices], request, random, version, cache)
            done.update(zip(indices, batch, strict=True))
        return [done[index] for index in range(len(prompts))]

    def _encode(self, index: int, prompt: str | list[int], max_new_tokens: int) -> list[int]:
        if isinstance(prompt, str) and self._tokenizer is None:
            raise ChangeoverError(f"Prompt {index} is text, but {self._why_no_tokenizer}. Pass token ids.")
        tokens: list[int] = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if not prompt or not tokens:
            raise ChangeoverError(f"Prompt {index} is empty. Give it at least one token.")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self._vocabulary:
                raise ChangeoverError(
                    f"Prompt {index} holds token {token}, but the model's ids run from 0 to "
                    f"{self._vocabulary - 1}. Use the model's own tokenizer."
                )
        limit = context_length(self._model.config)
        if limit is not None and len(tokens) + max_new_tokens > limit:
            raise ChangeoverError(
                f"Prompt {index} has {len(tokens)} tokens, and with {max_new_tokens} new ones would pass the "
                f"model's limit of {limit}. Shorten it or lower max_new_tokens."
            )
        return tokens

    def _batch(
        self,
        prompts: list[list[int]],
        request: Generate,
        random: torch.Generator,
        version: int,
        cache: dict[str, Any],
    ) -> list[Completion]:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
        draw = _Draw(request.temperature, random, self._progress)
        sequences = self._model.generate(
            input_ids=ids.to(self._device),
            attention_mask=mask.long().to(self._device),
            max_new_tokens=request.max_new_tokens,
            logits_processor=LogitsProcessorList([draw]),
            **cache,
        )
        completions = []
        rows = zip(prompts, sequences[:, width:].tolist(), torch.cat(draw.logprobs, dim=1).cpu(), strict=True)
        for prompt, tokens, logprobs in rows:
            end = next((at + 1 for at, token in enumerate(tokens) if token in self._stops), len(tokens))
            if not logprobs[:end].isfinite().all():
                raise ChangeoverError(
                    f"The logits of version {version} are not finite. If training diverged, sync good "
                    "weights; if the dtype overflowed, use bfloat16 or float32."
                )
            completions.append(
                Completion(
                    prompt=prompt,
                    tokens=tokens[:end],
                    logprobs=logprobs[:end].tolist(),
                    text=self._decode(tokens[:end]),
                    version=version,
                )
            )
        return completions

    def _decode(self, tokens: list[int]) -> str | None:
        return None if self._tokenizer is None else self._tokenizer.decode(tokens, skip_special_tokens=True)
