"""The Triton kernel and the host's path, each against torch's copy_ and a checksum in plain Python.

Without a GPU the kernel runs in Triton's interpreter, on the same tables.
"""

import numpy as np
import pytest
import torch

from changeover.kernels import native
from changeover.kernels.program import check_bounds, checksummer, copier, summing_copier
from changeover.layout.records import View, region_of
from changeover.plan.copies import Copy
from changeover.plan.stream import packing
from tests.support.checksums import ON_GPU, TRITON, reference
from tests.support.processes import fails

EVERYWHERE = pytest.mark.parametrize("place", [TRITON, "host", "torch"], indirect=True)
PAIRS = [(name, name) for name in ("uint8", "bfloat16", "float32", "int64", "complex128")]
PAIRS += [("float32", "float16"), ("float16", "float32"), ("float64", "float32"), ("int64", "int16")]
PAIRS += [("float32", "bfloat16"), ("bfloat16", "float16"), ("float16", "bfloat16")]

# rows, columns, then the source's and the target's (offset, row stride, column stride)
GEOMETRIES = {
    "flat": (1, 40_016, (0, 0, 1), (16, 0, 1)),
    "rows": (70, 96, (32, 160, 1), (0, 112, 1)),
    "ragged": (7, 1001, (3, 1003, 1), (1, 1001, 1)),
    "misaligned": (1, 64, (1, 0, 1), (0, 0, 1)),
    "transposed": (100, 70, (5, 1, 130), (2, 75, 1)),
    "transposed, ragged": (40, 67, (5, 1, 130), (2, 75, 1)),
    "stepped": (33, 17, (0, 100, 3), (7, 40, 2)),
    "broadcast": (5, 32, (0, 0, 1), (0, 32, 1)),
    "one": (1, 1, (9, 0, 1), (4, 0, 1)),
}


def addresses(tensors):
    return np.array([tensor.data_ptr() for tensor in tensors], dtype=np.int64)


def case(device, source_type, target_type, shift=0):
    sources, targets, expected, copies, matrices = [], [], [], [], []
    for number, (rows, columns, (at, *along), (to, *steps)) in enumerate(GEOMETRIES.values()):
        noise = torch.rand(41_000) * 250 - 100 * (source_type != "uint8")
        if target_type == "bfloat16" and not ON_GPU:  # the interpreter truncates, where a GPU rounds
            noise = noise.round()
        sources.append(
            (noise * (1 << 40 if source_type == "int64" else 1)).to(device, getattr(torch, source_type))[
                shift:
            ]
        )
        targets.append(torch.full((41_000,), 7, dtype=getattr(torch, target_type), device=device))
        expected.append(targets[-1].clone())
        matrices.append(expected[-1].as_strided((rows, columns), steps, to))
        matrices[-1].copy_(sources[-1].as_strided((rows, columns), along, at + shift))
        source, target = (
            View(number, source_type, at, tuple(along)),
            View(number, target_type, to, tuple(steps)),
        )
        copies.append(Copy(("t",), rows, columns, source, target))
    return sources, targets, expected, copies, matrices


def checksum_of(matrix):
    """And whether it is suspected of a value that isn't finite."""
    view = region_of(matrix, 0).view
    program = checksummer(matrix.device, [Copy(("t",), *matrix.shape, view, view)], read_back=True)
    program.bind(*[np.array([matrix.untyped_storage().data_ptr()])] * 2)
    program.run(0)
    return program.checksums().item(), program.suspects == [0]


@EVERYWHERE
@pytest.mark.parametrize(("source_type", "target_type"), PAIRS)
def test_copies_and_checksums(place, source_type, target_type):
    sources, targets, expected, copies, matrices = case(place, source_type, target_type)
    program = copier(place, [copies[:3], [], copies[3:]])
    program.bind(addresses(sources), addresses(targets))
    program.run(0)
    assert all(target.eq(7).all() for target in targets[3:]), "a batch ran another's copies"
    program.run(1)
    program.run(2)
    assert [name for name, a, b in zip(GEOMETRIES, targets, expected, strict=True) if not a.equal(b)] == []

    for summer, reads in (
        (checksummer(place, copies, read_back=False), sources),
        (checksummer(place, copies, read_back=True), targets),
        (summing_copier(place, copies), sources),
    ):
        summer.bind(addresses(reads), addresses(targets))
        summer.run(0)
        summer.run(0)
        assert summer.checksums().tolist() == [reference(matrix) for matrix in matrices]
    for target in targets:
        target.fill_(7)
    summer.run(0)
    assert all(map(torch.equal, targets, expected))


@EVERYWHERE
@pytest.mark.parametrize("types", [("uint8", "uint8"), ("float32", "bfloat16"), ("int64", "int64")])
def test_checksums_are_taken_in_parts_while_a_ring_is_filled(place, types):
    sources, _, _, copies, matrices = case(place, *types)
    slot, stream = 20_016, b""
    ring, rounds = torch.zeros(2 * slot, dtype=torch.uint8, device=place), len(packing(copies, slot, 0))
    program = summing_copier(place, copies, lambda whole: list(packing(whole, slot, 0).values()))
    program.bind(addresses(sources), addresses([ring]))
    for round_ in range(rounds):
        program.run(round_)
        stream += ring.view(2, slot)[round_ % 2].cpu().numpy().tobytes()
    assert program.checksums().tolist() == [reference(matrix) for matrix in matrices]
    assert all(m.flatten().clone().cpu().view(torch.uint8).numpy().tobytes() in stream for m in matrices[:-1])


