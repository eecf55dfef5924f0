"""A release that lacks a hook. tests/engines/test_hooks.py has the other ways in which one may differ."""

import os
import shutil
import subprocess
import sys
from importlib import util
from pathlib import Path

SCRIPT = """
from sglang.srt.managers.io_struct import RpcReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.plugins import load_plugins

before = [Scheduler.process_input_requests]  # SGLang would rebind a plain name too
load_plugins()
assert Scheduler.process_input_requests is before[0]
print(Scheduler.handle_rpc_request(None, RpcReqInput(method="changeover:{}")).message)
"""


def test_a_release_that_lacks_an_attribute_is_left_alone_and_says_which(tmp_path):
    copy = tmp_path / "sglang"
    shutil.copytree(Path(util.find_spec("sglang").origin).parent, copy, copy_function=os.symlink)
    text = (file := copy / "srt/managers/scheduler.py").read_text()
    file.unlink()
    file.write_text(text.replace("tp_cpu_group", "pending"))
    said = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, cwd=tmp_path, timeout=200)
    assert "has no sglang.srt.managers.scheduler.Scheduler.tp_cpu_group, which" in said


def test_the_client_of_a_server_imports_no_sglang():
    script = (
        "import sys, changeover.engines.sglang.client, changeover.engines.dispatch\n"
        "assert 'sglang' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
