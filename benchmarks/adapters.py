"""A sync of a LoRA adapter, beside saving it and having the engine load the file, on one live engine.

Each update has new values. Its first token is timed too, because SGLang fills a slot only when
a request needs it. After each pair of updates, both adapters must agree on that token's log-probability.
Files go to --folder, by default in shared memory, which is the quickest place for them.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import changeover

PROMPT = list(range(5, 21))
QWEN_3B = {"layers": 36, "hidden": 2048, "width": 11008, "rank": 32, "repeats": 7}
CONFINED = {
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_USE_FLASHINFER_SAMPLER": "0",
}  # fmt: skip


@contextmanager
def sglang_engine(folder, args):
    """Gives the engine, a function that loads a file as "file", and one that scores with an adapter."""
    import sglang

    options = {"attention_backend": "triton", "sampling_backend": "pytorch", "mem_fraction_static": 0.4}
    if args.device == "cpu":
        options = {"attention_backend": "torch_native", "lora_backend": "torch_native"}
        options |= {"disable_overlap_schedule": True, "sleep_on_idle": True}
    with sglang.Engine(
        model_path=folder, device=args.device, skip_tokenizer_init=True, max_total_tokens=1024,
        enable_lora=True, max_lora_rank=args.rank, max_loras_per_batch=3, grammar_backend="none",
        lora_target_modules=["qkv_proj", "o_proj", "gate_up_proj", "down_proj"], disable_cuda_graph=True,
        **options,
    ) as engine:  # fmt: skip

        def load(path, number):
            if number > 1:
                engine.unload_lora_adapter("file")
            if not (result := engine.load_lora_adapter("file", path)).success:
                sys.exit(result.error_message)

        def score(name):
            sampling = {"temperature": 0, "max_new_tokens": 1}
            output = engine.generate(None, sampling, PROMPT, lora_path=name, return_logprob=True)
            return output["meta_info"]["output_token_logprobs"][0][0]

        yield engine, load, score


@contextmanager
def vllm_engine(folder, args):
    import vllm
    from vllm.lora.request import LoRARequest

    llm = vllm.LLM(
        folder, skip_tokenizer_init=True, enforce_eager=True, max_model_len=256, enable_lora=True,
        max_lora_rank=args.rank, max_loras=2, kv_cache_memory_bytes=256 << 20, gpu_memory_utilization=0.1,
    )  # fmt: skip
    requests = {"ours": LoRARequest("ours", 1, "changeover")}

    def load(path, number):
        if number > 1:
            llm.llm_engine.remove_lora(number)
        requests["file"] = LoRARequest(f"file-{number}", number + 1, path)
        llm.llm_engine.add_lora(requests["file"])

    def score(name):
        sampling = vllm.SamplingParams(temperature=0, max_tokens=1, logprobs=0, detokenize=False)
        prompt = {"prompt_token_ids": PROMPT}
        (output,) = llm.generate(prompt, sampling, lora_request=requests[name], use_tqdm=False)
        return output.outputs[0].cumulative_logprob

    try:
        yield llm, load, score
    finally:
        llm.llm_engine.engine_core.shutdown()


def trainer(args, folder):
    config = AutoConfig.for_model(
        "qwen2", vocab_size=1024, hidden_size=args.hidden, intermediate_size=args.width,
        num_hidden_layers=args.layers, num_attention_heads=max(args.hidden // 128, 2), num_key_value_heads=2,
    )  # fmt: skip
    with torch.device(args.device):
        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    base.save_pretrained(folder)
    lora = peft.LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    return peft.get_peft_model(base, lora)


def measure(model, engine, load, score, folder, repeats):
    """Each step's times. The methods take turns, so that noise falls on both alike."""
    steps = "changeover", "  its first token", "save and load", "  its first token "
    times, seen = {step: [] for step in steps}, set()
    with changeover.connect(model, engine, adapter="ours", timeout=300) as link:
        for number in range(1, repeats + 2):
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.data.normal_(std=0.02)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            marks = [time.perf_counter()]
            report = link.sync()
            marks.append(time.perf_counter())
            ours = score("ours")
            marks.append(time.perf_counter())
            model.save_pretrained(path := f"{folder}/{number}", save_embedding_layers=False)
            load(path, number)
            marks.append(time.perf_counter())
            theirs = score("file")
            marks.append(time.perf_counter())
            for found, start, end in zip(times.values(), marks, marks[1:], strict=False):
                found.append(end - start)
            Path(path, "adapter_model.safetensors").unlink()
            # A GPU's LoRA kernels don't add in a fixed order, and the largest logit moves in steps of 1/64.
            if abs(ours - theirs) > 0.1:
                sys.exit(f"Version {number} gave {ours} after a sync, and {theirs} from its file.")
            seen.add(ours)
    if len(seen) == 1:
        sys.exit("Every version gave the same answer.")
    return times, report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["sglang", "vllm"])
    for name, default in QWEN_3B.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--folder", default="/dev/shm")
    args = parser.parse_args()
    if min(getattr(args, name) for name in QWEN_3B) < 1:
        parser.error("every size must be at least 1")
    os.environ.update(CONFINED | dict(os.environ))
    start = sglang_engine if args.engine == "sglang" else vllm_engine
    with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory(dir=args.folder) as files:
        model = trainer(args, base)
        with start(base, args) as running:
            times, report = measure(model, *running, files, args.repeats)
    print(f"Rank {args.rank}, {report.bytes / 1e6:.1f} MB, into {args.engine} on {args.device}")
    ours = statistics.median(times["changeover"][1:])
    print(f"{'':24}{'first, ms':>12}{'median, ms':>12}{'range, ms':>16}{'ratio':>8}")
    for name, (first, *rest) in times.items():
        median, spread = statistics.median(rest), f"{min(rest) * 1e3:.0f}-{max(rest) * 1e3:.0f}"
        print(f"{name:24}{first * 1e3:12.0f}{median * 1e3:12.1f}{spread:>16}{median / ours:8.1f}")


if __name__ == "__main__":
    main()
