"""For the checks of trainers: a stand-in for an engine on rank 0, whose weights can be compared."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

import changeover
from changeover.background import Background
from changeover.cli.doctor.systems import Setup
from changeover.cli.ranks import Rank
from changeover.errors import VerificationError, some

Weights = Mapping[str, torch.Tensor]


@contextlib.contextmanager
def syncing(model: Any, like: Weights, rank: Rank, job: Setup) -> Iterator[Callable[[], Weights]]:
    """Gives a function that syncs, and returns what has arrived on rank 0, and nothing on other ranks."""
    address, engine = os.path.join(job.folder, "sync"), _blank(like)
    with contextlib.ExitStack() as stack:
        sender = stack.enter_context(changeover.Sender(model, address, timeout=job.timeout))
        if rank.index == 0:
            receiver = stack.enter_context(changeover.Receiver(engine, address, timeout=job.timeout))

        def sync() -> Weights:
            received = Background(receiver.receive) if rank.index == 0 else None
            sender.send()
            return engine.state_dict() if received and received.result(job.timeout) else {}

        yield sync


def compare(held: Weights, expected: Weights, what: str) -> None:
    if wrong := [name for name, tensor in held.items() if not tensor.equal(expected[name])]:
        raise VerificationError(f"what the trainer sent for {some(wrong)} differs from {what}", tensors=wrong)


def require_changed(held: Weights, before: Weights) -> None:
    if same := [name for name, tensor in held.items() if tensor.equal(before[name])]:
        raise VerificationError(f"an optimizer step left {some(same)} unchanged in the engine", tensors=same)


def _blank(weights: Weights) -> nn.Module:
    """A module on the host whose state dict has these names."""
    root = nn.Module()
    for name, tensor in weights.items():
        *path, leaf = name.split(".")
        module: Any = root
        for part in path:
            module = module._modules.setdefault(part, nn.Module())
        module.register_buffer(leaf, torch.zeros_like(tensor))
    return root
