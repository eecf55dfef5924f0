"""What callers do to a live engine at TP2. The tests share one Engine and one server."""

import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
import torch

import changeover
from changeover.integrations.engines import adapt
from tests.lanes.sglang.engines import (
    PROMPTS,
    Server,
    essence,
    in_process,
    outputs,
    probe,
    request,
    saved,
    tiny,
)
from tests.support.processes import fails

MODELS = [tiny("qwen3", version) for version in (0, 1)]
PREFIX = [3 + i % 200 for i in range(256)]
STUCK = 3500


class Live:
    """`fresh[v]` is what an engine that started on version v gave."""

    def __init__(self, stack, folder):
        self.folders = [saved(model, folder / str(version)) for version, model in enumerate(MODELS)]
        starting = Server(self.folders[1], disable_overlap_schedule=False)  # the default on a GPU
        stack.push(starting)
        self.engine = stack.enter_context(in_process(self.folders[0]))
        self.server = starting.__enter__()
        self.url = self.server.url
        self.fresh = [outputs(self.engine), outputs(self.server)]
        self.after_prefix = [essence(one.generate(**request(PREFIX))) for one in (self.engine, self.server)]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with ExitStack() as stack:
        yield Live(stack, tmp_path_factory.mktemp("models"))


@pytest.fixture
def live(started):
    """Both serving version 0."""
    with changeover.connect(MODELS[0], [started.engine, started.url], in_flight="abort") as link:
        link.sync()
    started.server.post("/resume_memory_occupation")
    started.engine.resume_memory_occupation()
    return started


def sync(version, engine, **options):
    with changeover.connect(MODELS[version], engine, **options) as link:
        return link.sync()


def test_replicas_of_both_kinds(live):
    model = tiny("qwen3", 0)
    with changeover.connect(model, [live.engine, live.url + "/v1"], offload=[]) as link:
        for number, version in enumerate((1, 0, 1), 1):
            model.load_state_dict(MODELS[version].state_dict())
            with link.rollout():
                assert outputs(live.engine) == outputs(live.server) == live.fresh[version]
                assert live.engine.get_model_info()["weight_version"] == str(number)


def test_an_engine_is_driven_from_inside_its_own_event_loop(live):
    async def main():
        with changeover.connect(MODELS[1], live.engine, offload=[]) as link:
            link.sync()
            async with link.rollout():
                return [essence(await live.engine.async_generate(**request(prompt))) for prompt in PROMPTS]

    assert live.engine.loop.run_until_complete(main()) == live.fresh[1]


def test_a_tensor_in_a_plain_attribute_is_kept_through_sleep(live):
    before = probe(live.engine, "attribute", plant=True)
    with changeover.connect(MODELS[1], live.engine, offload=[]) as link, link.rollout():
        assert probe(live.engine, "attribute") == before == [4999 * 2500] * 2
    sync(1, live.engine)
    live.engine.release_memory_occupation()
    live.engine.resume_memory_occupation()
    assert probe(live.engine, "attribute") == before


@pytest.mark.parametrize("keep_cache", [False, True])
def test_a_stale_prefix_is_reused_only_if_asked(live, keep_cache):
    live.server.generate(**request(PREFIX))
    assert live.server.generate(**request(PREFIX))["meta_info"]["cached_tokens"] == 255
    sync(1, live.url, keep_cache=keep_cache)
    output = live.server.generate(**request(PREFIX))
    assert output["meta_info"]["cached_tokens"] == (255 if keep_cache else 0)
    assert (essence(output) == live.after_prefix[1]) != keep_cache


class InFlight:
    """Seven requests that are running when this has been made. The last may be one that never ends."""

    def __init__(self, live, tokens, last):
        self._live, self._pool, self._begun = live, ThreadPoolExecutor(8), set()
        self.futures = [self._pool.submit(self._stream, i, last if i == 6 else tokens) for i in range(7)]
        deadline = time.monotonic() + 60
        while len(self._begun) < 7:
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def _stream(self, index, tokens):
        body = request([index + 3] * 5, tokens, stream=True, return_logprob=False)
        with httpx.stream(
            "POST", f"{self._live.url}/generate", json=body, timeout=200, trust_env=False
        ) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    self._begun.add(index)
                    last = line
        return json.loads(last.removeprefix("data: "))["meta_info"]

    def ends(self, count=7):
        """How each ended, and the versions that generated it."""
        infos = [future.result(200) for future in self.futures[:count]]
        return [
            (i["finish_reason"]["type"], [span["version"] for span in i["weight_versions"]]) for i in infos
        ]


@pytest.fixture
def linked(live):
    """Makes a link whose first sync, of version 0 as number 1, is done. Its next sends version 1."""
    with ExitStack() as stack:

        def make(**options):
            model = tiny("qwen3", 0)
            link = stack.enter_context(changeover.connect(model, live.url, **options))
            link.sync()
            model.load_state_dict(MODELS[1].state_dict())
            return link

        yield make


def test_drain_finishes_requests_on_the_old_weights_and_holds_new_ones(live, linked):
    link, requests = linked(), InFlight(live, 200, 200)
    with ThreadPoolExecutor(1) as pool:
        syncing = pool.submit(link.sync)
        while not requests.futures[0].done():
            late = live.server.generate(**request(PROMPTS[0]))
            if late["meta_info"]["weight_version"] == "2":
                break
        syncing.result()
    assert requests.ends() == [("length", ["1"])] * 7
    assert essence(late) == live.fresh[1][0]


