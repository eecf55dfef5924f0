"""A hand-over made of verl's own offload and bucket code, with torch_memory_saver in the engine.

The order is verl's, but for one kindness: verl also offloads the parameters after training and reloads them
for the sync. The engine only holds weights, and is told what to do over a pipe.
"""

import contextlib
import multiprocessing
import sys
import tempfile
import types

import torch

from benchmarks.memory import memory_saver
from benchmarks.peers import Verl, load, receive, synchronize
from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.models import Engine

BUCKET_MB = 1024


def offload_code(device):
    """The file imports helpers, for its other functions, from peft and the rest of verl."""
    Verl(BUCKET_MB, device.type).module()
    unused = types.SimpleNamespace(
        check_exclude_modules=None, check_target_modules=None, get_peft_model_state_dict=None
    )
    sys.modules["verl.utils.model"] = sys.modules["peft.utils.save_and_load"] = unused
    if device.type == "cpu":
        sys.modules["verl.utils.device"].get_device_id = lambda: device
    return load("verl/utils/fsdp_utils.py")


def serve(job, device, cache_bytes, address, pipe):
    nothing = types.SimpleNamespace(region=contextlib.nullcontext, pause=str, resume=str)
    saver = memory_saver() if device.type == "cuda" else nothing  # on the CPU this is only a dry run
    blueprint = Blueprint(job)
    with saver.region("weights"):
        engine = Engine(blueprint, device, 0, 1)
    with saver.region("kv_cache"):
        cache = torch.empty(cache_bytes, dtype=torch.uint8, device=device)
    with Verl(BUCKET_MB, device.type).receiving(engine, 0, address) as take:
        while True:
            match receive(pipe):
                case "sleep":
                    saver.pause("kv_cache")
                    saver.pause("weights")
                    torch.cuda.empty_cache()
                case "receive":
                    take()
                case tag:
                    saver.resume(tag)
            synchronize()
            pipe.send(cache.nbytes)


@contextlib.contextmanager
def hand_overs(job, model, optimizer, cache_bytes):
    """Gives the two halves."""
    device, context = model.device, multiprocessing.get_context("spawn")
    verl, (ours, theirs) = offload_code(device), context.Pipe()
    weights = types.SimpleNamespace(
        gathered=lambda: ((name, p.detach().bfloat16()) for name, p in model.named_parameters())
    )

    def ask(word, meanwhile=str):
        ours.send(word)
        meanwhile()
        receive(ours)

    def enter():
        verl.offload_fsdp_optimizer(optimizer)
        torch.cuda.empty_cache()
        ask("weights")
        ask("receive", send)
        verl.offload_fsdp_model_to_cpu(model)
        ask("kv_cache")

    def leave():
        ask("sleep")
        verl.load_fsdp_model_to_gpu(model)
        verl.load_fsdp_optimizer(optimizer, device)

    with tempfile.TemporaryDirectory() as directory:
        address = f"{directory}/buckets"
        verl.offload_fsdp_optimizer(optimizer)
        verl.offload_fsdp_model_to_cpu(model)
        engine = context.Process(target=serve, args=(job, device, cache_bytes, address, theirs), daemon=True)
        engine.start()
        try:
            with Verl(BUCKET_MB, device.type).sending(weights, 0, address) as send:
                leave()
                yield enter, leave
        finally:
            engine.kill()
            engine.join(60)
