"""A peer that has been let in sends nonsense. Memory is capped, and so is time."""

import contextlib
import faulthandler
import os
import random
import re
import resource
import socket
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import changeover
from changeover.cli.layouts import parse_layout
from changeover.cli.plan.units import quantity
from changeover.control import event_loop
from changeover.control.address import split
from changeover.engines.base.messages import decode_answers, decode_command
from changeover.layout.records import Layout, Piece, Spec, View
from changeover.plan.manifest import MAX_PIECES, MAX_TENSORS, Manifest
from tests.support.processes import Side, fails, run
from tests.support.weights import Tensors, assert_same, checkpoint, step

SPEC = {"a": (40, 24), "b": (5,)}
NONSENSE = [-1, 0, 1, 3, 2**31, 2**40, 2**63 - 1, "", "int8", "x" * 999, None, [], {}, b"\xff" * 7, 0.5]
CASES = int(os.environ.get("FUZZ_CASES", 25))


def cap_memory():
    mapped = int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (2 << 30),) * 2)


@contextlib.contextmanager
def altered(change):
    """`change` may alter each message, as plain data, on its way out."""
    encode = event_loop.encode

    def tampered(message):
        plain = msgspec.msgpack.decode(encode(message))
        if plain["type"] not in ("Heartbeat", "Failed", "Bye"):
            change(plain)
        return msgspec.msgpack.encode(plain)

    event_loop.encode = tampered
    try:
        yield
    finally:
        event_loop.encode = encode


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def attempt(address, route, change):
    """The errors of one sync, and whether it left the engine broken."""
    model, errors = Tensors(checkpoint(SPEC, 0)), []
    sender = changeover.Sender(checkpoint(SPEC, 1), address, timeout=0.4, route=route, staging_bytes=2048)
    with sender, changeover.Receiver(model, address, timeout=0.4) as receiver, ThreadPoolExecutor(2) as pool:
        with altered(change):
            for future in [pool.submit(receiver.receive), pool.submit(sender.send)]:
                if (error := future.exception(60)) is not None:
                    assert isinstance(error, changeover.ChangeoverError), repr(error)
                    errors.append(str(error))
        if not receiver.broken:
            assert_same(model, checkpoint(SPEC, 0 if receiver.version is None else 1))
        return errors, receiver.broken


@pytest.mark.parametrize("route", ["direct", "staged", "network"])
def test_any_one_field_of_any_message_may_be_nonsense(address, route):
    def fuzz(rank):
        cap_memory()
        kinds, refused = [], 0
        # The first syncs of a process can be slower than this short timeout.
        assert any(not attempt(address, route, lambda m: kinds.append(m["type"]))[0] for _ in range(9))
        for seed in range(CASES):
            faulthandler.dump_traceback_later(60, exit=True)
            rng = random.Random(seed)
            due = [rng.choice(sorted(set(kinds)))]

            def change(plain, rng=rng, due=due):
                if due == [plain["type"]]:
                    container, key = rng.choice(list(slots(plain)))
                    container[key], due[0] = rng.choice(NONSENSE), None

            try:
                refused += bool(attempt(address, route, change)[0])
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
        assert refused > CASES // 2
        model = Tensors(checkpoint(SPEC, 0))
        with (
            changeover.Sender(checkpoint(SPEC, 1), address) as sender,
            changeover.Receiver(model, address) as ours,
        ):
            step(sender, ours)
        assert_same(model, checkpoint(SPEC, 1))

    run(Side(fuzz), timeout=240 + 2 * CASES)


def far_offset(plain):
    if plain["type"] == "Pull":
        plain["lanes"][0][1][0][3][2] = 1 << 40


def far_buffer(plain):
    if plain["type"] == "SharedBuffers":
        plain["buffers"] = {buffer: [segment, 1 << 40] for buffer, (segment, _) in plain["buffers"].items()}


