"""`changeover doctor`: really run where it can be, and on described machines for what this one lacks."""

import json
import os
import resource
import subprocess
import sys

import pytest
import torch

from changeover.cli.doctor import gpus, host, packages, systems
from changeover.cli.doctor.gpus import Card, Context, Gpu
from changeover.cli.doctor.sharing import judge, sharing
from changeover.cli.doctor.trial import Outcome
from changeover.engines.base.hooks import Hooks
from changeover.engines.supported import ENGINES

GIB = 1 << 30
TWO = [Gpu("GPU-a", "H100", 80 * GIB), Gpu("GPU-b", "H100", 80 * GIB)]
CARDS = [Card("GPU-a", "Default", "Disabled"), Card("GPU-b", "Default", "Disabled")]


def doctor(*options, environment=(), **more):
    command = [sys.executable, "-m", "changeover", "doctor", *options]
    return subprocess.run(command, env=os.environ | dict(environment), capture_output=True, text=True, **more)


def trouble(findings):
    found = [finding for finding in findings if finding.level != "ok"]
    assert all(finding.remedy for finding in found)
    return [f"{finding.level}: {finding.text} {finding.remedy}" for finding in found]


def install(folder, name, version, entry_points=""):
    (folder / name).mkdir()
    (folder / name / "__init__.py").touch()
    (info := folder / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


@pytest.mark.long
def test_this_machine(device):
    environment = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    run = doctor("--json", "--engine", "local", environment=environment)
    assert run.returncode == 0, run.stdout + run.stderr
    findings = json.loads(run.stdout)
    checks = {"visible devices", "allocator", "/dev/shm", "descriptors", "pinning", "engines", "sharing"}
    assert checks <= {finding["check"] for finding in findings}
    trials = [finding for finding in findings if finding["check"] == "sharing"]
    assert {finding["level"] for finding in trials} == {"ok"}
    assert ("GPU" in trials[-1]["text"]) == (device == "cuda")
    assert (findings[-1]["check"], findings[-1]["level"]) == ("local", "ok"), findings[-1]


def test_a_bad_machine_gets_remedies_and_a_failing_status(tmp_path):
    install(tmp_path, "vllm", "0.1")
    environment = {
        "CUDA_VISIBLE_DEVICES": "",
        "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64, expandable_segments:True",
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "TMPDIR": "/[absent]",
        "VLLM_PLUGINS": "other",
    }
    run = doctor(
        environment=environment, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    )
    said = " ".join(run.stdout.split())
    assert run.returncode == 1, run.stdout + run.stderr
    for words in ("expandable_segments", "may open 256", "nofile=", "TMPDIR is /[absent]", "failure engines"):
        assert words in said
    assert said.count("Remedy:") >= 4


def test_every_trainer_meets_every_engine(device):
    name = "cpu" if device == "cpu" else f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    (finding,) = sharing([name, name], 120, narrow=True)
    assert finding.level == "ok" and ("all 4 pairs" in finding.text or device == "cpu")


@pytest.mark.gpu
def test_memory_that_cannot_be_shared_shows_in_the_trial(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    (found,) = trouble(sharing([f"GPU-{torch.cuda.get_device_properties(0).uuid}"], 120))
    assert "staged from torch's memory, direct from an arena" in found


def test_a_trial_that_cannot_start_is_a_finding(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    (found,) = trouble(sharing(["cpu"], 10))
    assert found.startswith("failure: The trial didn't finish")


def test_pairs_are_judged_one_by_one():
    outcomes = [Outcome(0, 0, ["direct", "direct"]), Outcome(0, 0, []), Outcome(0, 1, [])]
    outcomes += [Outcome(0, 1, ["host", "host"]), Outcome(1, 0, ["direct", "direct"])]
    outcomes += [Outcome(1, 0, [], "the weights arrived changed")]
    outcomes += [Outcome(1, 1, [], "out of memory"), Outcome(1, 1, [], "nobody came")]
    slow, changed, full = trouble(judge(outcomes, on_cpu=False, narrow=False))
    assert slow.startswith("warning") and "GPU 0 to 1: exact but slower: host" in slow
    assert changed.startswith("failure") and "GPU 1 to 0: the weights arrived changed" in changed
    assert "GPU 1 to 1: out of memory" in full


def test_a_context_on_another_gpu_shows_in_the_trial():
    outcomes = [Outcome(0, 1, ["direct", "direct"]), Outcome(0, 1, [], strays=["GPU-a"])]
    (found,) = trouble(judge(outcomes, on_cpu=False, narrow=False))
    assert found.startswith("warning") and "a context on GPU-a" in found


@pytest.mark.parametrize(
    ("gap", "fresh", "level"),
    [(0.02, 0.01, "ok"), (0.1, 0.01, "failure"), (float("inf"), 0.01, "failure"), (0.3, 0.3, "warning")],
)
def test_an_engine_is_judged_between_rounding_and_stale_weights(gap, fresh, level):
    steps = [systems.Gaps(one, fresh, 0.5, ["direct"], 0) for one in (fresh, gap, fresh)]
    finding = systems.judge(systems.Setup(engine="vllm", timeout=1), steps)
    assert finding.level == level and (level != "failure" or "after hand-over 2" in finding.text)


def test_a_model_is_no_use_without_an_engine():
    run = doctor("--model", "m")
    assert run.returncode != 0 and "Give --engine too" in " ".join(run.stderr.split())


@pytest.mark.parametrize(
    ("visible", "cards", "setting", "cuda", "expected"),
    [
        (TWO, CARDS, None, True, None),
        (TWO[1:], CARDS, "1", True, None),
        ([], [], None, False, None),
        ([], CARDS, None, False, "CPU build"),
        ([], CARDS, None, True, "can't use it"),
        ([], CARDS, "", True, "sees 0 of the host's 2"),
        (TWO[:1], CARDS, "0,7,1", True, "sees 1 of the host's 2"),
        (TWO, [CARDS[0], Card("GPU-b", "Exclusive_Process", "N/A")], None, True, "-i GPU-b -c DEFAULT"),
        (TWO, [CARDS[0], Card("GPU-b", "Default", "Enabled")], None, True, "MIG"),
    ],
)
def test_visible_devices(visible, cards, setting, cuda, expected):
    found = trouble(gpus.devices(visible, cards, setting, cuda))
    assert [expected in text for text in found] == ([True] if expected else [])


def test_stray_contexts(tmp_path, monkeypatch):
    listing = "GPU-a, 11, 40000\nGPU-a, 12, 520\nGPU-b, 12, 40000\nGPU-hidden, 13, [N/A]\n"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    contexts = gpus.contexts(10)
    assert contexts[-1] == Context("GPU-hidden", "13", None)
    stray, first, second = trouble(gpus.strays(TWO, contexts))
    assert "GPU 0 has contexts" in stray and "pid 12 (520.0 MiB)" in stray and "pid 11" not in stray
    assert "GPU 0 is in use by pid 11" in first and "GPU 1 is in use by pid 12" in second
    assert not trouble(gpus.strays(TWO, contexts[-1:]))


def test_a_container_limit_counts_against_pinning(tmp_path):
    files = {"proc/meminfo": "MemAvailable:   900000000 kB", "proc/self/cgroup": "0::/pod/job"}
    files |= {"sys/fs/cgroup/pod/job/memory.max": "max", "sys/fs/cgroup/pod/memory.max": str(64 * GIB)}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (
        "has 64.0 GiB available and the GPUs hold 160.0 GiB" in trouble(host.pinning(160 * GIB, tmp_path))[0]
    )
    assert next(host.pinning(40 * GIB, tmp_path)).level == "ok"


def test_a_missing_dev_shm(tmp_path):
    (found,) = trouble(host.shared_memory(str(tmp_path / "absent")))
    assert "--shm-size" in found


@pytest.mark.parametrize(
    ("version", "allowed", "expected"),
    [
        ("0.5.23+cu130", "a, changeover", None),
        ("9.9", None, "newer than 1.0.1"),
        ("0.5.22", None, "has no sglang.Scheduler.pause"),
        ("0.4.9", None, "older than 0.5.12"),
        ("0.5.23", "a", "leaves"),
    ],
)
def test_installed_engines(tmp_path, monkeypatch, version, allowed, expected):
    install(tmp_path, "sglang", version, "[sglang.srt.plugins]\nchangeover = a:b\n")
    monkeypatch.syspath_prepend(tmp_path)
    hooks = Hooks("sglang", "SGLang", oldest="0.5.12", newest="1.0.1")
    hooks.need("sglang:Scheduler.pause", since="0.5.22", until="0.5.23")
    monkeypatch.setitem(ENGINES, "sglang", hooks)
    found = trouble(packages.engines({"SGLANG_PLUGINS": allowed} if allowed else {}))
    assert [expected in text for text in found] == ([True] if expected else [])


@pytest.mark.long
def test_fsdp1(device):
    (finding,) = systems.trainer(systems.Setup(trainer="fsdp1", timeout=200), 2 * (device == "cuda"))
    assert finding.level == "ok" and "2 ranks of FSDP1: exact" in finding.text, finding


def test_an_unchecked_deepspeed_and_a_slime_without_hooks(tmp_path, monkeypatch):
    install(tmp_path, "deepspeed", "0.16.0")
    install(tmp_path, "slime", "0.1")
    monkeypatch.syspath_prepend(tmp_path)
    old, lacking = packages.trainers()
    assert old.level == "warning" and "--deepspeed" in old.remedy
    assert lacking.level == "failure" and "actor.UpdateWeightFromTensor" in lacking.text


def test_installed_trainers(tmp_path, monkeypatch):
    install(tmp_path, "verl", "0.9.1")
    install(tmp_path, "transformer_engine", "1.13.0+abc")
    monkeypatch.syspath_prepend(tmp_path)
    old, checked = packages.trainers()
    assert old.level == "warning" and "1.13.0" in old.text and "--megatron" in old.remedy
    assert (
        checked.level == "failure" and "verl 0.9.1 has no verl.utils.config.validate_config" in checked.text
    )
