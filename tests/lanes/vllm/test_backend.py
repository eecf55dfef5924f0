"""vLLM's own weight-transfer calls, with "changeover" as their backend and a plain Sender."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import changeover
from tests.lanes.vllm import engines, models
from tests.support.ports import free_port
from tests.support.weights import overwrite


def update(server, sender):
    server.post("/start_weight_update", json={}).raise_for_status()
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(sender.send)
        response = server.post("/update_weights", json={"update_info": {}})
    if response.status_code == 200:
        server.post("/finish_weight_update").raise_for_status()
    return response, sent


def introduce(server, **init_info):
    return server.post("/init_weight_transfer_engine", json={"init_info": init_info})


@pytest.mark.short
def test_updates_with_and_without_sleep(server, trainer, expected, address):
    introduce(server, address=address).raise_for_status()
    with changeover.Sender(trainer, address, receivers=2) as sender:
        assert update(server, sender)[1].result().version == 1
        assert engines.answers(server) == expected[2]

        overwrite(trainer.state_dict(), models.model("moe", 1).state_dict())
        server.post("/sleep", params={"level": 2}).raise_for_status()
        server.post("/wake_up", params={"tags": "weights"}).raise_for_status()
        assert not update(server, sender)[1].result().planned
        server.post("/wake_up", params={"tags": "kv_cache"}).raise_for_status()
        assert engines.answers(server) == expected[1]
        assert engines.version(server) == 2


@pytest.mark.short
def test_a_tcp_address_is_not_taken_for_a_folder(server, trainer, expected):
    address, token = f"tcp://127.0.0.1:{free_port()}", "a secret"
    introduce(server, address=address, token=token).raise_for_status()
    assert not Path(psutil.Process(int(engines.probe(server, "probe_pid")[0])).cwd(), "tcp:").exists()
    with changeover.Sender(trainer, address, receivers=2, token=token) as sender:
        update(server, sender)[0].raise_for_status()
    assert engines.answers(server) == expected[2]


def test_a_failure_breaks_the_engine_until_the_next_update(server, trainer, expected, address):
    introduce(server, address=address).raise_for_status()
    with changeover.Sender(trainer, address, receivers=2) as sender:
        engines.probe(server, "probe_fault", "copy")
        response, sent = update(server, sender)
        assert "a copy went wrong" in response.text and "a copy went wrong" in str(sent.exception())
        assert "broken" in engines.refusal(server)
        update(server, sender)[0].raise_for_status()
    assert engines.answers(server) == expected[2]


@pytest.mark.parametrize(
    ("init_info", "cause"),
    [({}, "address"), ({"address": 3}, "address"), ({"address": "x", "adress": "x"}, "adress")],
)
def test_wrong_init_info_is_named(server, expected, init_info, cause):
    response = introduce(server, **init_info)
    assert response.is_error and "init_info is wrong" in response.text and cause in response.text
    assert engines.answers(server) == expected[1]


def test_calls_out_of_order_get_errors(server, expected):
    engines.probe(server, "shutdown_weight_transfer_engine")
    assert "start_weight_update" in server.post("/update_weights", json={"update_info": {}}).text
    assert "start_weight_update" in server.post("/finish_weight_update").text
    assert "draft" in server.post("/collective_rpc", json={"method": "start_draft_weight_update"}).text
    server.post("/start_weight_update", json={}).raise_for_status()
    assert "init_weight_transfer_engine" in server.post("/update_weights", json={"update_info": {}}).text
    assert engines.answers(server) == expected[1]
