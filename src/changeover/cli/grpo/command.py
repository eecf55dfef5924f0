"""The options of `changeover grpo`, and every check that needs no model."""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from changeover.cli.grpo.data import read_examples, schedule, sums
from changeover.cli.grpo.display import note, show
from changeover.cli.grpo.engines import KINDS
from changeover.cli.grpo.job import Job, Spans, Status, Step
from changeover.cli.grpo.rewards import require_numbers, split_name
from changeover.cli.grpo.trace import Trace
from changeover.cli.layouts import parse_layout
from changeover.cli.libraries import require
from changeover.cli.ranks import Ranks
from changeover.errors import ChangeoverError
from changeover.sync.wording import ROLLOUT_TIMEOUT, worded

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The generated task is learnt in a few large steps with short answers. Real data needs the opposite.
_LR = {"sums": 1e-5, "data": 1e-6}
_LORA_LR_FACTOR = 20
_MAX_RAY_RANKS = 1024
_NEW_TOKENS = {"sums": 10, "data": 256}


def grpo(
    model: Annotated[str, Option(help="A model folder, or a name on the Hugging Face Hub.")] = DEFAULT_MODEL,
    data: Annotated[
        Path | None, Option(help="JSON Lines, or verl's parquet.", show_default="generated sums")
    ] = None,
    reward: Annotated[
        str | None,
        Option(
            help="module:function or file.py:function, called with (completion, answer).",
            show_default="GSM8K's check",
        ),
    ] = None,
    steps: Annotated[int, Option(min=1, max=1_000_000, help="Rollouts, each with one update.")] = 3,
    trainer: Annotated[str, Option(help="The trainer's layout: fsdp:dp=N.")] = "fsdp:dp=2",
    engine: Annotated[
        str, Option(help="The engine's layout: local, sglang or vllm, and :tp=N.")
    ] = "local:tp=1",
    save: Annotated[Path | None, Option(help="A new or empty folder for the trained model.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object for each step.")] = False,
    prompts: Annotated[int, Option(min=1, max=4096, help="Prompts in each step.")] = 4,
    group_size: Annotated[int, Option(min=2, max=256, help="Completions of each prompt.")] = 8,
    max_new_tokens: Annotated[
        int | None, Option(min=1, max=1 << 20, help="Longest completion.", show_default="10; 256 with --data")
    ] = None,
    temperature: Annotated[float, Option(help="Sampling temperature.")] = 1.0,
    lr: Annotated[
        float | None,
        Option(help="AdamW's learning rate.", show_default="1e-5; 1e-6 with --data; 20x with --lora"),
    ] = None,
    lora: Annotated[
        int | None,
        Option(
            min=1, max=1024, metavar="RANK", help="Train LoRA adapters of this rank on the linear layers."
        ),
    ] = None,
    micro_batch: Annotated[
        int, Option(min=1, max=4096, help="Sequences in one forward pass of a trainer rank.")
    ] = 16,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="For the prompts' order and sampling.")] = 0,
    device: Annotated[str | None, Option(help="cpu or cuda.", show_default="cuda if there is one")] = None,
    timeout: Annotated[float, Option(min=1, max=1e6, help="Seconds that one phase may take.")] = 1800,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
    ] = False,
    trace: Annotated[Path | None, Option(help="Write a timeline of all ranks, for Perfetto.")] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    separate: Annotated[
        int, Option(min=0, max=1024, help="With --ray: this many engines, on GPUs of their own.")
    ] = 0,
    staleness: Annotated[
        int,
        Option(min=0, max=16, help="With --separate: generate while training, up to this many steps behind."),
    ] = 0,
) -> None:
    """Train a model with GRPO: FSDP2 ranks and inference engines, on this machine or a Ray cluster."""
    if separate and ray is None:
        raise ChangeoverError("--separate needs --ray, which deals out the GPUs. One node is enough.")
    if staleness and not separate:
        raise ChangeoverError(
            "--staleness needs --separate, since the engines generate while the trainer runs."
        )
    trainer_layout = parse_layout(trainer, {"fsdp": ["dp"]}, "--trainer", *([_MAX_RAY_RANKS] if ray else []))
    engine_layout = parse_layout(engine, {kind: ["tp"] for kind in KINDS}, "--engine")
    task = "sums" if data is None else "data"
    lr = _LR[task] * (_LORA_LR_FACTOR if lora else 1) if lr is None else lr
    for name, value in (("--lr", lr), ("--temperature", temperature), ("--timeout", timeout)):
        if not 0 < value < math.inf:
            raise ChangeoverError(f"{name} must be a number above 0, not {value}.")
    if device is not None and device.lower() not in ("cpu", "cuda"):
        raise ChangeoverError(
            f"--device {device!r}: write cpu or cuda. Choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    if save is not None:
        save = _check_save(save.expanduser())
    examples = sums() if data is None else read_examples(data.expanduser())
    if reward is None:
        require_numbers(examples)
    else:
        split_name(reward)
    job = Job(
        model=os.path.expanduser(model),
        trust_remote_code=trust_remote_code,
        examples=schedule(examples, steps * prompts, seed),
        reward=reward,
        steps=steps,
        prompts=prompts,
        group_size=group_size,
        max_new_tokens=max_new_tokens or _NEW_TOKENS[task],
        temperature=temperature,
        lr=lr,
        lora=lora,
        micro_batch=micro_batch,
        seed=seed,
        tp=engine_layout.ranks,
        engine=engine_layout.kind,
        separate=separate,
        staleness=staleness,
        timeout=timeout,
        trace=trace is not None,
        save=None if save is None else str(save),
    )
    timeline = Trace(trace and trace.expanduser())
    note(f"Training {model} on {data or 'generated sums'}: {trainer_layout} into {engine_layout}")
    # For the ranks' torch. On the CPU, page faults on fresh activations are otherwise a third of a step.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    flags = worded(
        {"timeout": "--timeout"}, dict.fromkeys((ROLLOUT_TIMEOUT, "LocalEngine(timeout=...)"), "--timeout")
    )
    with flags, timeline, _launched(job, trainer_layout.ranks, device and device.lower(), ray) as events:
        results = show(timeline.sift(events), as_json, skipped=lora is not None)
    if not any(step.grad_norm for step in results):
        note(
            "Nothing was learnt: in every group, all completions got the same reward. "
            "Try a larger --max-new-tokens or --group-size, or check the reward."
        )
    if save is not None:
        note(f"Saved the model to {save}")


@contextlib.contextmanager
def _launched(
    job: Job, size: int, device: str | None, ray: str | None
) -> Iterator[Iterator[Status | Step | Spans]]:
    if ray is None:
        with Ranks(
            "changeover.cli.grpo.loop:train", job, size=size, device=device, timeout=job.timeout
        ) as ranks:
            yield ranks.events(Status | Step | Spans)
        return
    require("ray", "2.55", "--ray", "Install changeover with its `ray` extra, on every node.")
    from changeover.cli.grpo.on_ray import launched

    with launched(ray, job, size, device) as events:
        yield events


def _check_save(folder: Path) -> Path:
    """Find out now, not after the run, whether the model can be written without replacing anything."""
    try:
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise ChangeoverError(
                f"--save {folder} exists and is not an empty folder. Move it, or choose another."
            )
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ChangeoverError(f"Can't write to --save {folder}: {error.strerror}. Choose another.") from None
    return folder.absolute()
