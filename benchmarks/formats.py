"""The quantised formats, FP8 beside verl's, and LoRA: python -m benchmarks.formats --help

One trainer process and one engine process share a device. The engine's loader only looks names up. Each
method ends with a sync into a poisoned engine, which is compared with plain torch on whole tensors.
"""

import argparse
import gc
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import cached_property, partial
from types import SimpleNamespace

import peft
import torch
from torch import nn

from benchmarks.peers import Verl, copy_ms, load, receive, synchronize
from changeover import Receiver, Sender
from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.command import job_for
from tests.support.formats import quantise_rows

ATTENTION = ["q_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
RANK = 16
ROW = "{:24}{:>8}{:>16}{:>9}{:>8}{:>8}{:>9}  {}"


def verl_quantiser():
    """Its own class, which also says which tensors both sides of the comparison quantise."""
    Verl(0, "cpu").module()  # for the stand-ins
    sys.modules["verl.utils.kernel.fp8_kernel"] = load("verl/utils/kernel/fp8_kernel.py")
    return load("verl/utils/fp8_utils.py").FP8QuantizerHelper({"weight_block_size": [128, 128]})


def quantise(tensor):
    rows, columns = tensor.shape
    padded = nn.functional.pad(tensor.float(), (0, -columns % 128, 0, -rows % 128))
    blocks = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scales = blocks.abs().amax((1, 3), keepdim=True) / torch.tensor(448.0, device=tensor.device)
    values = (blocks / scales).to(torch.float8_e4m3fn).view(padded.shape)
    return values[:rows, :columns].contiguous(), scales.squeeze((1, 3))


class Engine(nn.Module):
    """As in real engines, a layer's tensors of one shape share a parameter."""

    def __init__(self, checkpoint):
        super().__init__()
        groups, places = defaultdict(list), {}
        for name, tensor in checkpoint:
            groups[*re.findall(r"\d+", name)[:1], tensor.shape, tensor.dtype, tensor.device].append(name)
        self.stacks = nn.ParameterList()
        for (*_, shape, dtype, device), names in groups.items():
            stack = torch.empty(len(names), *shape, dtype=dtype, device=device)
            self.stacks.append(nn.Parameter(stack, requires_grad=False))
            places.update(zip(names, stack, strict=True))
        self.place = lambda name: places[name]

    def load_weights(self, weights):
        for name, tensor in weights:
            self.place(name).copy_(tensor)


class Case:
    def __init__(self, args):
        self.blueprint = Blueprint(job_for(args.model, "plain", "local:tp=1", args.layers, 1))
        self.device = torch.device(args.device)
        self.elements = sum(tensor.numel() for _, tensor in self.blueprint.checkpoint())

    def ours(self, quantize=None, **options):
        @contextmanager
        def sending(model, address):
            with Sender(model, address, timeout=300, **options) as sender:
                yield sender.send

        @contextmanager
        def receiving(engine, address):
            with Receiver(engine, address, timeout=300, quantize=quantize) as receiver:
                yield receiver.receive

        return sending, receiving


class FP8(Case):
    title, floor_bytes = "bf16 to FP8", 3

    def __init__(self, args):
        super().__init__(args)
        self.quantiser = verl_quantiser()

    def methods(self):
        found = {
            route + ", verified" * verify: self.ours("fp8-block", route=route, verify=verify)
            for verify in (False, True)
            for route in ("direct", "staged")
        }
        sizes = (512, 2048) if self.device.type == "cuda" else ()  # its quantiser is a Triton kernel
        return found | {f"verl, {size} MB buckets": self.verls(size) for size in sizes}

    def verls(self, megabytes):
        buckets = Verl(megabytes, self.device.type)

        def sending(model, address):
            if not torch.distributed.is_initialized():  # without one it quietly quantises nothing
                torch.distributed.init_process_group(
                    "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
                )
            trainer = SimpleNamespace(gathered=lambda: self.quantiser.quant_weights_by_name(model.items()))
            return buckets.sending(trainer, 0, address)

        return sending, lambda engine, address: buckets.receiving(engine, 0, address)

    def trainer(self):
        return {name: tensor.clone() for name, tensor in self.blueprint.version(0, self.device)}

    def expected(self):
        return self.quantised

    @cached_property
    def quantised(self):
        return list(self.quantise_all())

    def quantise_all(self):
        for name, tensor in self.blueprint.version(0, self.device):
            if self.quantiser.should_quantize_param(name):
                yield from zip((name, name + "_scale_inv"), quantise(tensor), strict=True)
            else:
                yield name, tensor.clone()


class Rows(FP8):
    """The tensors that verl would quantise, in a format of compressed-tensors."""

    def __init__(self, args, name, floor_bytes):
        super().__init__(args)
        self.name, self.title, self.floor_bytes = name, f"bf16 to {name}", floor_bytes

    def methods(self):
        return {
            "quantised" + ", verified" * verify: self.ours(self.name, verify=verify)
            for verify in (False, True)
        }

    def quantise_all(self):
        for name, tensor in self.blueprint.version(0, self.device):
            chosen = self.quantiser.should_quantize_param(name)
            for end, part in (quantise_rows(tensor, self.name) if chosen else {"": tensor.clone()}).items():
                wide = end == "_scale" and "channel" in self.name  # as vLLM keeps them
                yield name + end, part.float() if wide else part


class LoRA(Case):
    floor_bytes = 4

    def __init__(self, args, experts):
        super().__init__(args)
        self.title = f"LoRA of rank {RANK} on attention" + " and routed experts" * experts
        config = peft.LoraConfig(
            r=RANK, target_modules=ATTENTION, target_parameters=EXPERTS if experts else None
        )
        with torch.device("meta"):
            self.model = peft.get_peft_model(
                Blueprint(job_for(args.model, "plain", "local:tp=1", args.layers, 1)).module, config
            )
        self.layers = {}
        for name, layer in self.model.base_model.model.named_modules():
            if hasattr(layer, "lora_A"):
                self.layers[
                    f"{name.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"
                ] = layer

    def methods(self):
        return {"merged": self.ours(verify=False), "merged, verified": self.ours(verify=True)}

    def draw_adapters(self):
        """Eighths, whose products add up exactly in any order."""
        generator = torch.Generator(self.device).manual_seed(0)
        for layer in self.layers.values():
            for linear in (layer.lora_A.default, layer.lora_B.default):
                values = torch.randint(-2, 3, linear.weight.shape, generator=generator, device=self.device)
                linear.weight = nn.Parameter(values / 8)

    def trainer(self):
        self.model.to_empty(device=self.device)
        for name, tensor in self.model.base_model.model.state_dict().items():
            if "lora_" not in name:
                tensor.copy_(self.blueprint.values(name.replace(".base_layer", ""), 0, self.device))
        self.draw_adapters()
        return self.model

    def expected(self):
        self.draw_adapters()

        def merged(name):
            base, layer = self.blueprint.values(name, 0, self.device), self.layers.get(name)
            if layer is None:
                return base
            if hasattr(layer, "parameter_name"):  # PEFT moves the product to where the parameter is
                layer.get_param = partial(torch.empty, 0, dtype=base.dtype, device=base.device)
            return (base + layer.get_delta_weight("default")).to(base.dtype)

        return self.blueprint.checkpoint(merged)


CASES = {
    "fp8": FP8,
    "channel": partial(Rows, name="fp8-channel-bf16", floor_bytes=3),
    "int4": partial(Rows, name="int4-g128-bf16", floor_bytes=2.5),
    "lora": partial(LoRA, experts=False),
    "experts": partial(LoRA, experts=True),
}


def syncs(args, method):
    """Two that plan, those that are timed, and one that is checked. verl's take seconds each."""
    return 3 + (min(args.repeats, 2) if method.startswith("verl") else args.repeats)


def serve(args, pipe):
    for kind in args.only:
        serve_case(args, pipe, CASES[kind](args))
        empty_cache()  # an 80 GB card has no room for anything of the last case


@torch.no_grad()
def serve_case(args, pipe, case):
    engine = Engine(case.expected())
    empty_cache()
    for name, (_, receiving) in case.methods().items():
        with receiving(engine, receive(pipe)) as take:
            for left in range(syncs(args, name), 0, -1):
                for stack in engine.stacks if left == 1 else ():
                    stack.view(torch.uint8).fill_(0xFF)
                synchronize()
                pipe.send(None)
                take()
        pipe.send(verdict(engine, case.expected()))


def verdict(engine, expected):
    """verl multiplies by a reciprocal where we divide, so a few of its values round the other way."""
    counts, total = [], 0
    for name, tensor in expected:
        counts.append((engine.place(name).view(torch.uint8) != tensor.view(torch.uint8)).sum())
        total += tensor.nbytes
    wrong = int(torch.stack(counts).sum())
    return f"{100 * wrong / total:.2g}% of bytes differ" if wrong else "exact"


def empty_cache():
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


def train(args, pipe, directory):
    rate = copy_ms(1 << 31, torch.device(args.device)) / (2 << 31)  # for each byte read or written
    print("On", torch.cuda.get_device_name() if args.device == "cuda" else "the CPU")
    for kind in args.only:
        case = CASES[kind](args)
        model, floor = case.trainer(), rate * case.elements * case.floor_bytes
        empty_cache()
        print(f"\n{case.title}, {case.elements:.4g} elements")
        print(f"The floor, at {case.floor_bytes} bytes an element, is {floor:.1f} ms")
        print(ROW.format("ms", "median", "range", "x floor", "first", "second", "GB sent", "result"))
        for number, (name, (sending, _)) in enumerate(case.methods().items()):
            pipe.send(address := f"{directory}/{kind}{number}")
            times, reports = [], []
            with sending(model, address) as send:
                for _ in range(syncs(args, name)):
                    receive(pipe)
                    time.sleep(0.01)  # for the engine to start waiting
                    start = time.perf_counter()
                    reports.append(send())
                    times.append(1000 * (time.perf_counter() - start))
                result = receive(pipe)
            first, second, *steady, _ = times
            median, spread = statistics.median(steady), f"{min(steady):.1f}-{max(steady):.1f}"
            sent = f"{reports[-2].bytes / 1e9:.2f}" if reports[-2] else "-"
            figures = f"{median:.1f}", spread, f"{median / floor:.2f}", round(first), round(second), sent
            print(ROW.format(name, *figures, result), flush=True)
            if result != "exact" and not name.startswith("verl"):
                sys.exit("The engine's weights are wrong.")
        del model, case, send
        empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="moonlight-16b-a3b", help="one with MLA and routed experts")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--only", nargs="*", choices=list(CASES), default=list(CASES))
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    engine = context.Process(target=serve, args=(args, theirs), daemon=True)
    engine.start()
    theirs.close()
    with tempfile.TemporaryDirectory(prefix="changeover-") as directory:
        train(args, ours, directory)
    engine.join(60)


if __name__ == "__main__":
    main()
