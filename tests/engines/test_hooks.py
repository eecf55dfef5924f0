"""Judging a release by its source. Python's own view of the same package is the reference."""

import importlib
import sys
import zipfile
from operator import attrgetter

import pytest
from packaging.version import Version

from changeover.engines.base.hooks import Hooks, Release
from changeover.engines.base.source import Source
from tests.support.processes import fails

FILES = {
    "__init__.py": "from .core import Loop as Renamed\n",
    "mixins/__init__.py": "from ..mixins.pausing import Pausing\n",
    "mixins/pausing.py": (
        "class Pausing:\n"
        "    limit: int = 3\n"
        "    def pause(self, mode, *, clear=True):\n"
        "        self.paused, self.since = True, 0\n"
    ),
    "core.py": (
        "from typing import Generic, TypeVar\n"
        "from motor.mixins import Pausing\n"
        "try:\n    CACHE = {}\nexcept ImportError:\n    pass\n"
        "class Loop(Pausing, Generic[TypeVar('T')]):\n"
        "    def __init__(self, other=None):\n"
        "        self.queue: list = []\n"
        "        local = 1\n"
        "        if other:\n            other.foreign = self.only_read\n"
    ),
    "kernels.py": "import a_library_that_is_absent\ndef launch(): ...\n",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(version):
        for name, text in FILES.items():
            (path := tmp_path / "motor" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        (info := tmp_path / f"motor-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: motor\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
        return Hooks("motor", "Motor", oldest="1.2", newest="1.4.1")

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] == "motor"]:
        del sys.modules[name]


def test_the_source_of_a_folder_or_a_wheel_agrees_with_a_live_instance(install, tmp_path):
    install("1.3")
    with zipfile.ZipFile(tmp_path / "motor.whl", "w") as wheel:
        for name, text in FILES.items():
            wheel.writestr(f"motor/{name}", text)
    loop = importlib.import_module("motor").Renamed()
    loop.pause("keep")
    names = ["queue", "limit", "pause", "paused", "since", "local", "foreign", "only_read", "resume"]
    for source in (Source(tmp_path), Source(zipfile.Path(tmp_path / "motor.whl"))):
        assert [source.defines(f"motor:Renamed.{name}") for name in names] == [
            hasattr(loop, n) for n in names
        ]
        assert source.defines("motor.core:CACHE") and source.defines("motor.core:Loop.pause(mode, clear)")
        for absent in ("motor.core:Loop.pause(wait)", "motor.gone:Loop", "motor.core:Loop.queue.append"):
            assert not source.defines(absent)


def test_the_first_spelling_that_a_release_has_is_used(install):
    hooks = install("1.3+cpu")
    waiting = hooks.need("motor.core:Loop.waiting", "motor.core:Loop.queue")
    loop = hooks.need("motor.engine:Loop", "motor.core:Loop").get()()
    assert waiting.of(loop) is attrgetter("queue")(loop)
    assert hooks.misfit() is None and hooks.warning(hooks.installed) is None


def test_a_newer_release_runs_with_a_warning_if_it_has_everything(install, monkeypatch):
    hooks = install("2.0")
    hooks.members("motor.core:Loop", "pause paused")
    hooks.require()
    assert "Motor 2.0 is newer than 1.4.1" in hooks.warning(hooks.installed)
    monkeypatch.setenv("CHANGEOVER_UNCHECKED_ENGINE", "1")
    assert hooks.warning(hooks.installed) is None


def test_all_that_is_missing_is_named_even_if_unchecked(install, monkeypatch):
    monkeypatch.setenv("CHANGEOVER_UNCHECKED_ENGINE", "1")
    hooks = install("2.0")
    hooks.members("motor.core:Loop", "pause resume stopped")
    with fails("Motor 2.0 has no motor.core.Loop.resume, motor.core.Loop.stopped,", "from 1.2 to 1.4.1"):
        hooks.require()


@pytest.mark.parametrize("unchecked", ["", "1"])
def test_an_older_release_runs_only_if_asked(install, monkeypatch, unchecked):
    monkeypatch.setenv("CHANGEOVER_UNCHECKED_ENGINE", unchecked)
    reason = install("1.1.9").misfit()
    assert reason is None if unchecked else "older than 1.2" in reason


def test_a_feature_that_lacks_its_helper_is_the_only_thing_refused(install):
    hooks = install("1.3")
    hooks.need("motor.core:Loop.draft", feature="draft models")
    hooks.require()
    with fails("has no motor.core.Loop.draft", "for draft models"):
        hooks.require("draft models")


@pytest.mark.parametrize(("version", "due"), [("1.2", 0), ("1.3.post1", 1), ("1.9", 1), ("2.0rc1", 0)])
def test_a_name_that_came_and_went_is_needed_only_in_between(install, tmp_path, version, due):
    hooks = install("1.3")
    assert not hooks.need("motor.core:Loop.session", since="1.3", until="2.0")
    assert len(list(hooks.problems(Release(Version(version), Source(tmp_path))))) == due


def test_an_import_error_stays_an_import_error(install):
    hooks = install("1.3")
    launch = hooks.need("motor.kernels:launch")
    hooks.require()
    with pytest.raises(ImportError, match="a_library_that_is_absent"):
        launch.get()
