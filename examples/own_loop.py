"""A training loop of your own: REINFORCE, rewarding completions that are full of digits.

python examples/own_loop.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM

import changeover

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

with (
    changeover.LocalEngine(name, dtype=torch.float32) as engine,
    changeover.connect(model, engine, optimizer=optimizer) as link,
):
    for step in range(3):
        with link.rollout():  # The engine now has the trainer's current weights, and its memory.
            completions = engine.generate(["the answer is"] * 8, max_new_tokens=8, seed=step)

        rewards = torch.tensor([sum(map(str.isdigit, one.text)) for one in completions], dtype=torch.float32)
        gaps = []
        for one, advantage in zip(completions, rewards - rewards.mean(), strict=True):
            ids = torch.tensor(one.prompt + one.tokens, device=device)
            logits = model(ids[None]).logits[0, len(one.prompt) - 1 : -1]
            logprobs = logits.log_softmax(-1)[range(len(one.tokens)), one.tokens].cpu()
            (-advantage * logprobs.mean()).backward()
            gaps.append(logprobs.detach() - torch.tensor(one.logprobs))
        optimizer.step()
        optimizer.zero_grad()
        print(
            f"version {engine.version}: reward {rewards.mean():.2f}, gap {torch.cat(gaps).abs().mean():.1e}"
        )
