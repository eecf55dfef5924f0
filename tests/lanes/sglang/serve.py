"""SGLang for a CPU, imported once, with its workers forked.

Each process would otherwise spend longer importing than a test spends with it. The programs of
test_programs.py, verl's jobs, and servers on a GPU spawn theirs as usual.
"""

import multiprocessing
import os
import runpy
import sys
from contextlib import contextmanager, suppress
from unittest.mock import patch

import psutil
import sglang.srt.entrypoints.http_server
import sglang.srt.models.registry
from sglang.srt.utils import kill_process_tree


@contextmanager
def _forking():
    multiprocessing.set_start_method("fork", force=True)
    with patch("multiprocessing.set_start_method"):
        yield


def serve(arguments, environment):
    """`python -m sglang.launch_server`."""
    os.environ.update(environment)
    sys.argv[1:] = arguments
    with _forking():
        runpy.run_module("sglang.launch_server", run_name="__main__")


@contextmanager
def engine(**options):
    """Its workers inherit this process's state, so start it before any process group."""
    others = set(psutil.Process().children())
    with _forking():
        started = sglang.Engine(**options)
    workers = set(psutil.Process().children()) - others
    try:
        yield started
    finally:
        with patch("sglang.srt.entrypoints.engine.kill_process_tree"):  # it would end the fork server too
            started.shutdown()
        # A worker that saw its peer die would signal this process, which SGLang would then kill.
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                for process in (worker, *worker.children(recursive=True)):
                    process.suspend()
        for worker in workers:
            kill_process_tree(worker.pid)


if __name__ == "__main__":
    serve(sys.argv[1:], {})
