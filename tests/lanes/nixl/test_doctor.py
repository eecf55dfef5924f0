"""The doctor's trial of the real package."""

import pytest

from changeover.cli.doctor import gpus, nixl


def test_it_passes_here(device):
    cards = [gpu.uuid for gpu in gpus.visible_gpus()] if device == "cuda" else []
    findings = list(nixl.check(cards, 120))
    assert [(one.level, "was exact" in one.text) for one in findings] == (1 + bool(cards)) * [("ok", True)]


@pytest.mark.long
def test_a_device_that_does_not_exist_is_a_warning(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "absent0")
    (finding,) = nixl.check([], 120)
    assert finding.level == "warning" and "UCX_NET_DEVICES" in finding.text
