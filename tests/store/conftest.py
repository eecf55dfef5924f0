import pytest


@pytest.fixture
def store(tmp_path):
    """The store lane runs some of the same tests with an S3 server's address."""
    return f"file://{tmp_path}/run"
