"""Weights to sync, and the reference that they are compared with. Only torch computes anything here."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import changeover
from tests.support.processes import Side, fails, run

VERSIONS = (1, 2, 3)


def checkpoint(spec, version, device="cpu"):
    """`spec` maps names to a shape, or to (shape, dtype). Any process gets the same values."""
    tensors = {}
    for name, form in spec.items():
        shape, dtype = form if form and isinstance(form[-1], torch.dtype) else (form, torch.float32)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{version}{name}".encode()))
        if dtype.is_floating_point or dtype.is_complex:
            values = torch.randn(
                shape, generator=generator, dtype=dtype if dtype.itemsize > 1 else None, device="cpu"
            )
        else:
            values = torch.randint(
                2 if dtype == torch.bool else 1 << 62, shape, generator=generator, device="cpu"
            )
        tensors[name] = values.to(dtype).to(device)
    return tensors


class Tensors(nn.Module):
    """A module whose state dict is the given one, on the very same memory."""

    def __init__(self, tensors):
        super().__init__()
        for name, tensor in tensors.items():
            *path, leaf = name.split(".")
            module = self
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, nn.Module())
                module = getattr(module, part)
            if tensor.is_floating_point():
                setattr(module, leaf, tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor))
            else:
                module.register_buffer(leaf, tensor)


class Loading(Tensors):
    """An engine whose loader is the function `load(module, name, tensor)`."""

    def __init__(self, spec, load):
        super().__init__(checkpoint(spec, -1, torch.get_default_device()))
        self.load = load

    def load_weights(self, weights):
        for name, tensor in weights:
            self.load(self, name, tensor)


def by_name(module, name, tensor):
    module.get_parameter(name).data.copy_(tensor)


class Strict(Tensors):
    def load_weights(self, weights):
        self.load_state_dict(dict(weights))


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor).detach()


def bits(tensor):
    flat = local(tensor).cpu().reshape(-1)
    return (
        flat.clone(memory_format=torch.contiguous_format).as_strided((flat.numel(),), (1,)).view(torch.uint8)
    )


def state(holder):
    """Parameters, buffers and tensors in plain attributes."""
    if not isinstance(holder, nn.Module):
        return dict(holder)
    found = dict(holder.named_parameters(remove_duplicate=False)) | dict(holder.named_buffers())
    for prefix, module in holder.named_modules():
        found |= {f"{prefix}:{k}": v for k, v in vars(module).items() if isinstance(v, torch.Tensor)}
    return found


def snapshot(holder):
    return {name: (tensor.dtype, bits(tensor)) for name, tensor in state(holder).items()}


def assert_same(actual, expected):
    actual, expected = (x if _is_snapshot(x) else snapshot(x) for x in (actual, expected))
    assert actual.keys() == expected.keys()
    wrong = [
        n for n, (dtype, raw) in actual.items() if dtype != expected[n][0] or not raw.equal(expected[n][1])
    ]
    assert not wrong, f"wrong bytes in {wrong}"


def _is_snapshot(value):
    return isinstance(value, dict) and all(isinstance(item, tuple) for item in value.values())


def poison(holder):
    with torch.inference_mode():
        for tensor in map(local, state(holder).values()):
            tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
    return holder


def overwrite(holder, fresh):
    """Give a model another's values, in place, shard by shard."""
    for old, new in zip(state(holder).values(), state(fresh).values(), strict=True):
        local(old).copy_(local(new))


def loaded(module, weights):
    """The reference: a fresh load by the module's own loader."""
    with torch.inference_mode():
        if hasattr(module, "load_weights"):
            module.load_weights((name, tensor.clone()) for name, tensor in weights.items())
        else:
            module.load_state_dict(weights)
    return module


def addresses(holder):
    return {name: local(tensor).data_ptr() for name, tensor in state(holder).items()}


def sync_exactly(address, spec, trainer, engine, device="cpu", *, ranks=(1, 1), fallback=0, **options):
    """Poison the engine, sync three versions, and compare every byte on every rank with a fresh load.

    `trainer(weights)` builds a trainer rank from whole tensors, and `engine(rank)` an engine rank.
    """

    def train(rank):
        model = trainer(checkpoint(spec, 0, device))
        with changeover.Sender(model, address, ranks[1], **options) as sender:
            for version in VERSIONS:
                overwrite(model, trainer(checkpoint(spec, version, device)))
                before = snapshot(model)
                report = sender.send()
                assert (report.version, report.planned) == (version, version == 1)
                assert_same(model, before)
        return report

    def serve(rank):
        with torch.device(device):
            module = engine(rank)
        before = addresses(module)
        with changeover.Receiver(module, address) as receiver:
            for version in VERSIONS:
                poison(module)
                report = receiver.receive()
                assert (report.version, report.fallback) == (version, fallback)
                with torch.device(device):
                    fresh = poison(engine(rank))
                assert_same(module, loaded(fresh, checkpoint(spec, version, device)))
                assert fallback or addresses(module) == before
        return report

    sent, received = run(Side(train, ranks[0]), Side(serve, ranks[1], grouped=False))
    assert {report.bytes for report in sent} == {sum(report.bytes for report in received)}
    assert not options.get("route") or set(sent[0].routes) <= {options["route"]}
    return sent[0]


def refused(address, trainer, engine, *parts, ranks=(1, 1), frozen=(), **options):
    """Every rank of both sides gets an error with these parts, twice, and the engine stays untouched."""

    def train(rank):
        with changeover.Sender(trainer(rank), address, ranks[1], **options) as sender:
            for _ in range(2):
                with fails(*parts):
                    sender.send()

    def serve(rank):
        module = engine(rank)
        before = snapshot(module)
        with changeover.Receiver(module, address, frozen=frozen) as receiver:
            for _ in range(2):
                with fails(*parts):
                    receiver.receive()
                assert (receiver.version, receiver.broken) == (None, False)
        assert_same(module, before)

    run(Side(train, ranks[0]), Side(serve, ranks[1], grouped=False))


def refused_here(address, weights, module, *parts, **options):
    """As `refused`, for one sync within this process. `options` are the Receiver's."""
    before, places = snapshot(module), addresses(module)
    with (
        changeover.Sender(weights, address) as sender,
        changeover.Receiver(module, address, **options) as receiver,
    ):
        with fails(*parts):
            step(sender, receiver)
        assert not receiver.broken
    assert_same(module, before)
    assert addresses(module) == places


def syncs(address, spec, module, device="cpu", *, quantize=None, **options):
    """Within this process, each version's own copy of its weights, with its reports, once it has arrived."""
    weights = checkpoint(spec, 0, device)
    with (
        changeover.Sender(weights, address, **options) as sender,
        changeover.Receiver(module, address, quantize=quantize) as receiver,
    ):
        for version in VERSIONS:
            overwrite(weights, expected := checkpoint(spec, version, device))
            reports = step(sender, receiver)
            assert_same(weights, expected)
            yield expected, reports


def step(sender, *receivers, **arguments):
    """One sync within this process. Returns the sender's report, then the receivers'."""
    with ThreadPoolExecutor(len(receivers)) as pool:
        futures = [pool.submit(receiver.receive) for receiver in receivers]
        return [sender.send(**arguments), *(future.result() for future in futures)]
