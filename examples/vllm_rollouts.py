"""A training loop beside a stock vllm.LLM: REINFORCE, rewarding completions that are full of digits.

python examples/vllm_rollouts.py [MODEL]
"""

import sys

import torch
import vllm
from transformers import AutoModelForCausalLM

import changeover


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    on_gpu = torch.cuda.is_available()
    llm = vllm.LLM(
        name, enable_sleep_mode=on_gpu, enforce_eager=not on_gpu, gpu_memory_utilization=0.1,
        kv_cache_memory_bytes=256 << 20, max_model_len=256,
    )  # fmt: skip
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to("cuda" if on_gpu else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    settings = vllm.SamplingParams(n=8, max_tokens=8, logprobs=0)

    with changeover.connect(model, llm, optimizer=optimizer) as link:
        for _ in range(3):
            with link.rollout() as report:  # The engine has the GPU, and the trainer's current weights.
                (group,) = llm.generate("the answer is", settings, use_tqdm=False)

            rewards = torch.tensor([float(sum(map(str.isdigit, one.text))) for one in group.outputs])
            gap = 0.0
            for one, advantage in zip(group.outputs, (rewards - rewards.mean()).tolist(), strict=True):
                prompt, tokens = group.prompt_token_ids, list(one.token_ids)
                logits = model(torch.tensor([prompt + tokens], device=model.device)).logits
                logprob = logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens].mean()
                (-advantage * logprob).backward()
                gap += abs(logprob.item() - one.cumulative_logprob / len(tokens)) / len(rewards)
            optimizer.step()
            optimizer.zero_grad()
            print(f"version {report.version}: reward {rewards.mean():.2f}, gap {gap:.3f}")


if __name__ == "__main__":  # vLLM's processes import this file again
    main(*sys.argv[1:])
