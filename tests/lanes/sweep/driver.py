"""Sweep tiny models through an engine's real loaders at TP2, and write its column of the support table.

An engine's sweep is tests/lanes/ENGINE/sweep.py, which calls `main("docs/engines.md", cases, start, load)`.
The two functions run in each of two worker processes, so they must be importable:

    start(rank, port)          once: join the engine's own process groups, on loopback
    load(folder, options)      build this rank's model from a checkpoint as the engine does at start-up, and
                               return the `EngineAdapter` that the plugin would make for it

For each case the workers start from dummy weights, or from version 0 if something isn't sent. For each later
version they have their weights poisoned, receive from a transformers model in this process, and compare every
parameter, buffer and attribute with a fresh load of that version's files.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from changeover import ChangeoverError, Sender
from changeover.engines.base.messages import Command, LinkConfig
from changeover.engines.base.rank import Rank
from tests.lanes.sweep import table
from tests.lanes.sweep.architectures import ARCHITECTURES, build
from tests.support.ports import free_port

RANKS, VERSIONS, SECONDS = 2, (1, 2, 3), 240


@dataclass
class Case:
    model_type: str
    settings: dict = field(default_factory=dict)
    """Added to those in ARCHITECTURES."""
    options: dict = field(default_factory=dict)
    """For the engine's `load`."""
    variant: str = ""
    """Tells apart the rows of one architecture."""
    frozen: tuple = ()
    ignore: tuple = ()
    dummy: bool = True
    """Whether the engine starts from dummy weights, if nothing is frozen."""

    def model(self, version):
        return build(self.model_type, ARCHITECTURES.get(self.model_type, {}) | self.settings, version)


def tensors_of(model):
    """Parameters, buffers and attributes, found without changeover's help."""
    found = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            items = enumerate(value) if isinstance(value, list | tuple) else [("", value)]
            found |= {f"{prefix}.{name}{i}": item for i, item in items if isinstance(item, torch.Tensor)}
    return found


def bits(tensor):
    dense = tensor.detach().to_dense() if tensor.is_mkldnn else tensor.detach()
    return tensor.shape, tensor.dtype, dense.contiguous().flatten().view(torch.uint8).numpy().tobytes()


class Worker:
    def __init__(self, load):
        self._load = load

    def load(self, folder, options, config, dummy=False):
        self._options, self._config = options, config
        self._rank = Rank(self._load(folder, options | ({"load_format": "dummy"} if dummy else {})))

    def receive(self):
        module, frozen = self._rank.adapter.module, (*self._config.frozen, *self._rank.adapter.frozen)
        frozen += ("*weight_shape",)  # of a packed matrix
        for name, parameter in module.named_parameters():
            spared = any(Path(name.removeprefix("_orig_mod.")).match(glob) for glob in frozen)
            if parameter.is_floating_point() and not spared:
                parameter.data.fill_(float("nan"))
        self._addresses = {name: tensor.data_ptr() for name, tensor in tensors_of(module).items()}
        return self._rank.answer(Command("receive", self._config)).error

    def differences(self, folder):
        ours, fresh = (
            tensors_of(self._rank.adapter.module),
            tensors_of(self._load(folder, self._options).module),
        )
        moved = [
            f"{n} moved" for n, t in ours.items() if self._addresses.get(n, t.data_ptr()) != t.data_ptr()
        ]
        return moved + [name for name in fresh if name not in ours or bits(ours[name]) != bits(fresh[name])]

    def close(self):
        self._rank.answer(Command("detach", self._config))


def _work(start, load, rank, port, pipe):
    torch.set_num_threads(1)
    start(rank, port)
    # This fills what `torch.empty` returns, so that two loads agree on scratch tensors.
    torch.use_deterministic_algorithms(True, warn_only=True)
    worker = Worker(load)
    with suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send((True, getattr(worker, method)(*arguments)))
            except Exception:
                pipe.send((False, traceback.format_exc()))


