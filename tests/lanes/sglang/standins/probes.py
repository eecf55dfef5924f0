"""Functions that tests run inside each scheduler, to look at it or to make something happen to it."""

import hashlib
import json
import os
from pathlib import Path

import torch


def run(scheduler, function, arguments):
    arguments = json.loads(arguments)
    into = Path(arguments.pop("into")) / str(torch.distributed.get_rank())
    into.write_text(json.dumps(globals()[function](scheduler, **arguments)))


def digest(tensor):
    return hashlib.sha256(tensor.detach().contiguous().view(torch.uint8).numpy().tobytes()).hexdigest()


def digests(scheduler):
    model = scheduler.tp_worker.weight_update_runners()[0][1].model
    return {name: digest(tensor) for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def everything(scheduler, draft=False):
    """Parameters, buffers, and tensors that are plain attributes, such as MLA's `w_kc`."""
    from tests.lanes.sweep.driver import bits, tensors_of

    worker = scheduler.draft_worker if draft else scheduler.tp_worker
    listed = draft and hasattr(worker, "weight_update_runners")
    found = tensors_of((worker.weight_update_runners()[0][1] if listed else worker.model_runner).model)
    return {name: hashlib.sha256(bits(tensor)[2]).hexdigest() for name, tensor in found.items()}


def attribute(scheduler, plant=False):
    """A tensor among the weights that is neither a parameter nor a buffer. SGLang's own sleep loses those."""
    model = scheduler.tp_worker.model_runner.model
    if plant:
        with scheduler.memory_saver_adapter.region("weights"):
            model.model.scales = [torch.arange(5000.0)]
    return model.model.scales[0].sum().item()


def captured(scheduler, plant):
    """A tensor that a layer keeps from a CUDA graph's capture, when graphs' memory sleeps too."""
    model = scheduler.tp_worker.model_runner.model
    os.environ["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] = str(int(plant))
    if not plant:
        return vars(model).pop("indices").sum().item()
    with scheduler.memory_saver_adapter.region("cuda_graph"):
        model.indices = torch.arange(5000)
    return model.indices.sum().item()


def pack_for_mega_moe(scheduler, packed):
    scheduler.tp_worker.model_runner.model.model.layers[0].mlp._mega_moe_weights_built = packed


def fail_once(scheduler, rank):
    """This rank's next repacking, which comes after a sync's writes, raises."""
    method = scheduler.tp_worker.model_runner.model.model.layers[0].mlp.down_proj.quant_method

    def fail(layer):
        del method.process_weights_after_loading
        raise MemoryError("no room to repack")

    if torch.distributed.get_rank() == rank:
        method.process_weights_after_loading = fail


def rebalance(scheduler, slots):
    from sglang.srt.eplb import expert_location

    config = scheduler.tp_worker.model_runner.model_config
    new = expert_location.ExpertLocationMetadata.init_by_mapping(config, torch.tensor(slots))
    expert_location.get_global_expert_location_metadata().update(new, list(range(len(slots))))


def experts(scheduler):
    layers = scheduler.tp_worker.model_runner.model.model.layers
    return [[digest(slot) for slot in layer.mlp.experts.w2_weight] for layer in layers]


def adapter_fault(scheduler, step):
    from changeover.engines.sglang.slots import SGLangSlots
    from tests.lanes.adapters import fail_once

    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        fail_once(step, SGLangSlots)
