"""A DeepSpeed engine, or the model in one, as a source. ZeRO-3 flattens each parameter and cuts it evenly.
Under the other stages every rank has whole parameters.

DeepSpeed's private names are used here and in `memory/deepspeed.py`. Checked against 0.20.4.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from changeover.errors import UnsupportedError
from changeover.layout.boxes import dense_strides
from changeover.layout.flat import FlatInventory, FlatShard, Meshes
from changeover.layout.inventory import walk
from changeover.memory.deepspeed import compare_gathered, engines_in, range_of, wrappers_of
from changeover.sources.base import Source
from changeover.sources.module import module_shards
from changeover.sources.shards import Shards

_ONLY_ZERO = "of DeepSpeed's kinds of parallelism, only ZeRO can be read"
_BACKGROUND = {"zenflow": "ZenFlow", "reflow": "Reflow", "superoffload": "SuperOffload"}


class DeepSpeedSource(Source):
    takes_adapter = True

    def __init__(self, model: Any, ignore: Sequence[str]) -> None:
        super().__init__(model, ignore)
        self._meshes = Meshes()
        self._large: dict[str, Any] = {}
        """The partitioned parameters that ZeRO-3 doesn't keep gathered."""

    @classmethod
    def open(cls, model: Any, hf_config: Any, ignore: Sequence[str]) -> Source | None:
        if "deepspeed" not in sys.modules or not isinstance(model, nn.Module):
            return None
        if engines_in(model) or wrappers_of(model) or any(map(_is_partitioned, model.parameters())):
            return cls(model, ignore)
        return None

    def refresh(self, *, settled: bool) -> None:
        compare_gathered(self._large)

    def learn(self) -> Shards:
        _refuse_engines(self.model)
        shards, partitioned = [], {}
        for prefix, module in walk(self.model):
            for name, parameter in module._parameters.items():
                _refuse_parameter(prefix + name, parameter)
                if _is_partitioned(parameter):
                    partitioned[prefix + name] = parameter
                    shards.append(self._shard_of(module, name, parameter))
        compare_gathered(partitioned)
        self._large = {name: one for name, one in partitioned.items() if not vars(one)["ds_persist"]}
        once = list({(id(shard.module), shard.name): shard for shard in shards}.values())
        return module_shards(
            self.model, FlatInventory(self.model, self.ignore, once), self.ignore, self.adapter
        )

    def _shard_of(self, module: nn.Module, name: str, parameter: Any) -> FlatShard:
        shape = tuple(parameter.ds_shape)
        group = parameter.ds_process_group or torch.distributed.group.WORLD
        place = *range_of(parameter), (vars(parameter), "ds_tensor"), parameter.ds_tensor.ds_numel, 0
        mesh = self._meshes[group, sys.modules["deepspeed"].get_accelerator().device_name()]
        return FlatShard(module, name, shape, dense_strides(shape), *place, parameter.requires_grad, mesh)


def _is_partitioned(parameter: object) -> bool:
    return getattr(parameter, "ds_tensor", None) is not None


def _refuse_engines(model: nn.Module) -> None:
    for engine in engines_in(model):
        if engine.pipeline_parallelism:
            raise UnsupportedError(f"the model is a pipeline of DeepSpeed's, and {_ONLY_ZERO}")
        if max(engine.autotp_size(), vars(engine).get("mp_world_size", 1)) > 1:
            raise UnsupportedError(f"the DeepSpeed engine is tensor-parallel, and {_ONLY_ZERO}")
    for wrapper in wrappers_of(model):
        for package in _BACKGROUND.keys() & type(wrapper).__module__.split("."):
            raise UnsupportedError(
                f"{_BACKGROUND[package]} updates parameters in the background, where a sync can't wait for "
                "it; turn it off in DeepSpeed's configuration"
            )


def _refuse_parameter(name: str, parameter: Any) -> None:
    partition = getattr(parameter, "ds_tensor", None)
    if getattr(parameter, "ds_is_replaced_module", False):
        problem = f"has been cut by DeepSpeed's AutoTP, and {_ONLY_ZERO}; set autotp_size to 0"
    elif not getattr(parameter, "allreduce", True) and getattr(parameter, "group_name", "") != "ep_size_1":
        problem = (
            f"is one of DeepSpeed's expert-parallel weights, and {_ONLY_ZERO}; turn expert parallelism off"
        )
    elif hasattr(partition, "ds_quant_scale"):
        problem = "is held only in quantised form; turn zero_quantized_nontrainable_weights off"
    elif getattr(partition, "final_location", None) == "nvme":
        problem = "is offloaded to NVMe, where a sync can't read it; set offload_param's device to \"cpu\""
    else:
        return
    raise UnsupportedError(f"{name} {problem}", tensors=[name])
