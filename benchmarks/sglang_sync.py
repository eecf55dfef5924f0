"""A sync beside SGLang's own flattened-bucket update, on one live engine with a Qwen3-MoE.

Both start from whole tensors in this process, so the buckets pay for no all-gather. Every update flips the
weights' signs, and is checked against SGLang's own checksum of that version as it loaded it from files.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import changeover
from benchmarks.peers import buckets

BUCKET_BYTES = 512 << 20
"""slime's default."""
ON_CPU = {"attention_backend": "torch_native", "disable_overlap_schedule": True, "grammar_backend": "none"}


def save_versions(args, folder):
    """Writes the folders 0 and 1, of opposite signs."""
    config = AutoConfig.for_model(
        "qwen3_moe", vocab_size=1024, hidden_size=args.hidden, moe_intermediate_size=args.width,
        num_hidden_layers=args.layers, num_experts=args.experts, num_experts_per_tok=2, head_dim=64,
        num_attention_heads=4 * args.tp, num_key_value_heads=args.tp, max_position_embeddings=512,
    )  # fmt: skip
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for version in "01":
        model.save_pretrained(folder / version)
        flip(model.state_dict())


def flip(weights):
    torch._foreach_neg_(list(weights.values()))


def update_by_buckets(engine, weights, tp):
    """Returns the seconds spent in the engine, which leave out packing and serialising."""
    from sglang.srt.utils import MultiprocessingSerializer
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    spent = 0.0

    def call(method, *arguments, **options):
        nonlocal spent
        start = time.perf_counter()
        success, message = method(*arguments, **options)
        spent += time.perf_counter() - start
        if not success:
            sys.exit(message)

    call(engine.begin_weight_update)
    for tensors in buckets(weights.items(), BUCKET_BYTES):
        bucket = FlattenedTensorBucket(named_tensors=tensors)
        payload = {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}
        serialised = [MultiprocessingSerializer.serialize(payload) for _ in range(tp)]
        call(engine.update_weights_from_tensor, serialised, load_format="flattened_bucket")
    call(engine.end_weight_update)
    return spent


def checksum(engine):
    from sglang.srt.managers.io_struct import CheckWeightsReqInput

    checking = engine.tokenizer_manager.check_weights(CheckWeightsReqInput(action="checksum"))
    success, message, _, found = engine.loop.run_until_complete(checking)
    return found if success else sys.exit(message)


def measure(engine, args, folder):
    """Each method's times. The methods take turns, so that noise falls on all alike."""
    expected = [checksum(engine)]
    engine.update_weights_from_disk(str(folder / "1"))
    expected.append(checksum(engine))
    if expected[0] == expected[1]:
        sys.exit("SGLang didn't load the second version.")
    weights = {}
    for path in (folder / "1").glob("*.safetensors"):
        weights |= {name: tensor.to(args.device, copy=True) for name, tensor in load_file(path).items()}
    megabytes = sum(tensor.nbytes for tensor in weights.values()) / 1e6
    print(f"{len(weights)} tensors, {megabytes:.0f} MB, into TP{args.tp} on {args.device}")

    times, version = {"changeover": [], "flattened buckets": [], "of which in the engine": []}, 1
    with changeover.connect(weights, engine, timeout=300) as link:

        def by_buckets():
            times["of which in the engine"].append(update_by_buckets(engine, weights, args.tp))

        for _ in range(1 + args.repeats):
            for name, update in (("changeover", link.sync), ("flattened buckets", by_buckets)):
                flip(weights)
                version ^= 1
                start = time.perf_counter()
                update()
                times[name].append(time.perf_counter() - start)
                if checksum(engine) != expected[version]:
                    sys.exit(f"The engine's weights are wrong after an update by {name}.")
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"tp": 2, "layers": 16, "experts": 128, "hidden": 128, "width": 64, "repeats": 7}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if min(getattr(args, name) for name in sizes) < 1:
        parser.error("every size must be at least 1")
    import sglang

    with tempfile.TemporaryDirectory() as folder:
        save_versions(args, Path(folder))
        with sglang.Engine(
            model_path=f"{folder}/0", device=args.device, tp_size=args.tp, skip_tokenizer_init=True,
            max_total_tokens=1024, sleep_on_idle=True, **(ON_CPU if args.device == "cpu" else {}),
        ) as engine:  # fmt: skip
            times = measure(engine, args, Path(folder))
    ours = statistics.median(times["changeover"][1:])
    print(f"{'':24}{'first, ms':>12}{'median, ms':>12}{'range, ms':>16}{'ratio':>8}")
    for name, (first, *rest) in times.items():
        median, spread = statistics.median(rest), f"{min(rest) * 1e3:.0f}-{max(rest) * 1e3:.0f}"
        print(f"{name:24}{first * 1e3:12.0f}{median * 1e3:12.1f}{spread:>16}{median / ours:8.1f}")


if __name__ == "__main__":
    main()
