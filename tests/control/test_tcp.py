"""The control links over TCP, on loopback: the token, what is bound, and what is refused."""

import contextlib
import hmac
import pickle
import select
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import changeover
from tests.support.ports import free_port
from tests.support.processes import fails
from tests.support.weights import Tensors, assert_same, checkpoint, overwrite, step

SPEC = {"a": (64, 64), "b": (5,)}
TOKEN = "sesame, open"


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setenv("CHANGEOVER_TOKEN", TOKEN)
    return free_port()


def pair(port, engine_port=None, **options):
    weights, model = checkpoint(SPEC, 1), Tensors(checkpoint(SPEC, 0))
    sender = changeover.Sender(weights, f"tcp://:{port}", timeout=20, **options)
    return weights, model, sender, changeover.Receiver(model, f"tcp://localhost:{engine_port or port}")


@pytest.mark.parametrize("route", [None, "staged", "network"])
def test_on_one_host_a_tcp_address_takes_every_route(port, route):
    weights, model, sender, receiver = pair(port, route=route)
    with sender, receiver:
        for version in (1, 2, 3):
            overwrite(weights, checkpoint(SPEC, version))
            assert list(step(sender, receiver)[0].routes) == [route or "direct"]
            assert_same(model, checkpoint(SPEC, version))


def test_with_no_host_it_listens_on_loopback_alone_and_only_once(port):
    with changeover.Sender({}, f"tcp://:{port}"):
        local = [line.split()[1] for line in Path("/proc/net/tcp").read_text().splitlines()]
        assert [place for place in local if place.endswith(f":{port:04X}")] == [f"0100007F:{port:04X}"]
        with fails("can't listen", "no other job"):
            changeover.Sender({}, f"tcp://:{port}")


def test_a_wrong_token_is_refused_at_once_and_harms_nobody(port):
    weights, model, sender, receiver = pair(port)
    other = Tensors(checkpoint(SPEC, 0))
    with sender, receiver, ThreadPoolExecutor(1) as pool:
        sent = pool.submit(sender.send)
        with changeover.Receiver(other, f"tcp://:{port}", token="other") as wrong, fails("another token"):
            wrong.receive()
        assert receiver.receive().version == sent.result().version == 1
    assert_same(model, weights)
    assert_same(other, checkpoint(SPEC, 0))


def frame(length, body=b""):
    return struct.pack("<IQ", length, 1) + body


@pytest.mark.parametrize("knows_token", [False, True])
@pytest.mark.parametrize(
    "junk",
    [
        pickle.dumps(list(range(99))),
        frame(2**32 - 1) + bytes(99),
        frame(4097) + bytes(99),
        frame(99, 99 * b"\xc1"),
    ],
    ids=["pickle", "4 GiB", "a long greeting", "no message"],
)
def test_junk_and_oversized_messages_end_the_link(port, junk, knows_token):
    weights, model, sender, receiver = pair(port)
    with sender, receiver, ThreadPoolExecutor(1) as pool:
        sent = pool.submit(sender.send)
        with socket.create_connection(("127.0.0.1", port), timeout=5) as client:
            nonce = client.recv(45, socket.MSG_WAITALL)[-32:]
            proof = bytes(32) + hmac.digest(TOKEN.encode(), b"caller" + nonce + bytes(32), "sha256")
            client.sendall(proof * knows_token + junk)
            assert any(client.recv(32)) == knows_token
            with contextlib.suppress(ConnectionResetError):
                while client.recv(4096):
                    pass
        assert receiver.receive().version == sent.result().version == 1
    assert_same(model, weights)


@contextlib.contextmanager
def serving(handle):
    """A port whose first caller goes to `handle`."""

    def serve():
        with listener.accept()[0] as sock, contextlib.suppress(ConnectionError):
            handle(sock)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        (thread := threading.Thread(target=serve)).start()
        yield listener.getsockname()[1]
        thread.join(20)


def test_a_recording_has_no_token_in_it_and_cannot_be_replayed(port):
    said = {"engine": b"", "trainer": b""}

    def record(engine):
        with socket.create_connection(("127.0.0.1", port)) as trainer:
            while ready := select.select([engine, trainer], [], [], 20)[0]:
                name, other = ("engine", trainer) if ready[0] is engine else ("trainer", engine)
                if not (data := ready[0].recv(1 << 16)):
                    return
                said[name] += data
                other.sendall(data)

    with serving(record) as through:
        _, _, sender, receiver = pair(port, through)
        with receiver:
            assert step(sender, receiver, version=7)[1].version == 7
    assert b"Commit" in said["trainer"] and not any(TOKEN.encode() in words for words in said.values())

    fresh = Tensors(checkpoint(SPEC, 0))
    with serving(lambda sock: (sock.sendall(said["trainer"]), sock.recv(999))) as impostor:
        with changeover.Receiver(fresh, f"tcp://:{impostor}") as receiver, fails("another token"):
            receiver.receive()
        assert (receiver.version, receiver.broken) == (None, False)
    with sender, socket.create_connection(("127.0.0.1", port), timeout=5) as client:
        client.sendall(said["engine"])
        with changeover.Receiver(fresh, f"tcp://:{port}") as receiver:
            assert step(sender, receiver)[0].bytes == 64 * 64 * 4 + 20
        assert client.recv(77, socket.MSG_WAITALL)[45:] == bytes(32)


def test_another_program_at_the_address_is_named(port):
    with serving(lambda sock: (sock.sendall(b"SSH-2.0-" + bytes(60)), sock.recv(999))) as other:
        receiver = changeover.Receiver(Tensors(checkpoint(SPEC, 0)), f"tcp://:{other}")
        with receiver, fails("some other program"):
            receiver.receive()


def test_waiting_for_nobody_ends(port):
    with (
        changeover.Receiver(Tensors({}), f"tcp://:{port}", timeout=0.3) as receiver,
        fails(f":{port}", "no Sender"),
    ):
        receiver.receive()


@pytest.mark.parametrize(
    ("address", "token", "message"),
    [
        ("tcp://127.0.0.1", TOKEN, "tcp://HOST:PORT"),
        ("tcp://127.0.0.1:0", TOKEN, "port from 1"),
        ("tcp://127.0.0.1:70000", TOKEN, "port from 1"),
        ("tcp://127.0.0.1:5/path", TOKEN, "tcp://HOST:PORT"),
        ("http://127.0.0.1:5", TOKEN, "or tcp://HOST:PORT"),
        ("tcp://127.0.0.1:5", "", "needs a token"),
        ("tcp://127.0.0.1:5", b"bytes", "needs a token"),
    ],
)
def test_bad_addresses_and_tokens(address, token, message):
    with fails(message):
        changeover.Receiver(Tensors({}), address, token=token)
