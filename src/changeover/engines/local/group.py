"""Give each of a set of workers its device, and join them in a process group."""

import os
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from changeover.engines.local.channel import Placement
from changeover.errors import ChangeoverError


def place(device: str | Sequence[str] | None, ranks: int, gpus: int) -> list[torch.device]:
    """Each rank's device, on a host where `gpus` are visible. Plain "cuda" deals them out in turn."""
    if device is None:
        device = "cuda" if gpus else "cpu"
    names = [device] * ranks if isinstance(device, str) else device
    if len(names) != ranks:
        raise ChangeoverError(f"{len(names)} devices were given for {ranks} ranks. Give one for each rank.")
    devices = []
    for rank, name in enumerate(names):
        kind, colon, index = name.strip().lower().partition(":")
        if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
            raise ChangeoverError(f"Unknown device {name!r}. Use 'cpu', 'cuda' or 'cuda:N'.")
        if kind == "cuda" and int(index or 0) >= gpus:
            raise ChangeoverError(
                f"Device {name!r} was asked for, but torch sees {gpus} GPUs. "
                "Check CUDA_VISIBLE_DEVICES and that torch is a CUDA build, or use 'cpu'."
            )
        devices.append(
            torch.device("cpu") if kind == "cpu" else torch.device(kind, int(index or rank % gpus))
        )
    if len({device.type for device in devices}) > 1:
        raise ChangeoverError("The devices mix the CPU and GPUs. Put all ranks on one kind.")
    return devices


def backend_for(devices: Sequence[torch.device]) -> str:
    """NCCL refuses two ranks on one GPU; gloo carries CUDA tensors through the host."""
    own_gpus = devices[0].type == "cuda" and len(set(devices)) == len(devices)
    return "cpu:gloo,cuda:nccl" if own_gpus else "gloo"


def take_device(placement: Placement, device: str | Sequence[str] | None) -> list[torch.device]:
    """Bind this process to its device, before anything can open a context on GPU 0. Returns all ranks'."""
    devices = place(device, placement.size, torch.cuda.device_count())
    if devices[placement.rank].type == "cuda":
        torch.cuda.set_device(devices[placement.rank])
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // placement.size))
    return devices


def join_group(placement: Placement, devices: Sequence[torch.device], timeout: float) -> None:
    """Initialise the default process group. It always takes CPU tensors, too."""
    dist.init_process_group(
        backend_for(devices),
        store=dist.FileStore(os.path.join(placement.directory, "rendezvous"), placement.size),
        rank=placement.rank,
        world_size=placement.size,
        timeout=timedelta(seconds=timeout),
    )
