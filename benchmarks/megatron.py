"""Moonlight from 8 real Megatron ranks into a TP4 layout, on one device: python -m benchmarks.megatron --help

Run it where Megatron-Core and Megatron-Bridge are installed: see tests/lanes/megatron/install. At full size
it needs a card with 141 GB. The peer is the Bridge's own export, which gathers, feeding verl's buckets.
"""

import argparse
import asyncio
import json
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch

import changeover
from benchmarks.peers import Verl, copy_ms, synchronize
from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.job import PRESETS, Job
from changeover.cli.bench.models import Engine
from tests.lanes.megatron.trainers import Trainer
from tests.support.processes import Side, barrier, preload, run

TRAINERS, ENGINES, TIMEOUT = 8, 4, 600
TINY = {
    "num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32,
    "n_routed_experts": 8, "vocab_size": 512, "kv_lora_rank": 16,
}  # fmt: skip
# By the end of a checkpoint name: Megatron's name, and the dimension that tensor parallelism cuts.
NAMES = {
    "embed_tokens.weight": ("embedding.word_embeddings.weight", 0),
    "lm_head.weight": ("output_layer.weight", 0),
    "model.norm.weight": ("decoder.final_layernorm.weight", None),
    "input_layernorm.weight": ("input_layernorm.weight", None),
    "post_attention_layernorm.weight": ("pre_mlp_layernorm.weight", None),
    "q_proj.weight": ("self_attention.linear_q_proj.weight", 0),
    "kv_a_proj_with_mqa.weight": ("self_attention.linear_kv_down_proj.weight", 0),
    "kv_a_layernorm.weight": ("self_attention.kv_layernorm.weight", None),
    "kv_b_proj.weight": ("self_attention.linear_kv_up_proj.weight", 0),
    "o_proj.weight": ("self_attention.linear_proj.weight", 1),
    "gate.weight": ("mlp.router.weight", None),
    "e_score_correction_bias": ("mlp.router.expert_bias", None),
    "gate_proj.weight": ("mlp.{}linear_fc1.weight", 0),
    "up_proj.weight": ("mlp.{}linear_fc1.weight", 0),
    "down_proj.weight": ("mlp.{}linear_fc2.weight", 1),
}


def fill(chunk, weights, experts):
    """This rank's shards, cut by hand, so that neither changeover nor the Bridge makes what is expected."""
    from megatron.core import parallel_state

    state = dict(chunk.named_parameters()) | dict(chunk.named_buffers())
    state = {name.removeprefix("module."): tensor for name, tensor in state.items()}
    layers = getattr(chunk, "module", chunk).decoder.layers
    local = {layer.layer_number - 1: number for number, layer in enumerate(layers)}
    first = experts // 2 * parallel_state.get_expert_model_parallel_rank()
    for name, whole in weights:
        own, dim = next(found for end, found in NAMES.items() if name.endswith(end))
        numbers, part = (
            [int(n) for n in re.findall(r"\d+", name)],
            parallel_state.get_tensor_model_parallel_rank(),
        )
        mlp = "shared_experts." if "shared" in name else ""
        if len(numbers) == 2:
            mlp, part = (
                f"experts.local_experts.{numbers[1] - first}.",
                parallel_state.get_expert_tensor_parallel_rank(),
            )
        target = state.get((f"decoder.layers.{local.get(numbers[0])}." if numbers else "") + own.format(mlp))
        if target is not None:
            if "fc1" in own:
                target = target.chunk(2)["up_proj" in name]
            target.data.copy_(whole if dim is None else whole.chunk(2, dim)[part])


