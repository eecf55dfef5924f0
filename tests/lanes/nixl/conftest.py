import os

import pytest

from tests.support.hosts import Cluster
from tests.support.processes import preload

os.environ.update(UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="WARN")  # each host of a cluster has its own device
preload("nixl")


@pytest.fixture
def cluster():
    with Cluster(3) as made:
        yield made


@pytest.fixture
def route():
    return "nixl"
