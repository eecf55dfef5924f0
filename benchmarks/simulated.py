"""Ranks that answer the coordinator as real ones would, but hold no weights: FSDP2 into replicas at TP8."""

from functools import cache

from changeover.control import messages as m
from changeover.layout.boxes import counts, dense_strides
from changeover.layout.records import Layout, Piece, Spec, View
from changeover.plan.catalogue import Holder
from changeover.plan.feeds import Cluster
from changeover.plan.stream import Stream

PER_HOST = TP = 8
HIDDEN, WIDE, KV = 8192, 28672, 1024
# A layer of a dense 70B model: each tensor's shape, and the dimension that the engine splits.
LAYER = {
    "input_layernorm": ((HIDDEN,), None),
    "self_attn.q_proj": ((HIDDEN, HIDDEN), 0),
    "self_attn.k_proj": ((KV, HIDDEN), 0),
    "self_attn.v_proj": ((KV, HIDDEN), 0),
    "self_attn.o_proj": ((HIDDEN, HIDDEN), 1),
    "post_attention_layernorm": ((HIDDEN,), None),
    "mlp.gate_proj": ((WIDE, HIDDEN), 0),
    "mlp.up_proj": ((WIDE, HIDDEN), 0),
    "mlp.down_proj": ((HIDDEN, WIDE), 1),
}


def layout(tensors, index, parts, *, engine):
    specs, pieces = {}, []
    for number in range(tensors):
        kind, (shape, dim) = list(LAYER.items())[number % len(LAYER)]
        name, dim = f"model.layers.{number // len(LAYER)}.{kind}.weight", dim if engine else 0
        box = tuple(
            (index * n // parts, n // parts, 1) if d == dim else (0, n, 1) for d, n in enumerate(shape)
        )
        specs[name] = Spec(shape, "bfloat16")
        pieces.append(Piece(name, box, View(number, "bfloat16", 0, dense_strides(counts(box)))))
    return Layout(specs, pieces)


class Job:
    """As many trainer ranks as engine ranks. Nodes are the former, then the latter."""

    def __init__(self, ranks, tensors, separate=True):
        self.ranks, self.tensors, self.gpus = ranks, tensors, ranks * (1 + separate)
        self._hosts = None
        self.engine_layout = cache(lambda rank: layout(tensors, rank, TP, engine=True))

    def place(self, node):
        """The number of its GPU, which is also that of the first node on it."""
        return node if self.gpus > self.ranks else node % self.ranks

    def host(self, node):
        return f"{self.place(node) // PER_HOST:016x}"

    def gpu(self, node):
        return f"GPU-{self.place(node) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % (1 << 128):032x}"

    def contact(self, node):
        return m.Contact(
            self.host(node), f"changeover-{self.gpu(node)[-24:]}", f"10.0.{node >> 8}.{node & 255}", 40000
        )

    def hello(self, node, timeout):
        known = {"pid": node, "endpoint": f"{node:016x}", "host": self.host(node), "timeout": timeout}
        if node < self.ranks:
            return m.Hello(m.PROTOCOL, "trainer", node, self.ranks, **known)
        return m.Hello(m.PROTOCOL, "engine", node % TP, TP, f"replica-{node // TP}", **known)

    def answer(self, node, request):
        """None if the request ends the sync."""
        match request:
            case m.Check():
                return m.Checked(False)
            case m.Transfer():
                return m.Sent({}) if node < self.ranks else m.Written({"network": 1 << 34}, 0, 0)
            case m.Commit():
                return m.Committed()
            case m.Finish():
                return None
            case m.Describe():
                self._hosts = None
                return self._metadata(node)
            case m.Plan():
                taken = {piece.tensor: [piece.box] for piece in self.engine_layout(node % TP).pieces}
                everyone = list(range(self.ranks))
                return m.ReadPlan(
                    {"Collective": everyone}, everyone, taken, self.contact(node), self.gpu(node), None, {}
                )
            case m.Arrange():
                return m.Demands(self.streams(node, request))
            case m.Keys():
                return m.Keys(
                    {"gpu/0": bytes(128)} if node == 0 and not request.keys else {}, bool(request.keys)
                )
        return m.Done()

    def streams(self, rank, request):
        """One feed to each other host with engines, on the rank's rail."""
        if self._hosts is None:
            self._hosts, owners = {}, Cluster(request.trainers, request.readers).owners
            for reader, placement in request.readers.items():
                self._hosts.setdefault(placement.host, {})[reader] = owners[placement.gpu]
        nbytes = 2 * sum(
            piece.box[0][1] * (piece.box[1][1] if piece.box[1:] else 1) for piece in self._shard().pieces
        )
        nbytes -= nbytes % 16
        far = [on for host, on in self._hosts.items() if host != self.host(rank)]
        return [Stream(nbytes, "gpu", rank, sorted(on.values())[rank % len(on)], tuple(on)) for on in far]

    @cache  # noqa: B019
    def _shard(self):
        return layout(self.tensors, 0, self.ranks, engine=False)

    def _metadata(self, rank):
        gpu = self.gpu(rank)
        holder = Holder.of([(gpu, True)] * (self.tensors + 1), {gpu: self.tensors}, None)
        probe = m.Probe(m.Segment(2 << 20, 2 * gpu[-32:].encode(), 1 << 46), gpu[-16:].encode())
        shards = layout(self.tensors, rank, self.ranks, engine=False)
        return m.ShardMetadata(
            shards, holder, m.Neighbour(gpu[-24:], {gpu: probe}, gpu), self.contact(rank), {}, {}, None
        )
