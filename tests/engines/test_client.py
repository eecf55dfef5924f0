"""The parts that SGLang and vLLM share, around an engine that is one small module in this process."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from torch import nn

from changeover import ChangeoverError, PeerLostError, Sender, TimedOutError, connect
from changeover.background import Background
from changeover.engines.base.client import EngineClient
from changeover.engines.base.http import Server
from changeover.engines.base.messages import LinkConfig, decode_command
from changeover.engines.base.replicas import Replicas
from changeover.engines.dispatch import adapt
from tests.support.toy import Toy


def test_replicas_keep_what_no_sync_rewrites_through_sleep(tmp_path):
    toys = [Toy(), Toy()]
    engine = Replicas([EngineClient(toy, LinkConfig(frozen=("tower.*",))) for toy in toys])
    weights = {"text.weight": torch.zeros(3, 4)}
    with Sender(weights, tmp_path, receivers=engine.attach(str(tmp_path), "e", 20), timeout=20) as sender:
        for version in (1, 2, 3):
            weights["text.weight"].normal_()
            engine.sleep()
            engine.wake_weights()
            engine.sleep()  # a roll-back must not take the ruins for the static state
            engine.wake_weights()
            engine.restore()
            assert "Sync first" in toys[0].own.guard.refusal
            with engine.receiving():
                sender.send()
            engine.wake_cache()
            for toy in toys:
                assert (toy.own.guard.state, toy.own.guard.version) == ("serving", version)
                assert torch.equal(toy.module.text.weight, weights["text.weight"])
                assert torch.equal(toy.module.tower.weight, toy.tower)
                assert toy.module.rotary.tolist() == [0, 1, 2, 3, 4]
                assert toy.module.scales[0].tolist() == [7, 7]
    engine.detach()


def test_a_later_link_cannot_freeze_what_sleep_has_dropped(tmp_path):
    toy = Toy()
    first = EngineClient(toy, LinkConfig())
    first.attach(str(tmp_path), "e", 20)
    first.sleep()
    first.detach()
    with pytest.raises(ChangeoverError, match=r"tower\.weight can't be frozen"):
        EngineClient(toy, LinkConfig(frozen=("tower.*",))).attach(str(tmp_path), "e", 20)


def test_a_tied_tensor_with_one_frozen_name_is_kept(tmp_path):
    toy = Toy()
    toy.module.head = nn.Linear(2, 2, bias=False)
    toy.module.head.weight = toy.module.tower.weight
    with (
        connect({"text.weight": torch.ones(3, 4)}, toy, offload=[], frozen="tower.*") as link,
        link.rollout(),
    ):
        assert torch.equal(toy.module.head.weight, toy.tower)


def test_a_later_link_cannot_freeze_what_a_failed_sync_wrote(tmp_path):
    @contextmanager
    def failing(terms, wrote):
        yield
        raise ChangeoverError("no room to repack")

    toy, weights = Toy(), {"text.weight": torch.ones(3, 4), "tower.weight": torch.ones(2, 2)}
    toy.updating = failing
    with (
        connect(weights, toy) as link,
        pytest.raises(ChangeoverError, match="repack"),
    ):
        link.sync()
    with pytest.raises(ChangeoverError, match=r"tower\.weight can't be frozen"):
        connect(weights, toy, frozen="tower.*")


def test_a_refused_sync_leaves_the_engine_serving(tmp_path):
    toy = Toy()
    engine = EngineClient(toy, LinkConfig())
    engine.attach(str(tmp_path), "e", 20)
    sender = Sender({"text.weight": torch.zeros(3, 4)}, tmp_path, timeout=20)
    with sender, pytest.raises(ChangeoverError, match=r"tower\.weight"), engine.receiving():
        sender.send()
    assert (toy.own.guard.state, toy.own.guard.version) == ("serving", 0)
    engine.detach()


def test_an_engines_warning_is_logged_once(caplog):
    toys = [Toy(), Toy()]
    for toy in toys:
        toy.warning = "Toy 9 is newer than 8"
    for _ in range(2):
        connect({}, toys).close()
    assert caplog.text.count("Toy 9 is newer than 8") == 1


def test_an_engine_that_cannot_see_the_directory_says_so(tmp_path):
    with pytest.raises(ChangeoverError, match="one host"):
        EngineClient(Toy(), LinkConfig()).attach(str(tmp_path / "elsewhere"), "e", 20)


@pytest.mark.parametrize(
    "text",
    [b"\x80\x04.", "", "[]", '{"verb": "fly", "terms": {}}', '{"verb": "sleep", "terms": {}, "protocol": 0}'],
)
def test_bad_commands_are_refused(text):
    with pytest.raises(ChangeoverError, match="command"):
        decode_command(text)


@pytest.mark.parametrize(
    ("engine", "options", "message"),
    [
        (object(), {}, "can't drive a builtins.object"),
        ([], {}, "empty"),
        ("", {}, "isn't a server's address"),
        ("/models/mine", {}, "isn't a server's address"),
        (["http://127.0.0.1:1", "http://127.0.0.1:1/v1/"], {}, "twice"),
        (object(), {"in_flight": "wait"}, "in_flight is 'wait'"),
        (object(), {"keep_cache": "no"}, "keep_cache is 'no'"),
    ],
)
def test_bad_arguments(engine, options, message):
    with pytest.raises(ChangeoverError, match=message):
        adapt(engine, **options)


@contextmanager
def serving(status, body):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200 if self.headers.get("Authorization") == "Bearer key" else status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_servers_that_cannot_be_driven(tmp_path, monkeypatch):
    with serving(404, {}) as url, pytest.raises(ChangeoverError, match="neither SGLang nor vLLM"):
        adapt(url)
    with serving(401, {"is_generation": True}) as url:
        with pytest.raises(ChangeoverError, match="CHANGEOVER_API_KEY"):
            adapt(url)
        monkeypatch.setenv("CHANGEOVER_API_KEY", "key")
        with pytest.raises(ChangeoverError, match="hasn't loaded changeover's plugin"):
            adapt(url).attach(str(tmp_path), "e", 5)
    with socket.socket() as unheard, pytest.raises(ChangeoverError, match="can't be reached"):
        unheard.bind(("127.0.0.1", 0))
        adapt(f"http://127.0.0.1:{unheard.getsockname()[1]}")


def test_a_silent_server_has_the_links_timeout_and_closing_ends_a_wait_for_it():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = Server(url)
        waiting = Background(lambda: server.get("/", None))
        with listener.accept()[0] as accepted:
            accepted.recv(1)
            server.close()
            assert waiting.join(30) and isinstance(waiting.exception(), PeerLostError)
        with pytest.raises(TimedOutError, match=r"in 0.2 s; .* connect\(timeout=...\), which is 0.2 s$"):
            connect({}, url, timeout=0.2)