@EVERYWHERE
def test_a_program_follows_its_buffers_to_other_addresses_and_alignments(place):
    program = None
    for shift in (0, 0, 1):
        sources, targets, expected, copies, _ = case(place, "float32", "float32", shift)
        program = program or copier(place, [copies])
        program.bind(addresses(sources), addresses(targets))
        program.run(0)
        assert all(map(torch.equal, targets, expected))


@pytest.mark.parametrize("place", [*([TRITON] if ON_GPU else []), "host"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_structured_faults_change_the_checksum(place, dtype):
    n = 2048
    positive, identity = torch.rand(n, n, dtype=dtype, device=place), torch.eye(n, dtype=dtype, device=place)
    ones, steps = torch.ones_like(positive), torch.tensor([1, -1, -1, 1], dtype=dtype, device=place) / 64
    signs = [torch.where(torch.arange(n, device=place) % k == k - 1, -1, 1) for k in (2, 4, 64)]
    matrices = [ones, -ones, 0 * ones, 2 * ones, ones + steps.repeat(n // 4), ones - steps.repeat(n // 4)]
    matrices += [identity, identity.flip(0), identity.roll(2, 1), identity.roll(n // 2, 0)]
    matrices += [positive, -positive, positive.T, positive.flip(0), positive.flip(1), positive / 2]
    matrices += [positive.roll(n // 2, 0), positive.roll(n // 2, 1), *(positive * sign for sign in signs)]
    sums = [checksum_of(matrix.contiguous())[0] for matrix in matrices]
    assert len(set(sums)) == len(sums)
    assert sums[10] == reference(positive), "every device must agree with the host"


def test_no_two_flipped_bits_in_constant_data_cancel():
    words, places = torch.zeros(1, 8, dtype=torch.int32), [(k, b) for k in range(8) for b in range(32)]
    sums = {checksum_of(words)[0]}
    for one in places:
        for two in (p for p in places if p[0] > one[0] and p[1] == one[1]):
            flipped = words.clone()
            flipped.numpy().view(np.uint32)[0, [one[0], two[0]]] = 1 << one[1]
            sums.add(checksum_of(flipped)[0])
    assert len(sums) == 1 + 32 * 28


@EVERYWHERE
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_values_that_are_not_finite_are_noticed_in_the_same_pass(place, dtype):
    dtype = getattr(torch, dtype)
    for shape, form in (
        ((2, 9600), lambda t: t),
        ((2, 160), lambda t: t[:, 32:]),
        ((3, 7), lambda t: t[:, 1:]),
        ((17, 20), torch.t),
    ):
        largest = torch.full(shape, torch.finfo(dtype).max, device=place)
        assert not checksum_of(form(largest.to(dtype)))[1] and not checksum_of(form((-largest).to(dtype)))[1]
        for column, value in enumerate([torch.nan] * 4 if "fn" in str(dtype) else [torch.nan, -torch.inf], 1):
            values = largest.clone()
            values[-1, -column] = value
            assert checksum_of(form(values.to(dtype)))[1]


def test_the_host_rounds_every_float_as_torch_does():
    source = (torch.arange(1 << 16)[:, None] << 16 | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001])).int()
    source, target = source.view(torch.float32), torch.zeros(source.shape, dtype=torch.bfloat16)
    views = (View(0, name, 0, (0, 1)) for name in ("float32", "bfloat16"))
    program = copier(source.device, [[Copy(("t",), 1, source.numel(), *views)]])
    program.bind(addresses([source]), addresses([target]))
    program.run(0)
    torch.testing.assert_close(target, source.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_a_missing_compiler_is_named(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setenv("CC", "no-such-compiler")
        assert native.host_kernel.__wrapped__() is None
    assert "no-such-compiler" in caplog.text and not list((tmp_path / "changeover").iterdir())
    assert native.host_kernel.__wrapped__() is not None


def test_the_hosts_threads_share_large_copies(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    source, target = torch.randn(3001, 1500), torch.zeros(3001, 1501)
    copy = Copy(("t",), 3001, 1499, View(0, "float32", 1, (1500, 1)), View(0, "float32", 0, (1501, 1)))
    program = copier(torch.device("cpu"), [[copy]])
    program.bind(addresses([source]), addresses([target]))
    program.run(0)
    assert target.equal(torch.nn.functional.pad(source[:, 1:], (0, 2)))


@pytest.mark.parametrize("place", ["host", "torch"], indirect=True)
@pytest.mark.parametrize("shape", [(1, 9_000_001), (9001, 1001), (3, 3_000_001)])
def test_the_hosts_checksum_across_its_chunks_and_threads(place, monkeypatch, shape):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    matrix = torch.randint(256, shape, dtype=torch.uint8)
    assert checksum_of(matrix)[0] == reference(matrix)


@pytest.mark.parametrize(
    "view",
    [
        View(0, "float32", 1, (4, 1)),
        View(0, "float32", -1, (4, 1)),
        View(0, "float32", 8, (-4, 1)),
        View(1, "float32", 0, (4, 1)),
    ],
)
def test_a_copy_that_leaves_its_buffer_is_refused(view):
    fitting = View(0, "float32", 0, (4, 1))
    check_bounds([Copy(("w",), 3, 4, fitting, fitting)], "source", [48])
    with fails("w reaches outside"):
        check_bounds([Copy(("w",), 3, 4, view, fitting)], "source", [48])