class Workers:
    def __init__(self, start, load):
        port = free_port()
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_work, args=(start, load, rank, port, theirs)))
            self._processes[-1].start()
            theirs.close()

    def begin(self, method, *arguments):
        for pipe in self._pipes:
            pipe.send((method, arguments))

    def results(self):
        if not all(pipe.poll(SECONDS) for pipe in self._pipes):
            raise TimeoutError("a worker hangs")
        outcomes = [pipe.recv() for pipe in self._pipes]
        for ok, value in outcomes:
            if not ok:
                raise RuntimeError(value)
        return [value for _, value in outcomes]

    def call(self, method, *arguments):
        self.begin(method, *arguments)
        return self.results()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def save(model, folder):
    """Qwen3-VL-MoE is published with experts as [E, in, out], and transformers saves [E, out, in]."""
    model.save_pretrained(folder)
    if model.config.model_type == "qwen3_vl_moe":
        saved = load_file(folder / "model.safetensors")
        turned = {
            name: (t.mT if ".experts." in name else t).contiguous().clone() for name, t in saved.items()
        }
        save_file(turned, folder / "model.safetensors", {"format": "pt"})


def run_case(workers, case, folder):
    """The result's cell in the table. It begins with "exact", "refused" or "WRONG"."""
    for version in (0, *VERSIONS):
        save(case.model(version), folder / str(version))
    config = LinkConfig(address=str(folder), replica="engine", timeout=SECONDS / 2, frozen=case.frozen)
    workers.call("load", str(folder / "0"), case.options, config, case.dummy and not case.frozen)
    trainer = case.model(0)
    try:
        with Sender(trainer, folder, receivers=RANKS, timeout=config.timeout, ignore=case.ignore) as sender:
            for version in VERSIONS:
                trainer.load_state_dict(case.model(version).state_dict())
                workers.begin("receive")
                try:
                    report = sender.send()
                except ChangeoverError as error:
                    print(error, workers.results(), file=sys.stderr)
                    return "refused, with an error"
                if any(errors := workers.results()):
                    raise RuntimeError(errors)
                if any(wrong := workers.call("differences", str(folder / str(version)))):
                    return f"WRONG in version {version}: {wrong}"
    finally:
        workers.call("close")
    notes = [f"{report.fallback} tensors through the engine's loader"] if report.fallback else []
    notes += [f"`{key}={json.dumps(globs)}`" for key in ("frozen", "ignore") if (globs := getattr(case, key))]
    return "; ".join(["exact", *notes])


def main(page, cases, start, load, at_least=1):
    parser = argparse.ArgumentParser(description=f"Sweep the architectures, and write the table in {page}.")
    parser.add_argument("only", nargs="*", help="model types to run; the table is then left alone")
    parser.add_argument("--check", action="store_true", help="fail if the table differs; don't write it")
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - {case.model_type for case in cases}:
        parser.error(f"no case has the model type {', '.join(sorted(unknown))}")
    rows, workers = [], Workers(start, load)
    try:
        for case in cases:
            if arguments.only and case.model_type not in arguments.only:
                continue
            with tempfile.TemporaryDirectory() as folder:
                try:
                    result = run_case(workers, case, Path(folder))
                except RuntimeError as error:
                    result = f"FAILED: {error}"
            rows.append((type(case.model(0)).__name__, case.variant, result))
            print(*filter(None, rows[-1]), sep=", ", flush=True)
    finally:
        workers.close()
    if any(not result.startswith(("exact", "refused")) for *_, result in rows):
        sys.exit("Some cases are wrong or failed.")
    if arguments.only:
        return
    column = {table.label(name, variant): result for name, variant, result in rows}
    if (exact := table.count_exact(column)) < at_least:
        sys.exit(f"Only {exact} architectures are exact, and there should be {at_least}.")
    old = Path(page).read_text()
    new = table.with_column(old, Path(sys.argv[0]).parent.name, column)
    if not arguments.check:
        Path(page).write_text(new)
    elif new != old:
        sys.exit(f"The table in {page} is out of date. Run tests/lanes/sweep/run.")
