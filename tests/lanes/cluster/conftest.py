import pytest

from tests.support.hosts import Cluster


@pytest.fixture
def cluster():
    with Cluster(3) as made:
        yield made
