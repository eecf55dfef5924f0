"""What a GRPO job asks its engine, and how it scores the answers."""

from typing import Any

import msgspec

from changeover.cli.grpo.job import Example, Job
from changeover.cli.grpo.rewards import load_reward, score
from changeover.engines.local import Completion
from changeover.engines.local.config import context_length
from changeover.engines.local.loading import load_config, load_tokenizer
from changeover.errors import ChangeoverError, describe


class Task:
    """The prompts and their rewards. Everything that can be wrong with them is found before a model loads."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._reward = load_reward(job.reward)
        self._context = context_length(load_config(job.model, job.trust_remote_code))
        try:
            self.tokenizer = load_tokenizer(job.model, job.trust_remote_code)
        except ChangeoverError as error:
            raise ChangeoverError(f"{error}. Save one beside the model.") from error
        self._shown: set[tuple[str, ...]] = set()
        self._prompts = [self._encode(example) for example in job.examples]

    def _encode(self, example: Example) -> list[int]:
        prompt: Any = msgspec.to_builtins(example.prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.tokenizer.chat_template:
            self._require_shown(tuple(message["role"] for message in messages), example.where)
            text = self._render(messages, example.where)
            tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        else:
            tokens = self.tokenizer.encode("\n".join(message["content"] for message in messages))
        if self._context is not None and len(tokens) + self._job.max_new_tokens > self._context:
            raise ChangeoverError(
                f"{example.where}: {len(tokens)} prompt tokens and {self._job.max_new_tokens} new ones pass "
                f"the model's limit of {self._context}. Shorten the prompt or lower --max-new-tokens."
            )
        return tokens

    def _render(self, messages: list[dict[str, str]], where: str) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:
            raise ChangeoverError(
                f"{where}: the model's chat template refuses these messages ({describe(error)})."
            ) from error

    def _require_shown(self, roles: tuple[str, ...], where: str) -> None:
        """Templates skip roles that they don't know. They also edit contents, so marks stand in."""
        if roles in self._shown:
            return
        marked = [{"role": role, "content": f"(message {n})"} for n, role in enumerate(roles, start=1)]
        text = self._render(marked, where)
        for number, message in enumerate(marked, start=1):
            if message["content"] not in text:
                raise ChangeoverError(
                    f"{where}: the model's chat template leaves out message {number}, whose role is "
                    f"{message['role']!r:.40}. Give it a role that the template knows, such as 'user'."
                )
        self._shown.add(roles)

    def _indices(self, step: int) -> list[int]:
        chosen = range((step - 1) * self._job.prompts, step * self._job.prompts)
        return [index % len(self._prompts) for index in chosen for _ in range(self._job.group_size)]

    def prompts(self, step: int) -> list[list[int]]:
        return [self._prompts[index] for index in self._indices(step)]

    def rewards(self, step: int, completions: list[Completion]) -> list[float]:
        pairs = zip(completions, self._indices(step), strict=True)
        texts = ((self.tokenizer.decode(one.tokens, skip_special_tokens=True), index) for one, index in pairs)
        return [score(self._reward, text, self._job.examples[index]) for text, index in texts]
