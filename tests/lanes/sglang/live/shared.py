"""One Engine and one server, which every test in this folder shares."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
from packaging.version import Version

import changeover
from tests.lanes.sglang.engines import (
    RELEASE,
    Server,
    essence,
    in_process,
    outputs,
    request,
    saved,
    tiny,
)

MODELS = [tiny("qwen3", version) for version in (0, 1)]
SESSIONS = Version("0.5.21") <= RELEASE
"""Whether SGLang's own updates have a begin and an end."""
PREFIX = [3 + i % 200 for i in range(256)]


class Live:
    """`fresh[v]` is what an engine that started on version v gave."""

    def __init__(self, stack, folder):
        self.folders = [saved(model, folder / str(version)) for version, model in enumerate(MODELS)]
        starting = Server(self.folders[1], disable_overlap_schedule=False)  # the default on a GPU
        stack.push(starting)
        self.engine = stack.enter_context(in_process(self.folders[0]))
        self.server = starting.__enter__()
        self.url = self.server.url
        self.fresh = [outputs(self.engine), outputs(self.server)]
        self.after_prefix = [essence(one.generate(**request(PREFIX))) for one in (self.engine, self.server)]


def sync(version, engine, **options):
    with changeover.connect(MODELS[version], engine, **options) as link:
        return link.sync()


@contextmanager
def session(engine):
    assert not SESSIONS or engine.begin_weight_update()[0]
    yield
    assert not SESSIONS or engine.end_weight_update()[0]


def stock_update(engine, weights):
    with session(engine):
        return engine.update_weights_from_tensor(list(weights.items()))


class InFlight:
    """Seven requests that are running when this has been made. The last may be one that never ends."""

    def __init__(self, live, tokens, last):
        self._live, self._pool, self._begun = live, ThreadPoolExecutor(8), set()
        self.futures = [self._pool.submit(self._stream, i, last if i == 6 else tokens) for i in range(7)]
        deadline = time.monotonic() + 60
        while len(self._begun) < 7:
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def _stream(self, index, tokens):
        body = request([index + 3] * 5, tokens, stream=True, return_logprob=False)
        with httpx.stream(
            "POST", f"{self._live.url}/generate", json=body, timeout=200, trust_env=False
        ) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    self._begun.add(index)
                    last = line
        return json.loads(last.removeprefix("data: "))["meta_info"]

    def ends(self, count=7):
        """How each ended, and the versions that generated it."""
        infos = [future.result(200) for future in self.futures[:count]]
        return [(info["finish_reason"]["type"], _versions(info)) for info in infos]


def _versions(info):
    return [span["version"] for span in info["weight_versions"]]


def by(*versions):
    return list(map(str, versions))
