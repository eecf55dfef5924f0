"""Drive transformers' `generate`, keeping one log-probability for each token.

`generate_batch` is not used because it can't run models with multi-head latent attention.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, StoppingCriteriaList

from changeover.engines.local.cache import Caches
from changeover.engines.local.config import context_length
from changeover.engines.local.loading import load_tokenizer
from changeover.engines.local.messages import Completion, Generate, Load
from changeover.errors import ChangeoverError


class _Draw(LogitsProcessor):
    """Picks each token itself and leaves a greedy `generate` no other choice.

    transformers would report log-probabilities only by keeping every step's scores for the whole vocabulary.
    """

    def __init__(self, temperature: float, random: torch.Generator, progress: Callable[[], bool]) -> None:
        self.logprobs: list[torch.Tensor] = []
        self.halted = False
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
        self.halted |= self._progress()
        if dist.is_initialized():
            # A last-bit difference between ranks must not let their sequences, or their errors, part.
            drawn = torch.cat([tokens, chosen.double(), torch.full_like(tokens, self.halted)], dim=1)
            dist.broadcast(drawn, src=0)
            tokens, chosen, self.halted = drawn[:, :1].long(), drawn[:, 1:2].float(), bool(drawn[0, 2])
        self.logprobs.append(chosen)
        return scores.fill_(-torch.inf).scatter_(1, tokens, 0.0)

    def stops(self, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.full((len(input_ids),), self.halted, device=input_ids.device)


class Sampler:
    """Every rank of an engine makes the same calls, and raises the same ChangeoverErrors."""

    def __init__(self, model: Any, load: Load, device: torch.device, progress: Callable[[], bool]) -> None:
        """`progress` is called at each token, and says whether to halt."""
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
        made = request.begun or [
            Completion(prompt=prompt, tokens=[], logprobs=[], text=self._decode([]), version=version)
            for prompt in prompts
        ]
        seed = (request.seed + sum(len(one.tokens) for one in made)) % 2**64  # no draw is used twice
        random = torch.Generator(self._device).manual_seed(seed)
        # Similar lengths need less padding, and with the longest first, memory runs out early if at all.
        order = [index for index, one in enumerate(made) if self.unfinished(one, request)]
        order.sort(key=lambda index: (-len(made[index].tokens), -len(prompts[index])))
        capacity = self._caches.capacity(slab, max(map(len, prompts), default=0) + request.max_new_tokens)
        start, halted = 0, False
        while start < len(order) and not halted:
            first = made[order[start]]
            length = len(first.prompt) + request.max_new_tokens
            size = self._max_batch if capacity is None else min(self._max_batch, capacity // length)
            indices = [i for i in order[start : start + size] if len(made[i].tokens) == len(first.tokens)]
            draw, cache = (
                _Draw(request.temperature, random, self._progress),
                self._caches.options(slab, length),
            )
            batch = self._batch([made[index] for index in indices], request, draw, version, cache)
            for index, one in zip(indices, batch, strict=True):
                made[index] = one
            start, halted = start + len(indices), draw.halted
        return made

    def unfinished(self, one: Completion, request: Generate) -> bool:
        return len(one.tokens) < request.max_new_tokens and not (one.tokens and one.tokens[-1] in self._stops)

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
        self, begun: list[Completion], request: Generate, draw: _Draw, version: int, cache: dict[str, Any]
    ) -> list[Completion]:
        """All that are `begun` have as many new tokens."""
        prompts = [one.prompt + one.tokens for one in begun]
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
        sequences = self._model.generate(
            input_ids=ids.to(self._device),
            attention_mask=mask.long().to(self._device),
            max_new_tokens=request.max_new_tokens - len(begun[0].tokens),
            logits_processor=LogitsProcessorList([draw]),
            stopping_criteria=StoppingCriteriaList([draw.stops]),
            **cache,
        )
        completions = []
        rows = zip(begun, sequences[:, width:].tolist(), torch.cat(draw.logprobs, dim=1).cpu(), strict=True)
        for one, tokens, logprobs in rows:
            end = next((at + 1 for at, token in enumerate(tokens) if token in self._stops), len(tokens))
            if not logprobs[:end].isfinite().all():
                raise ChangeoverError(
                    f"The logits of version {version} are not finite. If training diverged, sync good "
                    "weights; if the dtype overflowed, use bfloat16 or float32."
                )
            completions.append(
                Completion(
                    prompt=one.prompt,
                    tokens=one.tokens + tokens[:end],
                    logprobs=one.logprobs + logprobs[:end].tolist(),
                    text=self._decode(one.tokens + tokens[:end]),
                    version=version,
                    versions=one.versions + [version] * len(tokens[:end]),
                )
            )
        return completions

    def _decode(self, tokens: list[int]) -> str | None:
        return None if self._tokenizer is None else self._tokenizer.decode(tokens, skip_special_tokens=True)
