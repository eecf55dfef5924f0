"""Real vLLM engines for the tests, as objects and as servers."""

import json
import multiprocessing
import os
import sys
import threading
from contextlib import contextmanager
from importlib import import_module

import httpx
import psutil
import vllm
import vllm.entrypoints.cli.main
import vllm.v1.worker.cpu_worker

from tests.lanes.vllm.completions import TOKENS, answer_in, is_up, request, until
from tests.lanes.vllm.models import PROMPTS
from tests.lanes.vllm.release import has
from tests.support.ports import free_port

# What each of an engine's processes would otherwise import for itself.
import_module("changeover.engines.vllm.core")
import_module("vllm.model_executor.layers.quantization").get_quantization_config("fp8")

OPTIONS = {
    "tensor_parallel_size": 2,
    "enforce_eager": True,
    "enable_sleep_mode": True,
    "kv_cache_memory_bytes": 32 << 20,
    "gpu_memory_utilization": 0.1,
    "max_model_len": 512,
    "generation_config": "vllm",
    "worker_extension_cls": "tests.lanes.vllm.probes.Probes",
}


@contextmanager
def llm(folder, **options):
    engine = vllm.LLM(folder, use_tqdm_on_load=False, **OPTIONS | options)
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()


def generate(engine, prompt, tokens=TOKENS):
    settings = vllm.SamplingParams(temperature=0, max_tokens=tokens, logprobs=0, ignore_eos=True)
    prompt = {"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt
    return engine.generate(prompt, settings, use_tqdm=False)[0]


def answers(engine, prompts=PROMPTS):
    """Tokens and log-probabilities. One prompt at a time, so that batching can't change the rounding."""
    if isinstance(engine, httpx.Client):
        return [answer_in(engine.post("/v1/completions", json=request(prompt))) for prompt in prompts]
    outputs = [generate(engine, prompt).outputs[0] for prompt in prompts]
    return [
        (list(one.token_ids), [step[t].logprob for t, step in zip(one.token_ids, one.logprobs, strict=True)])
        for one in outputs
    ]


def refusal(server):
    """Why a request has failed. Older servers can't tell the client."""
    response = server.post("/v1/completions", json=request([5]))
    assert response.status_code == (503 if has("vllm.outputs:RequestError") else 500), response.text
    return response.text if response.status_code == 503 else status(server)["refusal"]


def status(engine):
    return probe(engine, "changeover_status")[0]


def version(engine):
    """As vLLM itself gives it, if it can."""
    if not has("vllm:LLM.get_weight_version"):
        return status(engine)["version"]
    if isinstance(engine, httpx.Client):
        return int(engine.get("/weight_info").json()["weight_version"])
    return int(engine.get_weight_version())


class Stream(threading.Thread):
    """A request in flight. It has its first token when the constructor returns."""

    def __init__(self, server, prompt, tokens, **more):
        super().__init__(daemon=True)
        self._server, self._body = server, request(prompt, tokens, stream=True, **more)
        self.prompt, self.tokens, self.logprobs, self.reason, self._wanted = prompt, [], [], None, True
        self.start()
        self.wait_for(1)

    def run(self):
        with self._server.stream("POST", "/v1/completions", json=self._body) as response:
            for line in response.iter_lines():
                if not self._wanted:
                    return
                if line.startswith("data: {"):
                    choice = json.loads(line.removeprefix("data: "))["choices"][0]
                    self.logprobs += (choice["logprobs"] or {}).get("token_logprobs", [])
                    self.tokens += choice["token_ids"] or []
                    self.reason = choice["finish_reason"]

    def wait_for(self, count):
        until(lambda: len(self.tokens) >= count)

    def end(self, hang_up=False):
        self._wanted = not hang_up
        self.join(120)
        assert not self.is_alive()
        return self.reason


def _serve(arguments, environment):
    os.environ.update(environment)
    sys.argv = ["vllm", "serve", *arguments]
    vllm.entrypoints.cli.main.main()


@contextmanager
def server(folder, *flags, environment=None, **options):
    """A client of `vllm serve`."""
    port = free_port()
    arguments = [folder, "--host=127.0.0.1", f"--port={port}", "--uvicorn-log-level=warning", *flags]
    for name, value in (OPTIONS | options).items():
        arguments.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    environment = {"VLLM_SERVER_DEV_MODE": "1"} | (environment or {})
    process = multiprocessing.get_context("forkserver").Process(target=_serve, args=(arguments, environment))
    process.start()
    # The server drops a connection on which it has reported an error.
    url, limits = f"http://127.0.0.1:{port}", httpx.Limits(max_keepalive_connections=0)
    try:
        with httpx.Client(base_url=url, timeout=120, trust_env=False, limits=limits) as client:
            until(lambda: not process.is_alive() or is_up(client), 240)
            assert process.is_alive(), "the server didn't start"
            client.url = url
            yield client
    finally:
        family = psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []
        process.terminate()
        process.join(30)
        process.kill()
        for member in psutil.wait_procs(family, timeout=0)[1]:
            member.kill()


def probe(engine, method, *args):
    """Call one of `Probes` on every worker."""
    if not isinstance(engine, httpx.Client):
        return engine.collective_rpc(method, args=args)
    return (
        engine.post("/collective_rpc", json={"method": method, "args": args})
        .raise_for_status()
        .json()["results"]
    )
