"""Whatever goes wrong, the engine lives, and serves whole weights or none."""

import json

import pytest
import torch

import changeover
from changeover.engines.base.messages import PROTOCOL
from tests.lanes.vllm import engines, models
from tests.support.processes import fails

EXPERT = "model.layers.1.mlp.experts.3.down_proj.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def weights(checkpoint):
    return models.tensors(checkpoint("moe", 2))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({QUERY: torch.zeros(192, 128)}, "q_proj"),
        ({QUERY: torch.zeros(128, 64)}, "q_proj"),
        ({QUERY: None}, "qkv_proj"),
        ({EXPERT: None}, "w2_weight"),
        ({"model.layers.0.extra.weight": torch.zeros(2)}, "extra"),
    ],
    ids=["too many rows", "too few columns", "no query", "no expert", "no taker"],
)
def test_a_mismatch_is_named_and_the_old_weights_serve(server, weights, expected, change, named):
    wrong = {name: tensor for name, tensor in (weights | change).items() if tensor is not None}
    with changeover.connect(wrong, server.url) as link, fails(named):
        link.sync()
    assert engines.answers(server) == expected[1]


def test_a_layer_that_has_copied_its_weights_is_refused(server, weights, expected):
    with changeover.connect(weights, server.url) as link:
        engines.probe(server, "probe_cache_a_weight", "copy")
        with fails("model.layers.0.self_attn.kept", "stale"):
            link.sync()
        assert engines.answers(server) == expected[1]
        engines.probe(server, "probe_cache_a_weight", "view")
        link.sync()
        engines.probe(server, "probe_cache_a_weight", "none")
    assert engines.answers(server) == expected[2]


def test_half_of_a_repacked_layer_cannot_be_frozen(server, weights, expected):
    options = {"frozen": "*.w2_weight", "ignore": "*.experts.*.down_proj.weight"}
    with changeover.connect(weights, server.url, **options) as link, fails("w2_weight", "frozen alone"):
        link.sync()
    assert engines.answers(server) == expected[1]


@pytest.mark.parametrize(
    ("fault", "cause"), [("copy", "a copy went wrong"), ("repack", "packing went wrong")]
)
def test_a_half_written_engine_refuses_until_a_sync_succeeds(server, trainer, expected, fault, cause):
    with changeover.connect(trainer, server.url) as link:
        link.sync()
        engines.probe(server, "probe_fault", fault)
        with fails(cause):
            link.sync()
        assert "broken" in engines.refusal(server)
        for route in ("/resume", "/sleep", "/wake_up"):
            server.post(route).raise_for_status()
        assert "broken" in engines.refusal(server)
        link.sync()
    assert engines.answers(server) == expected[2]


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("parallel_config.enable_eplb", True),
        ("parallel_config.data_parallel_size", 2),
        ("offload_config.uva.cpu_offload_gb", 1),
    ],
)
def test_expert_rebalancing_and_the_like_are_refused_by_name(server, trainer, expected, setting, value):
    name = setting.rpartition(".")[2]
    with changeover.connect(trainer, server.url) as link:
        (old,), _ = engines.probe(server, "probe_configure", setting, value)
        try:
            with fails(name):
                link.sync()
            with fails(name):
                changeover.connect(trainer, server.url)
        finally:
            engines.probe(server, "probe_configure", setting, old)
    assert engines.answers(server) == expected[1]


def test_bad_commands_get_an_error(server, expected, tmp_path):
    def error(*args):
        return json.loads(engines.probe(server, "changeover", *args)[0])[0]["error"]["message"]

    def command(verb, protocol=PROTOCOL, **config):
        return json.dumps({"verb": verb, "config": config, "protocol": protocol})

    assert "JSON text" in error()
    assert "JSON text" in error("x" * 100_000)
    assert "can't read" in error("{")
    assert "can't read" in error(command("explode"))
    assert "protocol is 99" in error(command("attach", 99))
    assert "timeout" in error(command("receive", timeout=-1))
    assert "can't open" in error(command("receive", address=str(tmp_path / "absent")))
    assert "trainer" in error(command("receive", address=str(tmp_path), timeout=0.5))
    assert engines.answers(server) == expected[1]


def test_a_trainer_that_dies_after_closing_admission_is_replaced(server, trainer, expected, tmp_path):
    engines.probe(server, "changeover", json.dumps({"verb": "pause", "config": {"address": str(tmp_path)}}))
    with changeover.connect(trainer, server.url) as link:
        link.sync()
    assert engines.answers(server) == expected[2]
