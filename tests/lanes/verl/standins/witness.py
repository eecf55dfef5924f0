"""Watches verl's workers from outside changeover, as another of VERL_USE_EXTERNAL_MODULES.

Whenever verl begins or ends a pass over a model, a line in WITNESS_FOLDER says which parts of each model in
the process are on the "GPU", and which collectives torch's flight recorder has seen since the last line.
"""

import json
import math
import os
import pickle
from pathlib import Path

import torch
from verl_on_cpu import after_import

_engines, _seen = {}, set()


def _role(engine):
    if engine.model_config.model_type == "value_model":
        return "critic"
    return "reference" if engine.engine_config.forward_only else "actor"


def _offloaded(tensors):
    """On a CPU, changeover's offload points tensors at a file in TMPDIR."""
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    files = [
        line[0].split("-") for line in maps if len(line) > 5 and line[5].startswith(os.environ["TMPDIR"])
    ]
    shards = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
    addresses = [shard.data_ptr() for shard in shards if shard.numel()]
    away = {any(int(low, 16) <= at < int(high, 16) for low, high in files) for at in addresses}
    return away.pop() if len(away) == 1 else None


def _whereabouts(engine):
    chunks = engine.module if isinstance(engine.module, list) else [engine.module]
    optimizers = getattr(
        engine.optimizer, "chained_optimizers", [engine.optimizer] if engine.optimizer else []
    )
    states = [state for one in optimizers for state in getattr(one, "optimizer", one).state.values()]
    return {
        "parameters": _offloaded([parameter for chunk in chunks for parameter in chunk.parameters()]),
        "state": _offloaded([state["exp_avg"] for state in states if state]),
    }


def _collectives():
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(True, False, False)).get("entries", [])
    new = [entry for entry in entries if entry["record_id"] not in _seen]
    _seen.update(entry["record_id"] for entry in new)
    return [(entry["profiling_name"], sum(map(math.prod, entry["input_sizes"]))) for entry in new]


def _note(context, event):
    if context.disable_auto_offload:
        return
    _engines[_role(context.engine)] = context.engine
    line = {
        "event": f"{_role(context.engine)} {context.mode} {event}",
        "offloaded": {role: _whereabouts(engine) for role, engine in _engines.items()},
        "collectives": _collectives(),
    }
    with open(f"{os.environ['WITNESS_FOLDER']}/rank-{torch.distributed.get_rank()}.jsonl", "a") as file:
        print(json.dumps(line), file=file)


@after_import("verl.workers.engine.base")
def _watch(module):
    context = module.BaseEngineCtx
    enter, leave = context.__enter__, context.__exit__
    context.__enter__ = lambda self: (_note(self, "asked"), enter(self), _note(self, "begun"))[1]
    context.__exit__ = lambda self, *error: (leave(self, *error), _note(self, "ended"))[0]


@after_import("verl.utils.checkpoint.fsdp_checkpoint_manager")
def _overlook_checkpoints(module):
    """FSDP1 gathers to save one, between an update and its sync."""
    save = module.FSDPCheckpointManager.save_checkpoint
    module.FSDPCheckpointManager.save_checkpoint = lambda *a, **k: (save(*a, **k), _collectives())[0]
