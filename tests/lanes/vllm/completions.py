"""Asking a vLLM server for tokens. It imports no vLLM, whose CPU worker would replace parts of torch.cuda."""

import time

import httpx

TOKENS = 8


def request(prompt, tokens=TOKENS, **more):
    return {
        "prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": 0, "ignore_eos": True,
        "return_token_ids": True, **more,
    }  # fmt: skip


def answer_in(response):
    assert response.status_code == 200, response.text
    choice = response.json()["choices"][0]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_up(client):
    try:
        return client.get("/health").status_code == 200
    except httpx.TransportError:
        return False


def ask_server(server, name, prompt):
    """As `tests.lanes.adapters` asks."""
    response = server.post("/v1/completions", json=request(prompt, **{"model": name} if name else {}))
    tokens, logprobs = answer_in(response)
    return tokens, logprobs, (response.json()["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
