"""A patch's bytes."""

import math
import random
import struct
import warnings

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from changeover import VerificationError
from changeover.deltas import coding
from changeover.deltas.coding import Changes
from changeover.deltas.page import decode, encode
from changeover.deltas.steps import finished
from changeover.memory.devices import Devices
from tests.support.checksums import TRITON
from tests.support.deltas import INTEGERS, read_patch

CPU = torch.device("cpu")
SEEDED = {
    "deadline": None,
    "derandomize": True,
    "suppress_health_check": [HealthCheck.function_scoped_fixture],
}
WITH_A_LONG_TRITON = pytest.mark.parametrize(
    "place", ["host", pytest.param("triton", marks=[*TRITON.marks, pytest.mark.long])], indirect=True
)


@st.composite
def changes(draw):
    unit, elements = (
        draw(st.sampled_from([1, 2, 4, 8])),
        draw(st.sampled_from([1, 9, 300, 1 << 20, 2**31 - 1])),
    )
    limit = 1 << 8 * unit - 1
    move = st.sampled_from([1, -1, 127, -128]) | st.integers(-limit, limit - 1)
    found = draw(st.dictionaries(st.integers(0, elements - 1), move, min_size=1, max_size=60))
    return elements, unit, sorted(found), [found[position] for position in sorted(found)]


def coded(unit, positions, moves, device="cpu"):
    pairs = (positions, torch.int32), (moves, INTEGERS[unit])
    found = Changes(*(torch.as_tensor(x, dtype=dtype, device=device) for x, dtype in pairs))
    return finished(encode(found), lambda: Devices([found.moves.device]).wait(20))


@WITH_A_LONG_TRITON
@settings(**SEEDED, max_examples=150)
@given(changes())
def test_a_patch_is_as_the_manual_says_and_decodes_to_itself(place, case):
    elements, unit, positions, moves = case
    data = coded(unit, positions, moves, place)
    assert read_patch(data) == (positions, moves)
    assert [part.tolist() for part in decode(data, elements, unit, place)] == [positions, moves]


@pytest.mark.parametrize(
    ("count", "elements"), [(1024, 1024), (2049, 9000), (3000, 1 << 21), (1500, 2**31 - 1)]
)
def test_so_is_a_patch_of_several_blocks(place, count, elements):
    rng = random.Random(count)
    positions = sorted(rng.sample(range(elements), count))
    moves = rng.choices([1, -1, 0, 5, -128, 128, -30_000], k=count)
    data = coded(2, positions, moves, place)
    assert read_patch(data) == (positions, moves)
    assert [part.tolist() for part in decode(data, elements, 2, place)] == [positions, moves]


def test_the_bytes_of_a_patch_never_change(place):
    data = bytes.fromhex("04000000 01000000 01000000 0600 0200 e803 fb 0c 1d 62 b3 87")
    assert coded(2, [3, 7, 24, 300], [1, -1, -5, 1000], place) == data


@pytest.mark.parametrize("density", [0.0001, 0.002, 0.01, 0.2])
def test_a_change_of_one_ulp_costs_under_two_bits_more_than_its_entropy(density):
    chance = torch.rand(1 << 23, generator=torch.Generator().manual_seed(0))
    positions = (chance < density).nonzero().flatten()
    size = len(coded(2, positions, positions % 2 * 2 - 1)) - 16
    entropy = 1 - math.log2(density) - (1 - density) / density * math.log2(1 - density)
    assert entropy < 8 * size / len(positions) < entropy + 2


def is_safe(data, elements, unit, device):
    """Whether it was accepted. It is then what the manual says, and within the weights."""
    try:
        positions, moves = (part.tolist() for part in decode(data, elements, unit, device))
    except VerificationError as error:
        assert "a delta is damaged" in str(error)
        with pytest.raises(VerificationError):  # the host's decoder agrees with a GPU's
            coding.decode(data, elements, unit)
        return False
    assert positions == sorted(set(positions)) and 0 <= positions[0] <= positions[-1] < elements
    assert (positions, moves) == read_patch(data)
    return True


@WITH_A_LONG_TRITON
@settings(**SEEDED, max_examples=400)
@given(changes(), st.data())
def test_a_damaged_patch_is_refused_or_stays_within_the_weights(place, case, more):
    elements, unit, positions, moves = case
    data = bytearray(coded(unit, positions, moves, place))
    for _ in range(more.draw(st.integers(1, 3))):
        at, length = more.draw(st.integers(0, len(data))), more.draw(st.integers(0, 4))
        data[at : at + length] = more.draw(
            st.binary(min_size=length, max_size=length) | st.binary(max_size=4)
        )
    is_safe(bytes(data), more.draw(st.sampled_from([elements, max(elements // 2, 1)])), unit, place)


@WITH_A_LONG_TRITON
def test_no_flipped_bit_or_truncation_leads_outside_the_weights(place):
    data = coded(2, range(5, 4000, 197), [(-3) ** (n % 7) for n in range(21)], place)
    assert not any(is_safe(data[:length], 4000, 2, place) for length in range(len(data)))
    number = int.from_bytes(data, "little")
    flipped = [(number ^ 1 << bit).to_bytes(len(data), "little") for bit in range(8 * len(data))]
    assert 0 < sum(is_safe(one, 4000, 2, place) for one in flipped) < len(flipped)


@pytest.mark.parametrize("count", [0, 1 << 24, (1 << 32) - 1])
def test_a_header_can_claim_no_memory_that_the_patch_does_not_have(count):
    assert not is_safe(struct.pack("<IIIHH", count, 0, 0, 6, 2) + b"\xff" * 100, 1 << 30, 2, CPU)


def test_decoding_leaves_the_programs_warnings_alone():
    """Changing the filters, even for a moment, races with other threads and repeats warnings."""
    data = coded(2, [3], [1])
    with warnings.catch_warnings(record=True, action="default") as shown:
        for _ in range(3):
            warnings.warn("once", stacklevel=1)
            decode(data, 8, 2, CPU)
    assert [str(one.message) for one in shown] == ["once"]
