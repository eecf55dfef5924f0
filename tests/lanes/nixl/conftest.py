import pytest

from tests.support.hosts import Cluster
from tests.support.processes import preload

preload("nixl")


@pytest.fixture
def cluster():
    with Cluster(3) as made:
        yield made


@pytest.fixture
def route():
    return "nixl"
