"""An FSDP1 model as a source. Each unit joins its parameters into one flat parameter and cuts that evenly.

Its private names are used here and in `memory/fsdp1.py`. Checked against torch 2.11 and 2.13.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from changeover.errors import UnsupportedError
from changeover.layout.boxes import dense_strides
from changeover.layout.flat import FlatInventory, FlatShard, Meshes
from changeover.memory.fsdp1 import reshard, units_of
from changeover.sources.base import Source
from changeover.sources.module import module_shards
from changeover.sources.shards import Shards


class Fsdp1Source(Source):
    takes_adapter = True

    def __init__(self, model: Any, ignore: Sequence[str]) -> None:
        super().__init__(model, ignore)
        self._units, self._meshes = units_of(model), Meshes()

    @classmethod
    def open(cls, model: Any, hf_config: Any, ignore: Sequence[str]) -> Source | None:
        return cls(model, ignore) if units_of(model) else None

    def refresh(self, *, settled: bool) -> None:
        reshard(self._units)

    def learn(self) -> Shards:
        self._units = units_of(self.model)
        reshard(self._units)
        shards = [shard for unit in self._units for shard in self._shards_of(unit._handle)]
        hidden = [(unit.module._parameters, "_flat_param") for unit in self._units]
        return module_shards(
            self.model, FlatInventory(self.model, self.ignore, shards, hidden), self.ignore, self.adapter
        )

    def _shards_of(self, handle: Any) -> Iterator[FlatShard]:
        flat, sharded = handle.flat_param, handle.uses_sharded_strategy
        if any(extension is not None for extension in flat._param_extensions):
            raise UnsupportedError(
                f"FSDP1 has flattened the tensor-parallel shards of {flat._fqns[0]} and its neighbours; "
                "use FSDP2 (fully_shard) over tensor parallelism"
            )
        mesh = self._meshes[handle.process_group, handle.device.type] if sharded else None
        numbers = {(id(module), name): number for number, (name, module, _) in enumerate(flat._param_infos)}
        places = [(module, name, number) for number, (name, module, _) in enumerate(flat._param_infos)]
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            places.append((module, name, numbers[id(first_module), first_name]))
        for module, name, number in places:
            shape, part = tuple(flat._shapes[number]), flat._shard_param_infos[number]
            strides = dense_strides(shape) if flat._contiguities[number] else tuple(flat._strides[number])
            start, count = (part.intra_param_start_idx, part.numel_in_shard) if part.in_shard else (0, 0)
            # An original parameter may have been given other memory, which FSDP reads only when it runs.
            if handle._use_orig_params:
                place = (module._parameters, name), count, 0
            else:
                place = (vars(handle), "flat_param"), flat._sharded_size.numel(), part.offset_in_shard or 0
            trained = (flat._params[number] if handle._use_orig_params else flat).requires_grad
            yield FlatShard(module, name, shape, strides, start, count, *place, trained, mesh)