def in_catalogue(change):
    def repack(plain):
        if plain["type"] == "Plan":
            change(*(catalogue := msgspec.msgpack.decode(zlib.decompress(plain["catalogue"])))[:2])
            plain["catalogue"] = zlib.compress(msgspec.msgpack.encode(catalogue))

    repack.__name__ = change.__name__
    return repack


@in_catalogue
def huge_shape(tensors, rules):
    tensors["a"][0] = [1 << 31, 1 << 31]


@in_catalogue
def stray_shard(tensors, rules):
    rules["a"][0][1][0] = [-5, 1 << 50, 1]


@in_catalogue
def endless_rule(tensors, rules):
    rules["a"][0][4] = 2 * [[1 << 20, [1, 0, 0, 0, 0]]]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (far_offset, "reaches outside"),
        (far_buffer, "reaches outside"),
        (huge_shape, "limits"),
        (stray_shard, "lies outside"),
        (endless_rule, "shards, and the limit"),
    ],
)
def test_what_is_out_of_range_is_refused_before_any_write(address, change, words):
    errors, broken = attempt(address, "direct", change)
    assert len(errors) == 2 and all(words in error for error in errors) and not broken, errors


@pytest.mark.parametrize("route", ["staged", "network"])
def test_a_copy_that_the_trainer_misheard_is_not_committed(address, route):
    """It is within bounds, and the trainer's checksum agrees with what it sends."""

    def misheard(plain):
        if plain["type"] == "Pull":
            plain["lanes"][0][1][0][3][3] = [0, 0]

    errors, broken = attempt(address, route, misheard)
    assert len(errors) == 2 and all("checksum of a" in error for error in errors) and broken, errors


def test_a_sync_in_which_everyone_waits_ends(address):
    errors, _ = attempt(
        address, "staged", lambda plain: plain["type"] == "Drained" and plain.update(round=999)
    )
    assert len(errors) == 2 and all("waiting for each other" in error for error in errors), errors


def test_too_many_tensors_or_shards_are_refused_at_once():
    spec, piece = Spec((1,), "int8"), Piece("w", ((0, 1, 1),), View(0, "int8", 0, (1,)))
    with fails("tensors, and the limit is"):
        Manifest.of([Layout(dict.fromkeys(range(MAX_TENSORS + 1), spec), [])])
    with fails("shards, and the limit is"):
        Manifest.of([Layout({"w": spec}, [piece] * (MAX_PIECES // 1024 + 1))] * 1024)


def frames(body):
    return struct.pack("<IQ", len(body), 0) + body


DEEP = b"\x82\xa4type\xa4Plan\xa5other" + b"\x91" * 1_000_000 + b"\xc0"
LONG = b"\x82\xa4type\xa8Transfer\xa6absent\xdd\xff\xff\xff\xff"


def heard(data):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        link = event_loop.EventLoop(1).add(ours, "a peer")
        for start in range(0, len(data), 4096):
            theirs.sendall(data[start : start + 4096])
            link.read()
        return link


@pytest.mark.parametrize("body", [DEEP, LONG], ids=["a million levels", "four billion items"])
def test_deep_or_long_messages_end_the_link(body):
    def listen(rank):
        cap_memory()
        assert "no changeover message" in heard(frames(body)).gone

    run(Side(listen))


@settings(max_examples=300, deadline=None)
@given(st.binary(max_size=60), st.text("tcp:/[]=,.0123456789eGBbis-fsdp \x00\ufeffé", max_size=24))
def test_parsers_give_a_result_or_our_error(data, text):
    link = heard(frames(data))
    assert link.gone or link.inbox or link.said_bye or link.ready
    assert decode_answers(text) is None
    for parse in (
        lambda: decode_command(text),
        lambda: split("tcp://" + text, 1),
        lambda: parse_layout("fsdp:dp=" + text, {"fsdp": ["dp"]}, "--trainer"),
        lambda: quantity("--network", text, rate=True),
    ):
        with contextlib.suppress(changeover.ChangeoverError):
            assert parse()
