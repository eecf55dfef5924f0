"""The sharded update against the same objective written out for one unsharded model."""

import msgspec
import pytest
import torch
import transformers

from changeover.cli.grpo.job import Job
from changeover.cli.grpo.policy import Policy, Sample, Update, advantages
from changeover.cli.ranks import Rank, Ranks
from tests.engines.tiny_checkpoints import random_model, save_checkpoint

# Five samples in twos over two ranks: rank 1 has none left for the second pass.
SAMPLES = [
    Sample([3, 4, 5], [6, 7], [-4.0, -3.0], 1.0),
    Sample([8], [9, 10, 11, 1], [-5.0, -2.0, -4.0, -9.0], -0.5),
    Sample([3, 4, 5, 6, 7, 8], [20], [-4.5], 0.25),
    Sample([12, 13], [14, 15, 16], [-3.0, -4.0, -5.0], -2.0),
    Sample([30, 31, 32], [33, 34], [-6.0, -1.0], 1.5),
]
TEMPERATURE, LR = 0.8, 1e-2


class Result(msgspec.Struct):
    update: Update


def update_and_save(rank: Rank, job: Job) -> None:
    policy = Policy(job, rank.device)
    for _ in range(2):
        rank.report(Result(policy.update(SAMPLES)))
    policy.save(job.save)


def plain_update(model, optimizer):
    terms, gaps = [], []
    for sample in SAMPLES:
        logits = model(torch.tensor([sample.prompt + sample.tokens])).logits[0] / TEMPERATURE
        for offset, (token, sampled) in enumerate(zip(sample.tokens, sample.logprobs, strict=True)):
            logprob = logits[len(sample.prompt) - 1 + offset].log_softmax(-1)[token]
            terms.append(-min((logprob - sampled).exp().item(), 2) * sample.advantage * logprob)
            gaps.append(abs(logprob.item() - sampled))
    torch.stack(terms).mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
    optimizer.step()
    optimizer.zero_grad()
    return sum(gaps) / len(gaps), norm


def test_two_updates_and_a_save_match_an_unsharded_model(tmp_path):
    job = Job(
        model=str(save_checkpoint("mla", tmp_path / "start")),
        save=str(tmp_path / "end"),
        temperature=TEMPERATURE,
        lr=LR,
        micro_batch=2,
        trust_remote_code=False,
        examples=[],
        reward=None,
        **dict.fromkeys(["steps", "prompts", "group_size", "max_new_tokens", "seed", "tp", "timeout"], 1),
    )
    with Ranks("tests.cli.test_grpo_policy:update_and_save", job, size=2, device="cpu", timeout=200) as ranks:
        model = random_model("mla")
        optimizer = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0)
        expected = [plain_update(model, optimizer) for _ in range(2)]
        found = [result.update for result in ranks.events(Result)]
    torch.testing.assert_close(
        torch.tensor(sorted(found)), torch.tensor(sorted(expected * 2)), rtol=1e-3, atol=0
    )
    saved = transformers.AutoModelForCausalLM.from_pretrained(job.save)
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=LR / 10)


def test_advantages_are_relative_to_the_group():
    assert advantages([0, 1, 2, 5, 5, 5], group_size=3) == pytest.approx([-1, 0, 1, 0, 0, 0], abs=1e-5)
