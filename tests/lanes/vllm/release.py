"""What the installed release of vLLM can do. The tests find out by importing, where the package reads."""

from pkgutil import resolve_name

import pytest

MLA = pytest.mark.needs("vllm.v1.attention.backends.mla.cpu_mla")


def has(name):
    try:
        return bool(resolve_name(name))
    except (ImportError, AttributeError):
        return False
