"""An engine that changeover can't drive says why, and goes on serving."""

import logging
import os
import sys
from logging.handlers import BufferingHandler

import pytest

import changeover
from changeover.engines.base.source import Source
from tests.lanes.vllm import engines, models
from tests.support.processes import Side, fails, run

ALONE = {"tensor_parallel_size": 1, "enable_sleep_mode": False}


def hide(name):
    """From the reader of vLLM's source, in this process and those that it forks."""
    defines = Source.defines
    Source.defines = lambda source, text: not text.endswith(name) and defines(source, text)


def is_version(version, answers):
    return models.gap("dense", version, models.PROMPTS[0], *answers[0]) < models.ROUNDING


@pytest.mark.parametrize(
    ("alter", "parts"),
    [
        (lambda: hide("restore_layer_refs"), ["has no", "sanitize.restore_layer_refs", "from 0.24.0 to"]),
        (lambda: os.environ.update(VLLM_PLUGINS=""), ["hasn't loaded changeover's plugin", "VLLM_PLUGINS"]),
    ],
    ids=["without a hook", "without the plugin"],
)
def test_connect_names_the_cause(checkpoint, alter, parts):
    folder = checkpoint("dense", 1)

    def use(_):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        alter()
        with engines.llm(folder, **ALONE) as llm:
            with fails(*parts):
                changeover.connect(models.model("dense", 2), llm)
            return engines.answers(llm)

    assert is_version(1, run(Side(use))[0][0])


@pytest.mark.needs("vllm.model_executor.model_loader.weight_utils:finalize_model_weights")
def test_a_newer_release_runs_with_one_warning_and_its_death_is_noticed(checkpoint, tmp_path):
    """It also lacks what only draft models need."""
    folder, record = checkpoint("dense", 0), tmp_path / "vllm-0.99.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0.99.0\n")

    def use(_):
        sys.path.insert(0, str(tmp_path))
        hide("Worker.get_draft_model")
        logging.getLogger("changeover").addHandler(heard := BufferingHandler(100))
        with engines.llm(folder, **ALONE) as llm:
            changeover.connect(models.model("dense", 2), llm).close()
            with changeover.connect(models.model("dense", 1), llm) as link:
                link.sync()
                answers = engines.answers(llm)
                os.kill(engines.probe(llm, "probe_pid")[0], 9)
                with fails("vLLM"):
                    link.sync()
        return answers, [one.getMessage() for one in heard.buffer if "newer" in one.getMessage()]

    answers, (warning,) = run(Side(use))[0][0]
    assert is_version(1, answers) and "vLLM 0.99.0 is newer than" in warning


def test_a_server_without_its_routes_for_weights(checkpoint):
    off = {"VLLM_SERVER_DEV_MODE": "0"}
    with engines.server(checkpoint("dense", 1), environment=off, tensor_parallel_size=1) as server:
        with fails("VLLM_SERVER_DEV_MODE=1"):
            changeover.connect(models.model("dense", 2), server.url)
        assert is_version(1, engines.answers(server))
