"""Formats of weights, through SGLang's real loaders at TP2 and without a scheduler, as in the sweep."""

from types import SimpleNamespace
from unittest.mock import patch

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from changeover import Sender
from changeover.engines.base.messages import Command, LinkConfig
from tests.lanes.sglang import sweep
from tests.lanes.sweep import driver
from tests.lanes.sweep.architectures import GEMMA4_MOE, SMALL, randomise
from tests.lanes.sweep.driver import Case, Workers, run_case
from tests.lanes.sweep.fp8 import BlockFP8
from tests.support.formats import dyadic
from tests.support.processes import fails


def load(folder, options):
    """With `repack`, expert weights get a kernel's layout of the same shape, at a new address, as on AMX."""
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod as Method

    def repack(method, layer):
        layer.w13_weight = _like(layer.w13_weight, layer.w13_weight.data.roll(1, -1))
        layer.w2_weight.data = layer.w2_weight.data.roll(1, -1)
        layer._cutlass_swiglu_params = (torch.full((4,), 1.7, dtype=torch.float32), None)  # as for CUTLASS

    options = dict(options)
    load.stock = getattr(load, "stock", Method.process_weights_after_loading)
    Method.process_weights_after_loading = repack if options.pop("repack", False) else load.stock
    return sweep.load(folder, options)


def _like(old, data):
    new = torch.nn.Parameter(data, requires_grad=False)
    vars(new).update(vars(old))
    return new


def start(rank, port):
    sweep.start(rank, port)
    driver.Worker.sizes, driver.Worker.nap, driver.Worker.take = sizes, nap, take
    driver.Worker.replicate_queries, driver.Worker.route = replicate_queries, route


def sizes(worker):
    return {name: parameter.nbytes for name, parameter in worker._rank.adapter.module.named_parameters()}


def nap(worker):
    rank = worker._rank
    rank.adapter.keeps_weights = False
    rank.answer(Command("attach", worker._config))
    rank.release(["weights"])
    rank.resume(["weights"])


def replicate_queries(worker):
    """SGLang's own step for --dcp-replicate-q-proj. The option itself needs a GPU."""
    from sglang.srt.model_executor import model_runner

    parallel = SimpleNamespace(dcp_group=model_runner.get_parallel().tp_group)
    with patch.object(model_runner, "get_parallel", lambda: parallel):
        model_runner.ModelRunner._prepare_replicated_q_proj(
            SimpleNamespace(model=worker._rank.adapter.module)
        )


@torch.no_grad()
def route(worker, hidden):
    """The logits of Gemma 4's first router."""
    modules = worker._rank.adapter.module.named_modules()
    router = next(module for name, module in modules if name.endswith(".router"))
    # A GPU's kernel always multiplies by the norm's weight, and the plain form does so only if told to.
    router.norm.forward, router.norm.with_scale = router.norm.forward_native, True
    return router(torch.tensor(hidden, dtype=torch.bfloat16)).tolist()


def take(worker):
    """Receive, without the poison that `receive` puts in first."""
    tensors = driver.tensors_of(worker._rank.adapter.module)
    worker._addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    return worker._rank.answer(Command("receive", worker._config)).error


@pytest.fixture(scope="module")
def workers():
    started = Workers(start, load)
    yield started
    started.close()


def begin(workers, model, folder, options, **config):
    model.save_pretrained(folder / "0")
    workers.call("load", str(folder / "0"), options, LinkConfig(address=str(folder), replica="e", **config))


def send(workers, sender):
    workers.begin("take")
    try:
        return sender.send()
    finally:
        workers.results()


@pytest.mark.parametrize("fused", [False, True])
def test_mla_and_the_shared_expert(workers, tmp_path, fused):
    """The sweep's check covers MLA's derived matrices, and that no address changes."""
    case = Case("deepseek_v3", sweep.DEEPSEEK, {"enforce_shared_experts_fusion": fused})
    assert run_case(workers, case, tmp_path) == "exact"
    begin(workers, case.model(0), tmp_path, case.options)
    held = workers.call("sizes")
    assert any("shared_experts" in name for name in held[0]) != fused
    with Sender(case.model(1), tmp_path, receivers=2) as sender:
        report = send(workers, sender)
    # Each rank is sent its own shard once, and nothing else. The vocabulary's 6 rows of padding are filled.
    assert report.bytes == sum(sum(rank.values()) for rank in held) - 2 * 6 * SMALL["hidden_size"] * 2


def test_weights_that_are_gathered_at_start_up_are_refused(workers, tmp_path):
    case = Case("deepseek_v3", sweep.DEEPSEEK)
    begin(workers, case.model(0), tmp_path, {})
    workers.call("replicate_queries")
    with (
        Sender(case.model(1), tmp_path, receivers=2) as sender,
        fails("proj_qrep_weight", "w_kc_qrep", "stale"),
    ):
        send(workers, sender)
    assert workers.call("differences", str(tmp_path / "0")) == [[], []]


