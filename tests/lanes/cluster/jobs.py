"""A sharded trainer and tensor-parallel replicas, to put on hosts."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import changeover
from tests.support.weights import Tensors, assert_same, checkpoint, loaded, overwrite, poison

TOKEN = "a token for tests"


def spec_of(width):
    return {"up": (4 * width, width), "down": (width, 4 * width), "norm": ((width,), torch.bfloat16)}


SPEC = spec_of(64)


class Sliced(Tensors):
    """One rank of an engine: `up` is split by rows, `down` by columns, and `norm` is repeated."""

    def __init__(self, rank, size, spec=SPEC):
        self._place = rank, size
        super().__init__(
            {name: self._own(name, whole).clone() for name, whole in checkpoint(spec, 0).items()}
        )

    def _own(self, name, whole):
        rank, size = self._place
        return whole if name == "norm" else whole.chunk(size, int(name == "down"))[rank]

    def load_weights(self, weights):
        for name, whole in weights:
            self.get_parameter(name).data.copy_(self._own(name, whole))


def address_on(host):
    return f"tcp://{host.ip}:7700"


class Trainer:
    """Each rank holds some rows of every tensor."""

    def __init__(self, address, receivers, spec=SPEC, **options):
        self._spec = spec
        self._mesh = init_device_mesh("cpu", (dist.get_world_size(),)) if dist.is_initialized() else None
        self.weights = self._shards(0)
        self.sender = changeover.Sender(self.weights, address, receivers, token=TOKEN, **options)

    def _shards(self, version):
        weights, mesh = checkpoint(self._spec, version), self._mesh
        if mesh is None:
            return weights
        own = {name: whole.chunk(mesh.size())[mesh.get_rank()].clone() for name, whole in weights.items()}
        return {name: DTensor.from_local(shard, mesh, [Shard(0)]) for name, shard in own.items()}

    def send(self, version):
        overwrite(self.weights, self._shards(version))
        return self.sender.send(version)


class Replica:
    def __init__(self, address, name, rank, size=2, spec=SPEC, **options):
        self._fresh, self._spec = lambda: Sliced(rank, size, spec), spec
        self.module = self._fresh()
        options |= {"replica": name, "replica_size": size, "token": TOKEN}
        self.receiver = changeover.Receiver(self.module, address, **options)

    def holds(self, version):
        assert_same(self.module, loaded(self._fresh(), checkpoint(self._spec, version)))

    def takes(self, version):
        poison(self.module)
        report = self.receiver.receive()
        assert (report.version, self.receiver.broken) == (version, False)
        self.holds(version)
        return report


def come_and_go(address, present, meet, number):
    """Replica "a" or "b", which takes the versions for which `present` names it, and leaves otherwise."""
    replica, name = None, "ab"[number]
    for version, names in present.items():
        if name not in names:
            replica = replica and replica.receiver.close()
        meet(version)
        if name in names:
            replica = replica or Replica(address, name, 0, size=1)
            replica.takes(version)
