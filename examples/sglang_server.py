"""An async training loop beside a stock SGLang server: REINFORCE, rewarding completions full of digits.

sglang serve --model-path MODEL --enable-memory-saver --port 30000
python examples/sglang_server.py MODEL http://127.0.0.1:30000
"""

import asyncio
import sys

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import changeover


async def main(name, url):
    prompt = AutoTokenizer.from_pretrained(name).encode("the answer is")
    request = {"input_ids": [prompt] * 8, "sampling_params": {"max_new_tokens": 8}, "return_logprob": True}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    with changeover.connect(model, url, optimizer=optimizer) as link:
        for _ in range(3):
            # In the block, the trainer is off the GPU and the server has the trainer's current weights.
            async with link.rollout() as report, httpx.AsyncClient(timeout=60, trust_env=False) as client:
                outputs = (await client.post(f"{url}/generate", json=request)).raise_for_status().json()

            rewards = torch.tensor([sum(map(str.isdigit, one["text"])) for one in outputs]).float()
            gaps = []
            for one, advantage in zip(outputs, rewards - rewards.mean(), strict=True):
                sampled, tokens, _ = map(list, zip(*one["meta_info"]["output_token_logprobs"], strict=True))
                logits = model(torch.tensor([prompt + tokens], device=device)).logits[0, len(prompt) - 1 : -1]
                logprobs = logits.log_softmax(-1)[range(len(tokens)), tokens].cpu()
                (-advantage * logprobs.mean()).backward()
                gaps.append(logprobs.detach() - torch.tensor(sampled))
            optimizer.step()
            optimizer.zero_grad()
            gap = torch.cat(gaps).abs().mean()
            print(f"version {report.version}: reward {rewards.mean():.2f}, gap {gap:.1e}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
