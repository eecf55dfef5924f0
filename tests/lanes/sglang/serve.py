"""`python -m sglang.launch_server`, except that its workers are forked.

Each would spend longer importing than a test spends with it. Engines in the tests' own processes, and servers
on a GPU, spawn theirs as usual.
"""

import multiprocessing
import runpy

if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
