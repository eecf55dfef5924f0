"""Real SGLang engines on a CPU, in this process or as servers, behind one small interface."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from importlib import metadata, util
from pathlib import Path

import httpx
from packaging.version import Version

from tests.lanes.drafts import TOKENS
from tests.lanes.sweep.architectures import ARCHITECTURES, build
from tests.support.ports import free_port
from tests.support.processes import context, preload

IN_CPU_LANE = "SGLANG_USE_CPU_ENGINE" in os.environ  # and not on a GPU, nor in another lane's environment
if IN_CPU_LANE:
    preload("tests.lanes.sglang.serve")
RELEASE = Version(metadata.version("sglang") if util.find_spec("sglang") else "0.5.23")
# From 1.0 on, a server has no routes for weights unless it has this key.
ADMIN = {"admin_api_key": os.environ.setdefault("CHANGEOVER_API_KEY", "admin")} if RELEASE.major else {}

CONFINED = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
OPTIONS = {
    "device": "cpu", "attention_backend": "torch_native", "max_total_tokens": 8192,
    "disable_overlap_schedule": True, "grammar_backend": "none", "sleep_on_idle": True, "host": "127.0.0.1",
    "skip_tokenizer_init": True, "skip_server_warmup": True, "enable_memory_saver": True, "tp_size": 2,
    "log_level": "error", "mem_fraction_static": 0.8,
}  # fmt: skip
SPECULATION = {
    "speculative_algorithm": "EAGLE", "speculative_num_steps": 1, "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 2,
}  # fmt: skip
PROMPTS = [[5, 17, 99, 3, 41, 8], [200, 7, 7, 120], list(range(10, 50))]
SETTINGS = {
    "qwen3": {"max_position_embeddings": 4096},
    "qwen3_moe": {},
    "glm4_moe": {},
    "deepseek_v3": {"moe_layer_freq": 1},
}


def tiny(model_type, version, **settings):
    return build(model_type, ARCHITECTURES[model_type] | SETTINGS[model_type] | settings, version)


def saved(model, folder):
    model.save_pretrained(folder)
    return str(folder)


def request(prompt, tokens=8, **more):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, **more}


def essence(output):
    """Each token with its log-probability."""
    return [(token, logprob) for logprob, token, _ in output["meta_info"]["output_token_logprobs"]]


def outputs(engine):
    """One request at a time, so that the batch's shape can't change the rounding."""
    return [essence(engine.generate(**request(prompt))) for prompt in PROMPTS]


def drafted(engine):
    """The tokens for each prompt, and how many of them were accepted from the draft."""
    found = [engine.generate(**request(prompt, TOKENS, return_logprob=False)) for prompt in PROMPTS]
    accepted = sum(one["meta_info"].get("spec_num_correct_drafts", 0) for one in found)
    return [one["output_ids"] for one in found], accepted


@contextmanager
def in_process(folder, **options):
    from tests.lanes.sglang import serve

    handler = signal.getsignal(signal.SIGTERM)  # an Engine leaves its own behind, which ends nothing
    try:
        with serve.engine(model_path=folder, **OPTIONS | options) as engine:
            yield engine
    finally:
        signal.signal(signal.SIGTERM, handler)


def probe(engine, function, **arguments):
    """What a function of standins/probes.py returns on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        engine.collective_rpc("probe", function=function, arguments=json.dumps(arguments | {"into": folder}))
        return [json.loads(path.read_text()) for path in sorted(Path(folder).iterdir())]


class _Forked:
    """As much of `Popen` as a `Server` uses."""

    def __init__(self, arguments, environment):
        self._process = context.Process(target=self._main, args=(arguments, environment))
        self._process.start()
        self.pid, self.wait = self._process.pid, self._process.join

    @staticmethod
    def _main(arguments, environment):
        from tests.lanes.sglang.serve import serve

        os.setsid()
        serve(arguments, environment)

    def poll(self):
        return self._process.exitcode


class Server:
    def __init__(self, folder, environment=None, **options):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        options = OPTIONS | ADMIN | options
        key = options.get("api_key", options.get("admin_api_key"))
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        arguments = ["--model-path", folder, "--port", str(port)]
        for name, value in options.items():
            flag = "--" + name.replace("_", "-")
            arguments += [] if value is False else [flag] if value is True else [flag, str(value)]
        environment = CONFINED | dict(os.environ) | (environment or {})
        if IN_CPU_LANE:
            self._process = _Forked(arguments, environment)
        else:
            main = "tests.lanes.sglang.serve" if options["device"] == "cpu" else "sglang.launch_server"
            command = [sys.executable, "-m", main, *arguments]
            self._process = subprocess.Popen(command, env=environment, start_new_session=True)

    def __enter__(self):
        deadline = time.monotonic() + 240
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                httpx.get(f"{self.url}/model_info", trust_env=False)
                return self
            time.sleep(0.2)
        self.__exit__()
        raise AssertionError("the server didn't start")

    def __exit__(self, *exception):
        with suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGKILL)  # it may not lead its group yet
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def post(self, path, **body):
        return httpx.post(self.url + path, json=body, headers=self._headers, timeout=120, trust_env=False)

    def generate(self, **body):
        response = self.post("/generate", **body)
        if response.status_code != 200:
            raise RuntimeError(f"{response.status_code}: {response.text}")
        return response.json()
