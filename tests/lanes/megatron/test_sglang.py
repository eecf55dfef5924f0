"""Megatron trains, and a live SGLang in its own environment follows. Exactness is judged by their own code:
SGLang compares what we wrote with what it loads from the Bridge's export."""

import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import save_file

import changeover
from tests.lanes.megatron.trainers import Trainer, save, save_with_mtp
from tests.lanes.sglang.engines import SPECULATION, Server
from tests.support.processes import Side, run

IDS = torch.randint(250, (1, 16), generator=torch.Generator().manual_seed(0))
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64, "rope_theta": 10000.0}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
LATENT = {"rope_parameters": YARN, "topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
CASES = {
    "moonlight": (LATENT, 8, {"pp": 2, "tp": 2, "ep": 2, "etp": 2, "first": 2, "last": 1}, 4),
    "qwen2.5": ({}, 4, {"pp": 2, "vp": 2, "tp": 2}, 1),
    "qwen3-moe": ({}, 4, {"ep": 4}, 2),
}


def start_sglang(folder, tp, monkeypatch, **options):
    script = ". tests/lanes/sglang/environment.sh && env -0"
    listing = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
    environment = dict(entry.split("=", 1) for entry in listing.split("\0") if entry)
    environment["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(str(rank % 2) for rank in range(tp))
    environment["PYTHONPATH"] += f":{Path('src').absolute()}"
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", os.path.abspath(os.environ["SGLANG_PYTHON"]))
        return Server(folder, environment, tp_size=tp, dtype="float32", max_total_tokens=512, **options)


def post(url, **body):
    response = httpx.post(url, json=body, timeout=120, trust_env=False)
    assert response.status_code == 200, response.text
    return response.json()


def their_logprobs(url):
    request = {"input_ids": IDS[0].tolist(), "return_logprob": True, "logprob_start_len": 0}
    answer = post(f"{url}/generate", sampling_params={"max_new_tokens": 1}, **request)
    return torch.tensor([logprob for logprob, _, _ in answer["meta_info"]["input_token_logprobs"][1:]])


@pytest.mark.parametrize(
    "shape", [pytest.param(shape, marks=[] if shape == "qwen3-moe" else pytest.mark.long) for shape in CASES]
)
def test_three_trained_versions_are_exact_and_agree_on_logits(tmp_path, monkeypatch, shape):
    settings, ranks, layout, tp = CASES[shape]
    folder = save(shape, tmp_path / "model", **settings)

    def train(rank):
        trainer, last, seen = Trainer(folder, replicator={}, **layout), rank == ranks - 1, []
        optimizer = trainer.make_optimizer()
        with changeover.connect(
            trainer.chunks, url if last else None, optimizer=optimizer, timeout=200
        ) as link:
            for version in (1, 2, 3):
                trainer.learn(version)
                logits, exported = trainer.run(IDS, backward=False), trainer.exported()
                with link.rollout() as report:
                    assert (report.version, report.fallback) == (version, 0)
                    if not last:
                        continue
                    seen.append(logits[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None]).flatten())
                    torch.testing.assert_close(their_logprobs(url), seen[-1], atol=2e-4, rtol=0)
                    reference = shutil.copytree(folder, tmp_path / f"version {version}")
                    save_file(exported, reference / "model.safetensors")
                    if version > 1:  # the comparison can fail: the last snapshot is of other weights
                        with pytest.raises(AssertionError, match="check tensor equality failed"):
                            post(f"{url}/weights_checker", action="compare")
                    assert post(f"{url}/weights_checker", action="snapshot")["success"]
                    assert post(f"{url}/update_weights_from_disk", model_path=str(reference))["success"]
                    assert post(f"{url}/weights_checker", action="compare")["success"]
                    assert post(f"{url}/weights_checker", action="snapshot")["success"]
        assert not last or (seen[0] - seen[1]).abs().max() > 0.01

    with start_sglang(folder, tp, monkeypatch) as server:
        url = server.url
        run(Side(train, ranks))


@pytest.mark.long
def test_an_mtp_layer_reaches_sglangs_draft(tmp_path, monkeypatch):
    first, other = (save_with_mtp(tmp_path / str(seed), seed, **LATENT) for seed in (0, 1))

    def train(rank):
        trainer = Trainer(first, pp=2)
        with changeover.connect(trainer.chunks, url if rank else None, offload=[], timeout=200) as link:
            for folder, factor, same in ((other, 1, False), (first, 1, True), (first, 2, False)):
                trainer.load(folder)
                for name, parameter in trainer.chunks[0].named_parameters():
                    parameter.data.mul_(factor if "eh_proj" in name else 1)
                with link.rollout():
                    differs = pytest.raises(AssertionError, match="check tensor equality failed")
                    if rank:
                        with nullcontext() if same else differs:
                            assert post(f"{url}/weights_checker", action="compare")["success"]
                        if same:  # that has used up the snapshot
                            assert post(f"{url}/weights_checker", action="snapshot")["success"]

    with start_sglang(first, 2, monkeypatch, **SPECULATION) as server:
        url = server.url
        assert post(f"{url}/weights_checker", action="snapshot")["success"]
        run(Side(train, 2))
