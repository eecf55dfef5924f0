"""The engines stop when this folder's tests end."""

from contextlib import ExitStack

import pytest

import changeover
from tests.lanes.sglang.live.shared import MODELS, Live


@pytest.fixture(scope="package")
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