def test_drain_gives_up_on_a_stuck_request_by_the_deadline(live, linked):
    link, requests = linked(timeout=4), InFlight(live, 20, STUCK)
    with fails("still running after 4 s", "abort"):
        link.sync()
    assert requests.ends(6) == [("length", ["1"])] * 6
    assert live.server.generate(**request(PROMPTS[0]))["meta_info"]["weight_version"] == "1"
    assert not requests.futures[6].done()
    live.server.post("/abort_request", abort_all=True)
    link.sync()
    assert outputs(live.server) == live.fresh[1]


def test_abort(live, linked):
    link, requests = linked(in_flight="abort"), InFlight(live, 600, STUCK)
    link.sync()
    assert requests.ends() == [("abort", ["1"])] * 7
    assert outputs(live.server) == live.fresh[1]


@pytest.mark.parametrize("keep_cache", [False, True])
def test_keep_goes_on_under_the_new_weights(live, linked, keep_cache):
    link, requests = linked(in_flight="keep", keep_cache=keep_cache), InFlight(live, 100, STUCK)
    link.sync()
    assert requests.ends(6) == [("length", ["1", "2"])] * 6
    live.server.post("/abort_request", abort_all=True)
    assert requests.ends()[6] == ("abort", ["1", "2"])


def test_kept_requests_outlast_a_sleep(live):
    with changeover.connect(tiny("qwen3", 1), live.url, offload=[], in_flight="keep") as link:
        with link.rollout():
            requests = InFlight(live, 100, 100)
        assert live.server.post("/continue_generation").status_code == 200  # a mistake: it is asleep
        with link.rollout():
            assert requests.ends() == [("length", ["1", "2"])] * 7


def test_a_server_that_its_user_has_paused_stays_paused(live, linked):
    link, requests = linked(), InFlight(live, 100, 100)
    live.server.post("/pause_generation", mode="in_place")
    link.sync()
    link.sync()
    live.server.post("/continue_generation")
    assert requests.ends() == [("length", ["1", "3"])] * 7


def test_admission_reopens_if_the_trainer_never_sends(live, tmp_path):
    engine = adapt(live.url)
    engine._attach(str(tmp_path), "gone", 1)
    with fails("no Sender appeared"), engine._receiving():
        pass
    assert outputs(live.server) == live.fresh[0]


@pytest.mark.parametrize("fault", ["missing", "shape", "unknown"])
def test_a_mismatched_trainer_leaves_the_old_version_serving(live, fault):
    weights, name = MODELS[1].state_dict(), "model.layers.1.mlp.down_proj.weight"
    if fault == "missing":
        del weights[name]
    elif fault == "shape":
        weights[name] = weights[name][:-1]
    else:
        weights[name := "model.layers.1.mlp.extra.weight"] = torch.zeros(3)
    with changeover.connect(weights, live.url) as link, fails(name):
        link.sync()
    assert outputs(live.server) == live.fresh[0]


def test_a_half_written_engine_refuses_requests_until_a_sync_succeeds(live):
    probe(live.engine, "fail_once", rank=1)
    with changeover.connect(MODELS[1], live.engine) as link:
        with fails("rank 1", "no room to repack"):
            link.sync()
        # One tensor through SGLang's own session mends nothing.
        live.engine.begin_weight_update()
        live.engine.end_weight_update()
        with pytest.raises(Exception, match="broken"):
            outputs(live.engine)
        with pytest.raises(Exception, match="broken"):
            live.engine.generate(input_ids=PROMPTS)
        link.sync()
    assert outputs(live.engine) == live.fresh[1]


def stock_update(engine, weights):
    assert engine.begin_weight_update()[0]
    try:
        return engine.update_weights_from_tensor(list(weights.items()))
    finally:
        assert engine.end_weight_update()[0]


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
        assert engine.update_weights_from_disk(live.folders[1])[0]
        assert outputs(engine) == live.fresh[1]
        link.sync()
        assert outputs(engine) == live.fresh[0]
    assert live.server.post("/weights_checker", action="checksum").json()["per_engine_checksum"]


def test_a_wrong_shape_by_a_stock_route_does_not_kill_the_engine(live):
    success, message = stock_update(live.engine, {"model.norm.weight": torch.zeros(3)})
    assert not success and "[3]" in message and "[128]" in message
    with pytest.raises(Exception, match="broken"):
        outputs(live.engine)
    assert stock_update(live.engine, MODELS[1].state_dict())[0]
    assert outputs(live.engine) == live.fresh[1]


def test_mistakes_by_stock_routes_do_not_kill_the_server(live):
    post = live.server.post
    assert post("/resume_memory_occupation", tags=["weights"]).status_code == 200
    assert "no tag 'weight'" in post("/release_memory_occupation", tags=["weight"]).text
    for action in ("changeover:", "changeover:{", 'changeover:{"verb": "sleep", "terms": {"timeout": -1}}'):
        assert "can't read a command" in post("/weights_checker", action=action).text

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


def test_a_dead_replica_is_named_and_the_other_keeps_serving(live):
    """Last, because it ends the server."""
    with changeover.connect(MODELS[1], [live.engine, live.url]) as link:
        live.server.__exit__()
        with fails(live.url, "can't be reached"):
            link.sync()
    assert outputs(live.engine) == live.fresh[0]
