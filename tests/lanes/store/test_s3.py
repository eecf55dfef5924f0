"""The store's own tests against S3, and what only a server can show."""

import logging
import os
import signal
import subprocess
import sys
import traceback

import pytest
import torch
from safetensors.torch import load_file

import changeover
from changeover import Receiver, Sender
from tests.store.test_faults import *  # noqa: F403
from tests.store.test_ranks import test_ranks_write_each_byte_once_and_read_only_their_own  # noqa: F401
from tests.store.test_versions import (  # noqa: F401
    test_a_trainer_restarts_and_then_resumes_from_an_earlier_step,
    test_prefetch_apply_and_rollback,
)
from tests.support.ports import free_port
from tests.support.processes import fails
from tests.support.stores import BF16, at_step, engine_for
from tests.support.weights import assert_same, overwrite


@pytest.fixture
def environment(monkeypatch):
    def change(settings):
        for name, value in settings.items():
            monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)

    return change


def test_an_engine_needs_only_to_read_and_large_files_go_in_ranges(store, server, environment):
    spec = {"big": ((6000, 6000), BF16)}
    weights = {"big": torch.arange(6000 * 6000).remainder(251).view(6000, 6000).to(BF16)}
    with Sender(weights, store) as sender:
        sender.send()
    environment(server.environment("reader"))
    with Receiver(engine := engine_for(spec), store) as receiver:
        assert receiver.receive().wire_bytes == 72_000_000
    assert_same(engine, weights)
    with Sender(at_step(1), store) as sender, fails("can't write data/", "AccessDenied", "what they permit"):
        sender.send()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, None),
        ({"AWS_SECRET_ACCESS_KEY": "wrong-hunter2"}, "SignatureDoesNotMatch"),
        ({"AWS_ACCESS_KEY_ID": "HUNTER2"}, "InvalidAccessKeyId"),
        ({"AWS_ACCESS_KEY_ID": "hunter2\nx"}, "list versions"),
        ({"AWS_SESSION_TOKEN": "token-hunter2"}, "can't list"),
        ({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "check this process's AWS credentials"),
        ({"AWS_ENDPOINT_URL": f"http://me:hunter2@127.0.0.1:{free_port()}"}, "list versions"),
    ],
)
def test_credentials_reach_no_log_and_no_error(store, server, environment, caplog, capfd, settings, message):
    environment(settings)
    caplog.set_level(logging.DEBUG)
    said, timeout = [], 1 if message == "list versions" else 60  # the client would retry for longer
    with (
        Sender(at_step(1), store, timeout=timeout) as sender,
        Receiver(engine_for(), store, timeout=timeout) as receiver,
    ):
        for call in (sender.send, receiver.receive):
            try:
                said.append(repr(call()))
                assert message is None
            except changeover.ChangeoverError as error:
                assert message is not None and message in str(error)
                said += traceback.format_exception(error)
    text = "\n".join([*said, caplog.text, *capfd.readouterr()]).lower()
    assert "begins" in text  # a debug line of ours
    assert not [secret for secret in ("hunter2", *server.keys["writer"]) if secret.lower() in text]


def test_a_bucket_that_does_not_exist(store):
    with Sender(at_step(1), "s3://absent-bucket/run") as sender, fails("NoSuchBucket", "create the bucket"):
        sender.send()


def test_a_server_that_stops_answering_and_comes_back(store, server):
    weights, engine = at_step(1), engine_for()
    with Sender(weights, store, delta=True) as sender, Receiver(engine, store) as receiver:
        sender.send(), receiver.receive()
        overwrite(weights, at_step(2))
        os.kill(server.process.pid, signal.SIGSTOP)
        try:
            for end, call in ((sender, sender.send), (receiver, receiver.receive)):
                end._address.timeout = 0.5
                with pytest.raises(changeover.TimedOutError, match="check the store and the network"):
                    call()
                end._address.timeout = 60
        finally:
            os.kill(server.process.pid, signal.SIGCONT)
        assert sender.send().version == receiver.receive().version == 2
    assert_same(engine, at_step(2))


def test_the_export_command(store, tmp_path):
    with Sender(weights := at_step(1), store, delta=True) as sender:
        sender.send(), overwrite(weights, at_step(2)), sender.send()
    command = [sys.executable, "-m", "changeover", "export", store, tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.startswith("Version 2 is in") and "Traceback" not in done.stderr, done.stderr
    assert_same(load_file(tmp_path / "out/model.safetensors"), at_step(2))
