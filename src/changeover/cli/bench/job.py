"""What the bench's processes are told, and what they report."""

from pathlib import Path

import msgspec

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.json"))}


class Job(msgspec.Struct, frozen=True):
    model: str
    """A preset, `COUNTxKIB` for equal tensors, or whatever transformers can find a configuration for."""
    layers: int | None
    trust_remote_code: bool
    sharded: bool
    trainer_ranks: int
    engine_ranks: int
    repeats: int
    staging_bytes: int | None = None
    methods: str = "changeover.cli.bench.methods:ours"
    """A function from the job and the device type to the methods to time."""
    only: list[str] = []
    """If any are given, time just the methods whose names start with one of them."""
    directory: str = ""


class Result(msgspec.Struct, frozen=True):
    method: str
    median_ms: float
    """The whole call on the slowest trainer rank."""
    min_ms: float
    max_ms: float
    first_ms: float
    floor_ms: float
    """A plain copy on the same device, scaled to the bytes that the engine ranks on it receive."""
    added_mib: float | None
    """The GPU memory that the method holds between syncs, all ranks on trainer rank 0's card together."""
    bytes: int
    device: str
    exact: bool