def measure(args, folder, config):
    device, meet = torch.device(args.device), barrier(TRAINERS + ENGINES)
    job, peer = Job(folder, None, False, False, TRAINERS, ENGINES, args.repeats), Verl(512, args.device)
    layers, methods = config["num_hidden_layers"], {"direct": False, "direct, verified": True}

    def settle(name):
        synchronize()
        if device.type == "cuda":
            torch.cuda.empty_cache()
        meet(name)

    def train(rank):
        import tests.lanes.megatron.standins.cpu  # noqa: F401

        layout = {"pp": 2, "tp": 2, "ep": 2, "etp": 2, "last": layers // 2}
        trainer, blueprint = (
            Trainer(folder, dtype=torch.bfloat16, empty_on=args.device, **layout),
            Blueprint(job),
        )
        found = {}
        for version, (name, verify) in enumerate(methods.items()):
            options = {"receivers": ENGINES, "timeout": TIMEOUT, "verify": verify, "hf_config": folder}
            with changeover.Sender(trainer.chunks, f"{folder}/{version}", **options) as sender:
                times = []
                for repeat in range(args.repeats + 1):
                    if repeat == args.repeats:  # the last sync is the one that is checked
                        fill(
                            trainer.chunks[0], blueprint.version(version, device), config["n_routed_experts"]
                        )
                    settle(f"{name} {repeat}")
                    time.sleep(0.02)
                    torch.distributed.all_reduce(torch.zeros(1))
                    report = sender.send()
                    times.append(1000 * report.seconds)
                assert list(report.routes) == ["direct"] and not report.planned, report
                found[name] = times
                settle(f"{name} checked")
        found["floor"] = copy_ms(report.bytes, device) if rank == 0 else None
        settle("floor")
        return found | {"bytes": report.bytes, "gathered": gather(trainer, rank)}

    def gather(trainer, rank):
        """Every rank takes part in each gather. One on each engine rank's GPU would hand the result on."""
        total, sent = sum(tensor.nbytes for _, tensor in Blueprint(job).checkpoint()), 0

        def weights():
            nonlocal sent
            for name, tensor in trainer.bridge.export_hf_weights(trainer.chunks, show_progress=False):
                yield name, tensor
                sent += tensor.nbytes
                if sent >= args.gathered * total and args.gathered < 1:
                    return

        settle("gather")
        start = time.perf_counter()
        with trainer.on_host():
            if rank < ENGINES:
                sender = peer.module().BucketedWeightSender(
                    f"ipc://{folder}/v-{rank}", 512, args.device == "cpu"
                )
                asyncio.run(sender.async_send_weights(weights()))
            else:
                sum(1 for _ in weights())
        return time.perf_counter() - start, sent, total

    def serve(rank):
        engine, wrong = Engine(Blueprint(job), device, rank, ENGINES), []
        for version, name in enumerate(methods):
            with changeover.Receiver(engine, f"{folder}/{version}", timeout=TIMEOUT) as receiver:
                for repeat in range(args.repeats + 1):
                    engine.poison()
                    settle(f"{name} {repeat}")
                    receiver.receive()
                wrong.append(engine.first_wrong(version))
                settle(f"{name} checked")
        engine.poison()
        settle("floor")
        with peer.receiving(engine, rank, f"{folder}/v") as receive:
            settle("gather")
            receive()
        return [*wrong, engine.first_wrong(version) if args.gathered >= 1 else None]

    trainers, wrong = run(Side(train, TRAINERS), Side(serve, ENGINES, grouped=False), timeout=3 * TIMEOUT)
    assert not any(map(any, wrong)), f"the first wrong tensors, by engine rank and method: {wrong}"
    floor = trainers[0]["floor"]
    print(f"{trainers[0]['bytes'] / 1e9:.2f} GB into the engine, exactly; a plain copy takes {floor:.1f} ms")
    for name in methods:
        first, *later = map(max, zip(*(found[name] for found in trainers), strict=True))
        median, target = statistics.median(later), "" if methods[name] else " (target 1.5x on a GPU)"
        print(
            f"{name}: {median:.1f} ms ({min(later):.1f} to {max(later):.1f}), {median / floor:.2f}x{target}"
        )
        print(f"  first contact: {first / 1000:.1f} s")
    seconds, sent, total = max(found["gathered"] for found in trainers)
    print(f"gather, then bucket: {seconds:.1f} s for {sent / 1e9:.2f} of {total / 1e9:.2f} GB")
    print("  Its collectives go through gloo on one device. They aren't NVLink's.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a model small enough for a CPU")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument(
        "--gathered", type=float, default=1, help="stop the peer after this share of the model"
    )
    args = parser.parse_args()
    if args.device == "cuda":
        preload("json")  # importing Megatron touches CUDA, after which a process can't fork
    config = json.loads(PRESETS["moonlight-16b-a3b"].read_text()) | (TINY if args.tiny else {})
    config |= {"architectures": ["DeepseekV3ForCausalLM"], "num_nextn_predict_layers": 0}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        # The Bridge exports only the names that a checkpoint's index lists.
        names = [name for name, _ in Blueprint(Job(folder, None, False, False, 1, 1, 1)).checkpoint()]
        index = {"metadata": {}, "weight_map": dict.fromkeys(names, "absent.safetensors")}
        Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
        measure(args, folder, config)


if __name__ == "__main__":
    main()
