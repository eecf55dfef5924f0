"""A release that we haven't checked, or that lacks a hook, is left alone and says so to whoever connects."""

import subprocess
import sys

import pytest

SCRIPT = """
import sglang
from sglang.srt.managers.io_struct import RpcReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.plugins import load_plugins

{change}
intake = Scheduler.process_input_requests
load_plugins()
assert Scheduler.process_input_requests is intake
print(Scheduler.handle_rpc_request(None, RpcReqInput(method="changeover:{{}}")).message)
"""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("sglang.__version__ = '0.9.0'", "checked with SGLang 0.5.23, and this is 0.9.0"),
        ("del Scheduler.flush_cache", "has no sglang.srt.managers.scheduler.Scheduler.flush_cache"),
    ],
)
def test_the_plugin_stays_idle_and_says_why(change, message):
    command = [sys.executable, "-c", SCRIPT.format(change=change)]
    assert message in subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_client_of_a_server_imports_no_sglang():
    script = (
        "import sys, changeover.engines.sglang.client, changeover.engines.dispatch\n"
        "assert 'sglang' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
