"""The stored format: a sample that must stay readable, and the readers of its manifests, fuzzed."""

import contextlib
import hashlib
import json
import shutil
import struct
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import changeover
from changeover import Receiver
from changeover.store import format as f
from tests.support.fuzzing import JSON
from tests.support.processes import fails
from tests.support.stores import Objects
from tests.support.weights import Tensors, assert_same, poison

SAMPLE = Path(__file__).parent / "sample"
"""Format 1, as first released. Never write it again: a new format gets a sample of its own."""
FUZZED = settings(
    deadline=None,
    derandomize=True,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def sample_weights(version):
    """5 and 7 are full, and 6, 7 and 8 have deltas. Two ranks wrote them, with `up` cut by columns."""
    up = (torch.arange(12 * 20).view(12, 20) % 31 - 15) / 8
    for step in range(5, version):
        up[step, 3] += 2**-7
        up[2, 11 + step] = -100 * step
    embed = (torch.arange(24.0).view(6, 4) / 4).bfloat16()
    return {"embed": embed, "head": embed, "up": up.bfloat16(), "norm": torch.full((4,), version / 3)}


def receive(url):
    with Receiver(engine := poison(Tensors(sample_weights(0))), url, timeout=0.05) as receiver:
        return receiver.receive().version, engine


@pytest.fixture
def objects(store):
    shutil.copytree(SAMPLE, store.removeprefix("file://"))
    return Objects(store)


def test_the_sample_is_as_the_manual_says_and_is_read_exactly(store, objects):
    by_the_manual = dict(objects.versions())
    for version in (8, 7, 6, 5):
        assert_same(by_the_manual[version], sample_weights(version))
        found, engine = receive(store)
        assert found == version
        assert_same(engine, sample_weights(version))
        del objects[objects.names("versions/")[-1]]


def sealed(manifest):
    text = json.dumps(manifest).encode()
    return b'{"format":1,"sha256":"%s","manifest":%s}' % (hashlib.sha256(text).hexdigest().encode(), text)


def blob(data):
    return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


class Forger:
    """It changes the sample's newest version, and makes the hashes agree."""

    def __init__(self, objects):
        self._objects, self._manifests = objects, objects.manifests()[-2:]
        self._layout, self._index = objects.names("layout")[-1], objects.names("index")[-1]
        self._good = zlib.decompress(objects[self._layout]), objects[self._index]

    def originals(self):
        return (
            json.loads(json.dumps(self._manifests[-1])),
            json.loads(self._good[0]),
            bytearray(self._good[1]),
        )

    def write(self, manifest, layout, index, reseal=True):
        packed = layout if isinstance(layout, bytes) else zlib.compress(json.dumps(layout).encode())
        self._objects[self._layout], self._objects[self._index] = packed, index
        own = {"layout": blob(packed), "index": blob(index)}
        self._objects[f.record_path(3)] = sealed(self._manifests[0] | {"layout": blob(packed)})
        self._objects[f.record_path(4)] = sealed(manifest | own if reseal else manifest)


def mutate(value, data):
    """Replace or remove something at any depth."""
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = data.draw(st.sampled_from(keys))
    if isinstance(value[key], dict | list) and value[key] and data.draw(st.integers(0, 7)):
        return mutate(value[key], data)
    if not data.draw(st.integers(0, 7)):
        return value.pop(key)
    numbers = st.integers(0, 24) | st.sampled_from([-1, 1 << 21, 1 << 40, 1 << 63, 1 << 64])
    value[key] = data.draw(numbers | JSON | st.sampled_from(["float32", "int8", "embed", "../x", "0" * 16]))
    return None


@pytest.mark.parametrize("part", ["manifest", "layout", "index"])
@pytest.mark.parametrize("examples", [50, pytest.param(2000, marks=pytest.mark.long)])
def test_a_manifest_with_right_hashes_and_wrong_contents_gives_a_clear_error(store, objects, part, examples):
    forger, outcomes = Forger(objects), set()

    @settings(FUZZED, max_examples=examples)
    @given(st.data())
    def attempt(data):
        manifest, layout, index = forger.originals()
        forger.write(manifest, layout, index)
        if part == "manifest":
            mutate(manifest := objects.manifests()[-1], data)
        elif part == "layout":
            mutate(layout, data)
        else:
            at = data.draw(st.integers(0, len(index)))
            index[at : at + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=4))
        forger.write(manifest, layout, index, reseal=part != "manifest")
        try:
            _, engine = receive(store)
        except changeover.ChangeoverError as error:
            assert type(error) is not changeover.ChangeoverError, "it isn't one that was foreseen"
            outcomes.add("refused")
        else:
            assert_same(engine, sample_weights(8))

    attempt()
    assert outcomes == {"refused"}


@FUZZED
@given(st.data())
def test_any_change_to_a_records_bytes_is_noticed_or_changes_nothing(data):
    good = (SAMPLE / f.record_path(4)).read_bytes()
    at = data.draw(st.integers(0, len(good)))
    changed = (
        good[:at]
        + data.draw(st.binary(max_size=6))
        + good[at + data.draw(st.integers(0, 6) | st.just(999)) :]
    )
    with contextlib.suppress(changeover.VerificationError, changeover.UnsupportedError):
        assert f.decode_record(changed, 4, f.Place("", "")) == f.decode_record(good, 4, f.Place("", ""))


def _overlap(manifest, layout, index):
    first, second = (tile for tile in layout["tiles"] if layout["tensors"][tile[0]]["name"] == "up")
    second[1] = first[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_overlap, "the tiles of up don't hold each of its elements once"),
        (lambda _, layout, __: layout["tensors"][0].update(shape=[1 << 30] * 2), "is damaged"),
        (lambda _, layout, __: layout["tensors"][-1].update(name="\x1b[2J"), "aren't printable"),
        (
            lambda _, layout, __: layout.update(documents={"../config.json": "{}"}),
            "its list of files is wrong",
        ),
        (lambda manifest, _, __: manifest.update(base_id="../../../../etc/x"), "matching regex"),
        (lambda manifest, _, __: manifest.update(parent="0" * 16), "isn't what the delta of version 8"),
        (lambda manifest, _, __: manifest.update(padding=" " * 70000), "over the limit of 64 KiB"),
        (
            lambda _, layout, index: struct.pack_into("<I", index, 8 * len(layout["tiles"]), 1 << 31),
            "too long",
        ),
    ],
)
def test_forgeries_are_named(store, objects, change, message):
    change(*(parts := (forger := Forger(objects)).originals()))
    forger.write(*parts)
    with fails(message):
        receive(store)


def test_a_layout_that_unpacks_without_end_is_cut_off(store, objects, monkeypatch):
    monkeypatch.setattr(f, "MAX_LAYOUT_BYTES", 1 << 20)
    manifest, _, index = (forger := Forger(objects)).originals()
    forger.write(manifest, zlib.compress(b" " * (1 << 22)), index)
    with fails("it unpacks to over"):
        receive(store)


def test_a_later_format_is_refused_by_both_sides(store, objects):
    objects[f.record_path(5)] = b'{"format": 2, "anything": []}'
    before = objects.names()
    with pytest.raises(changeover.UnsupportedError, match=r"has format 2, .* reads format 1"):
        receive(store)
    with changeover.Sender(sample_weights(9), store) as sender, fails("has format 2"):
        sender.send()
    assert objects.names() == before
