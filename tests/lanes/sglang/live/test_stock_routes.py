"""SGLang's own routes, used well and badly."""

import base64

import httpx
import pytest
import torch

import changeover
from tests.lanes.sglang.engines import (
    PROMPTS,
    outputs,
    request,
    saved,
    tiny,
)
from tests.lanes.sglang.live.shared import MODELS, SESSIONS, InFlight, session, stock_update, sync
from tests.support.processes import fails


@pytest.mark.short
def test_stock_routes_work_beside_ours(live):
    engine = live.engine
    with changeover.connect(MODELS[0], engine) as link:
        link.sync()
        engine.release_memory_occupation()
        engine.resume_memory_occupation(["weights"])
        assert stock_update(engine, MODELS[1].state_dict())[0]
        engine.resume_memory_occupation(["kv_cache", "cuda_graph"])
        assert outputs(engine) == live.fresh[1]
        engine.release_memory_occupation(["kv_cache"])
        link.sync()
        engine.resume_memory_occupation(["kv_cache"])
        assert outputs(engine) == live.fresh[0]
        # SGLang answers a request one turn of its loop before it is idle, and refuses to flush until then.
        assert any(engine.flush_cache().success for _ in range(100))
        assert engine.update_weights_from_disk(live.folders[1])[0]
        assert outputs(engine) == live.fresh[1]
        link.sync()
        assert outputs(engine) == live.fresh[0]
    assert live.server.post("/weights_checker", action="snapshot").json()["success"]


@pytest.mark.short
def test_a_wrong_shape_by_a_stock_route_does_not_kill_the_engine(live):
    success, message = stock_update(live.engine, {"model.norm.weight": torch.zeros(3)})
    assert not success and "[3]" in message and "[128]" in message
    with pytest.raises(Exception, match="broken"):
        outputs(live.engine)
    assert stock_update(live.engine, {})[0]
    with pytest.raises(Exception, match="broken"):
        outputs(live.engine)
    assert stock_update(live.engine, MODELS[1].state_dict())[0]
    assert outputs(live.engine) == live.fresh[1]


def test_a_stock_update_that_reaches_only_one_rank_is_not_served(live):
    from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqInput
    from sglang.srt.utils import MultiprocessingSerializer

    engine = live.engine
    payload = MultiprocessingSerializer.serialize([("model.norm.weight", torch.zeros(128))])
    update = UpdateWeightsFromTensorReqInput(serialized_named_tensors=[payload, payload[:20]])
    with session(engine):
        updating = engine.tokenizer_manager.update_weights_from_tensor(update)
        assert not engine.loop.run_until_complete(updating)[0]
    with pytest.raises(Exception, match="broken"):
        outputs(engine)


def test_a_stock_reload_of_another_shape_is_not_served(live, tmp_path):
    folder = saved(tiny("qwen3", 1, hidden_size=256), tmp_path)
    assert live.server.post("/update_weights_from_disk", model_path=folder).status_code == 400
    assert "broken" in live.server.post("/generate", **request(PROMPTS[0])).text
    assert live.server.post("/update_weights_from_disk", model_path=live.folders[1]).status_code == 200
    assert outputs(live.server) == live.fresh[1]


def test_mistakes_by_stock_routes_do_not_kill_the_server(live):
    post = live.server.post
    assert post("/resume_memory_occupation", tags=["weights"]).status_code == 200
    assert "no tag 'weight'" in post("/release_memory_occupation", tags=["weight"]).text
    for action in ("changeover:", "changeover:{", 'changeover:{"verb": "sleep", "terms": {"timeout": -1}}'):
        assert "can't read a command" in post("/weights_checker", action=action).text

    if SESSIONS:
        post("/begin_weight_update")
        with fails("end_weight_update"):
            sync(1, live.url)
    noise = [base64.b64encode(b"not tensors").decode()] * 2
    assert post("/update_weights_from_tensor", serialized_named_tensors=noise).status_code == 400
    post("/end_weight_update")
    assert outputs(live.server) == live.fresh[0]

    requests = InFlight(live, 60, 60)
    assert [post("/release_memory_occupation").status_code for _ in range(2)] == [200, 200]
    assert [end for end, _ in requests.ends()] == ["length"] * 7
    assert "released" in post("/weights_checker", action="checksum").text
    assert "released" in post("/update_weights_from_disk", model_path=live.folders[1]).text
    assert post("/get_weights_by_name", name="model.norm.weight").status_code == 400
    assert "asleep" in post("/generate", **request(PROMPTS[0])).text
    assert httpx.get(f"{live.url}/health_generate", trust_env=False, timeout=60).status_code == 200

    assert [post("/resume_memory_occupation").status_code for _ in range(2)] == [200, 200]
    assert "dropped in sleep" in post("/generate", **request(PROMPTS[0])).text
    sync(1, live.url)
    assert outputs(live.server) == live.fresh[1]
