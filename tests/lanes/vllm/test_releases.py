"""An engine that changeover can't drive says why, and goes on serving."""

import os

import pytest
import vllm

import changeover
from tests.lanes.vllm import engines, models
from tests.support.processes import Side, fails, run


def newer():
    vllm.__version__ = "0.99.0"


def without_a_hook():
    from vllm.model_executor.model_loader import mtp_validation

    del mtp_validation.disable_mtp_completeness_check


def without_the_plugin():
    os.environ["VLLM_PLUGINS"] = ""


@pytest.mark.parametrize(
    ("alter", "parts"),
    [
        (newer, ["checked with vLLM 0.33.0", "this is 0.99.0", "CHANGEOVER_UNCHECKED_ENGINE"]),
        (without_a_hook, ["has no", "disable_mtp_completeness_check", "Install vLLM 0.33.0"]),
        (without_the_plugin, ["hasn't loaded changeover's plugin", "VLLM_PLUGINS"]),
    ],
)
def test_connect_names_the_cause(checkpoint, fresh, alter, parts):
    folder = checkpoint("dense", 1)

    def use(_):
        alter()
        with engines.llm(folder, enable_sleep_mode=False) as llm:
            with fails(*parts):
                changeover.connect(models.model("dense", 2), llm)
            return engines.answers(llm)

    assert run(Side(use))[0][0] == fresh("dense", 1)


def test_an_unchecked_release_can_be_tried_and_its_death_is_noticed(checkpoint, fresh):
    folder = checkpoint("dense", 0)

    def use(_):
        newer()
        os.environ["CHANGEOVER_UNCHECKED_ENGINE"] = "1"
        with engines.llm(folder) as llm, changeover.connect(models.model("dense", 1), llm) as link:
            link.sync()
            answers = engines.answers(llm)
            os.kill(engines.probe(llm, "probe_pid")[1], 9)
            with fails("vLLM"):
                link.sync()
            return answers

    assert run(Side(use))[0][0] == fresh("dense", 1)


def test_a_server_without_its_routes_for_weights(checkpoint):
    off = {"VLLM_SERVER_DEV_MODE": "0"}
    with engines.server(checkpoint("dense", 1), environment=off, tensor_parallel_size=1) as server:
        with fails("VLLM_SERVER_DEV_MODE=1"):
            changeover.connect(models.model("dense", 2), server.url)
        answer = engines.answers(server)[0]
    assert models.gap("dense", 1, models.PROMPTS[0], *answer) < models.ROUNDING
