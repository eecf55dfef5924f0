"""One process of the sharing check: a trainer or an engine on one device, which meets each of the others."""

import os
from typing import TYPE_CHECKING

import msgspec

from changeover.engines.local.channel import meet_parent
from changeover.errors import describe

if TYPE_CHECKING:
    import torch

_ELEMENTS = 1 << 20


class Trial(msgspec.Struct, tag=True):
    devices: list[str]
    """UUIDs, or "cpu". As many trainers come first, and then as many engines."""
    narrow: bool
    """Each process sees only its own GPU, as under Ray."""
    timeout: float
    route: str | None = None
    """The only one to try."""


class Outcome(msgspec.Struct, tag=True):
    source: int
    target: int
    routes: list[str]
    """From torch's memory, and from an arena that has slept. Empty after an error."""
    error: str | None = None
    strays: list[str] = []
    """The other GPUs on which this process has got a context."""


def _weights(source: int, version: int, device: "torch.device") -> "torch.Tensor":
    import torch

    return torch.arange(_ELEMENTS, dtype=torch.int32, device=device) * (source + 1) + version


def _send(address: str, source: int, device: "torch.device", timeout: float) -> list[str]:
    import changeover

    model, arena = {"weight": _weights(source, 1, device)}, changeover.Arena(device, timeout)
    with changeover.Sender(model, address, timeout=timeout) as sender:
        first = sender.send()
        arena.adopt(model)
        model["weight"].add_(1)
        arena.sleep()
        arena.wake()
        return [route for report in (first, sender.send()) for route in report.routes]


def _send_by(route: str, address: str, source: int, device: "torch.device", timeout: float) -> None:
    import changeover

    model = {"weight": _weights(source, 3, device)}
    with changeover.Sender(model, address, timeout=timeout, route=route) as sender:
        sender.send()


def _receive(address: str, source: int, device: "torch.device", timeout: float, *versions: int) -> None:
    import torch

    import changeover

    module = torch.nn.Module()
    module.register_buffer("weight", _weights(source, 0, device))
    with changeover.Receiver(module, address, timeout=timeout) as receiver:
        for version in versions:
            receiver.receive()
            if not module.get_buffer("weight").equal(_weights(source, version, device)):
                raise changeover.VerificationError("the weights arrived changed")


def main() -> None:
    channel, seat = meet_parent(Trial)
    trial: Trial = channel.receive()
    count = len(trial.devices)
    sends, own = seat.rank < count, seat.rank % count
    name = trial.devices[own]
    seen = [] if name == "cpu" else [name] if trial.narrow else list(dict.fromkeys(trial.devices))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(seen)

    import torch

    from changeover.memory import cuda

    device = torch.device("cuda", seen.index(name)) if seen else torch.device("cpu")
    for turn in range(count):  # in each, every trainer meets a different engine
        source, target = (own, (own + turn) % count) if sends else ((own - turn) % count, own)
        address = os.path.join(seat.directory, f"{source}-{target}")
        try:
            if seen:
                torch.cuda.set_device(device)
            routes, rest = [], (source, device, trial.timeout)
            if trial.route is None and sends:
                routes = _send(address, *rest)
            elif trial.route is None:
                _receive(address, *rest, 1, 2)
            if (
                turn == 1 % count
            ):  # NCCL and NIXL are slow to start, so each GPU tries them only with the next
                route, address = trial.route or "network", address + "n"
                _send_by(route, address, *rest) if sends else _receive(address, *rest, 3)
            strays = [seen[gpu.index] for gpu in cuda.in_use() if gpu != device] if seen else []
            channel.send(Outcome(source, target, routes, strays=strays))
        except Exception as error:
            channel.send(Outcome(source, target, [], describe(error)))
    channel.receive()


if __name__ == "__main__":
    main()