def test_a_router_that_folds_its_scale_at_a_forward_pass_follows_each_sync(workers, tmp_path):
    case, hidden = Case("gemma4", GEMMA4_MOE), torch.randn(3, SMALL["hidden_size"]).bfloat16()
    model = case.model(0)
    begin(workers, model, tmp_path, sweep.TRITON, frozen=sweep.TOWER_SCALARS)
    router = model.model.language_model.layers[0].router
    with Sender(model, tmp_path, receivers=2) as sender:
        for version in (1, 2):
            workers.call("route", hidden.tolist())
            model.load_state_dict(case.model(version).state_dict())
            send(workers, sender)
            scaled = torch.nn.functional.rms_norm(hidden.float(), hidden.shape[1:]) * router.scale.float()
            expected = scaled @ router.proj.weight.float().T / hidden.shape[1] ** 0.5
            for logits in workers.call("route", hidden.tolist()):
                assert (torch.tensor(logits) - expected).norm() < 0.02 * expected.norm()


def test_repacked_experts_are_exact_at_the_same_addresses(workers, tmp_path):
    assert run_case(workers, Case("qwen3_moe", options={"repack": True}), tmp_path) == "exact"


def test_what_a_sync_does_not_write_is_not_packed_twice(workers, tmp_path):
    model = Case("qwen3_moe").model(0)
    begin(workers, model, tmp_path, {"repack": True})
    with Sender(model, tmp_path, receivers=2, ignore="*.experts.*") as sender, fails("w13_weight"):
        send(workers, sender)
    assert workers.call("differences", str(tmp_path / "0")) == [[], []]

    for ignore in (["*.experts.*"], []):
        begin(workers, model, tmp_path, {"repack": True}, frozen=("*.experts.*",))
        with Sender(model, tmp_path, receivers=2, ignore=ignore) as sender:
            send(workers, sender)
        assert workers.call("differences", str(tmp_path / "0")) == [[], []]


def test_lora_into_repacked_experts_and_into_fp8(workers, tmp_path):
    for case in (Case("qwen3_moe", options={"repack": True}), BlockFP8("qwen3_moe")):
        folder = tmp_path / type(case).__name__
        begin(workers, case.model(0), folder, case.options | {"enable_memory_saver": True})
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model, skipped = peft.get_peft_model(case.model(1), config), []
        with Sender(model, folder, receivers=2) as sender:
            for version in (1, 2, 3):
                merged = case.model(1)
                for name, layer in model.base_model.model.named_modules():
                    if hasattr(layer, "lora_A"):
                        for factor in (layer.lora_A.default.weight, layer.lora_B.default.weight):
                            factor.data.copy_(dyadic(factor.shape, torch.default_generator))
                        merged.get_submodule(name).weight.data += layer.get_delta_weight("default").detach()
                merged.save_pretrained(folder / str(version))
                if version == 3:
                    workers.call("nap")
                skipped.append(bool(send(workers, sender).skipped_bytes))
                assert workers.call("differences", str(folder / str(version))) == [[], []]
        assert skipped == [False, True, False]


def test_fp8_of_another_kind_is_refused_by_name(workers, tmp_path):
    model = BlockFP8("qwen3_moe", quantization={"weight_block_size": [64, 64]}).model(0)
    begin(workers, model, tmp_path, {"load_format": "dummy"})
    assert all("qkv_proj has blocks of [64, 64]" in error for error in workers.call("take"))


def with_tower(version, tower_version):
    text = SMALL | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    }
    vision = {"depth": 2, "embed_dim": 64, "hidden_size": 128, "num_heads": 2, "patch_size": 2, "in_chans": 3}
    config = AutoConfig.for_model("qwen2_vl", text_config=text, vision_config=vision)
    model = randomise(AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16), version)
    randomise(model.model.visual, tower_version)
    return model


@pytest.mark.parametrize("sent", [True, False])
def test_a_vision_tower_is_updated_or_frozen_and_kept_through_sleep(workers, tmp_path, sent):
    model, tower = with_tower(0, 0), () if sent else ("visual.*",)
    if not sent:
        begin(workers, model, tmp_path, {})
        with Sender(model, tmp_path, receivers=2, ignore=tower) as sender, fails("visual.", "frozen"):
            send(workers, sender)
    begin(workers, model, tmp_path, {"enable_memory_saver": True}, frozen=tower)
    with Sender(model, tmp_path, receivers=2, ignore=tower) as sender:
        for version in (1, 2, 3):
            model.load_state_dict(with_tower(version, version).state_dict())
            with_tower(version, version if sent else 0).save_pretrained(tmp_path / str(version))
            workers.call("nap")
            send(workers, sender)
            assert workers.call("differences", str(tmp_path / str(version))) == [[], []]
