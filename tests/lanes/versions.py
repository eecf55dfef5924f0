"""Twenty updates of a live engine under constant requests, with each token checked against transformers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import torch

import changeover

CLIENTS, UPDATES, SECONDS = 4, 20, 120
ROUNDING = 0.15
"""Between one token's log-probability in bf16 and in float32. Another version's is off by several units."""
MODES = {
    "keep": {"atomic": True, "in_flight": "keep"},
    "keep, with the cache": {"atomic": True, "in_flight": "keep", "keep_cache": True},
    "keep, not atomic": {"in_flight": "keep"},
    "drain": {"atomic": True, "in_flight": "drain"},
    "abort": {"atomic": True, "in_flight": "abort"},
}


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    spans: list
    reason: str


def weights_of(model_of, keep_cache, version):
    """If the cache is kept, versions differ only after the last layer, and so cache the same."""
    model, first = model_of(version), model_of(0).model
    if keep_cache:
        model.model.layers.load_state_dict(first.layers.state_dict())
        model.model.embed_tokens.load_state_dict(first.embed_tokens.state_dict())
    return model


def check_versions(url, model_of, ask, options):
    """`ask(prompt, tokens)` gives an Answer. Versions are numbered in tens, and every fifth update is a
    rollback."""
    weights = cache(partial(weights_of, model_of, options.get("keep_cache")))
    answers, served = _under_load(url, model_of(0), weights, ask, options)
    exact = cache(lambda version: weights(int(version)).float().eval())
    for prompt, wanted, answer in answers:
        assert answer.reason == "length" or answer.reason == options["in_flight"] == "abort"
        assert len(answer.tokens) == wanted or answer.reason == "abort"
        check_tokens(prompt, answer, exact)
    made = [[int(span["version"]) for span in one.spans] for _, _, one in answers if one.tokens]
    mixed = sum(len(versions) > 1 for versions in made)
    print(f"\n{len(answers)} answers, {sum(len(one.tokens) for _, _, one in answers)} tokens, {mixed} mixed")
    assert {version for versions in made for version in versions} == set(served)
    assert mixed >= UPDATES / 2 if options["in_flight"] == "keep" else mixed == 0
    assert options["in_flight"] != "abort" or any(one.tokens and one.reason == "abort" for *_, one in answers)


def _under_load(url, trainer, weights, ask, options):
    answers, served, done, answered = [], [], threading.Event(), set()

    def client(number):
        prompt, wanted = [number + 3, 40, 41], 6 + 5 * number
        while not done.is_set():
            updates = len(served)
            answers.append((prompt, wanted, answer := ask(prompt, wanted)))
            if answer.reason == "length":
                answered.add(updates)
            prompt = [prompt[0], 3 + len(answers) % 200, 41]

    def sync(version):
        trainer.load_state_dict(weights(version).state_dict())
        served.append(link.sync(version=version).version)

    with changeover.connect(trainer, url, timeout=SECONDS, **options) as link, ThreadPoolExecutor() as pool:
        sync(0)
        clients = [pool.submit(client, number) for number in range(CLIENTS)]
        try:
            for step in range(1, UPDATES + 2):
                deadline = time.monotonic() + SECONDS
                while len(served) not in answered:  # so that every version makes some tokens
                    time.sleep(0.01)
                    assert time.monotonic() < deadline
                    assert not any(one.done() and one.result() is None for one in clients)
                if step % 5 == 0 and options.get("atomic"):
                    link.rollback()
                    served.append(served[-2])
                elif step <= UPDATES:
                    sync(10 * step)
        finally:
            done.set()
        for one in clients:
            one.result(SECONDS)
    return answers, served


@torch.no_grad()
def check_tokens(prompt, answer, model_of):
    if not answer.tokens:
        return
    ends = [span["end"] for span in answer.spans]
    assert [span["start"] for span in answer.spans] == [0, *ends[:-1]] and ends[-1] == len(answer.tokens)
    for span in answer.spans:
        model, part = model_of(span["version"]), slice(span["start"], span["end"])
        logits = model(torch.tensor([prompt + answer.tokens])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(answer.tokens)), answer.tokens]
        gaps = (expected - torch.tensor(answer.logprobs))[part].abs()
        assert gaps.max() < ROUNDING, (span, answer.spans, gaps)
