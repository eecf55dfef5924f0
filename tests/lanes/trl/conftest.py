from tests.lanes.vllm.conftest import pytest_configure  # noqa: F401  (its servers, and its marker)
