"""`engines` is imported late, because it prepares its process for a CPU, and test_gpu.py runs without it."""

import multiprocessing
from functools import cache, partial

import pytest

import changeover
from tests.lanes.vllm import models
from tests.lanes.vllm.release import has
from tests.support import processes  # noqa: F401  (it sets a list of its own, which ours must follow)

multiprocessing.set_forkserver_preload(
    [
        "tests.lanes.vllm.engines",
        "vllm.entrypoints.cli.serve",
        "torch.distributed.fsdp",
        "changeover.sync.link",
    ]
)


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "needs(name): of vLLM's, without which the release can't do it on a CPU"
    )


def pytest_collection_modifyitems(config, items):
    unfit = [one for one in items if not all(has(*mark.args) for mark in one.iter_markers("needs"))]
    items[:] = [item for item in items if item not in unfit]
    config.hook.pytest_deselected(items=unfit)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(kind, version) is a folder."""
    return partial(models.checkpoint, tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="session")
def fresh(checkpoint):
    """fresh(kind, version) is what an engine answers that was started on those weights and never synced."""
    from tests.lanes.vllm import engines

    @cache
    def answers(kind, version):
        with engines.llm(checkpoint(kind, version), enable_sleep_mode=False) as engine:
            return engines.answers(engine)

    return answers


@pytest.fixture(scope="session")
def expected(fresh):
    """The answers of the shared server's model, by version."""
    return {version: fresh("moe", version) for version in (1, 2)}


@pytest.fixture(scope="session")
def shared_server(checkpoint, expected):
    from tests.lanes.vllm import engines

    flags = ["--enable-prompt-tokens-details", '--weight-transfer-config={"backend": "changeover"}']
    with engines.server(checkpoint("moe", 0), *flags, max_model_len=models.ENDLESS + 100) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Qwen3-MoE at TP2, serving the weights of version 1, whatever the last test did to it."""
    with changeover.connect(models.model("moe", 1), shared_server.url, in_flight="abort") as link:
        link.sync()
    shared_server.post("/wake_up").raise_for_status()
    return shared_server


@pytest.fixture
def trainer():
    """For the shared server. It has the weights of version 2."""
    return models.model("moe", 2)
