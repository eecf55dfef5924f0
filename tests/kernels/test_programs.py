"""The Triton kernel and the host's path, each against torch's copy_ and a checksum in plain Python.

Without a GPU the kernel runs in Triton's interpreter, on the same tables.
"""

import numpy as np
import pytest
import torch

from changeover.kernels.checksum import weighted
from changeover.kernels.program import check_bounds, checksummer, copier
from changeover.kernels.table import TableProgram
from changeover.kernels.views import ViewProgram
from changeover.layout.records import View
from changeover.plan.copies import Copy
from tests.support.processes import fails

ON_GPU = torch.cuda.is_available()
TRITON = pytest.param(TableProgram, marks=[pytest.mark.gpu] if ON_GPU else [], id="triton")
PAIRS = [(name, name) for name in ("uint8", "bfloat16", "float32", "int64", "complex128")]
PAIRS += [("float32", "float16"), ("float16", "float32"), ("float64", "float32"), ("int64", "int16")]
# The interpreter truncates to bf16, where a GPU rounds.
PAIRS += [("float32", "bfloat16"), ("bfloat16", "float16"), ("float16", "bfloat16")] if ON_GPU else []

# rows, columns, then the source's and the target's (offset, row stride, column stride)
GEOMETRIES = {
    "flat": (1, 40_000, (0, 0, 1), (16, 0, 1)),
    "rows": (70, 96, (32, 160, 1), (0, 112, 1)),
    "ragged": (7, 1001, (3, 1003, 1), (1, 1001, 1)),
    "misaligned": (1, 64, (1, 0, 1), (0, 0, 1)),
    "transposed": (100, 70, (5, 1, 130), (2, 75, 1)),
    "stepped": (33, 17, (0, 100, 3), (7, 40, 2)),
    "broadcast": (5, 32, (0, 0, 1), (0, 32, 1)),
    "one": (1, 1, (9, 0, 1), (4, 0, 1)),
}


def reference_checksum(matrix):
    raw = bytes(matrix.cpu().flatten().clone().as_strided((matrix.numel(),), (1,)).view(torch.uint8).tolist())
    words = (int.from_bytes(raw[k : k + 4], "little") for k in range(0, len(raw), 4))
    return sum(word * (2 * k + 1) for k, word in enumerate(words)) % 2**64


def copying(kind, device, batches):
    return kind(device, batches, True, False) if kind is TableProgram else copier(device, batches)


def addresses(tensors):
    return np.array([tensor.data_ptr() for tensor in tensors], dtype=np.int64)


def case(kind, source_type, target_type, shift=0):
    device = torch.device("cuda:0" if ON_GPU and kind is TableProgram else "cpu")
    sources, targets, expected, copies, matrices = [], [], [], [], []
    for number, (rows, columns, (at, *along), (to, *steps)) in enumerate(GEOMETRIES.values()):
        noise = torch.rand(41_000) * 250 - 100 * (source_type != "uint8")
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
    return device, sources, targets, expected, copies, matrices


@pytest.mark.parametrize("kind", [TRITON, pytest.param(ViewProgram, id="host")])
@pytest.mark.parametrize(("source_type", "target_type"), PAIRS)
def test_copies_and_checksums(kind, source_type, target_type):
    device, sources, targets, expected, copies, matrices = case(kind, source_type, target_type)
    program = copying(kind, device, [copies[:3], [], copies[3:]])
    program.bind(addresses(sources), addresses(targets))
    program.run(0)
    assert all(target.eq(7).all() for target in targets[3:]), "a batch ran another's copies"
    program.run(1)
    program.run(2)
    assert [name for name, a, b in zip(GEOMETRIES, targets, expected, strict=True) if not a.equal(b)] == []

    for read_back in (False, True):
        summer = kind(device, [copies], False, read_back)
        summer.bind(addresses(sources), addresses(targets))
        summer.run(0)
        summer.run(0)
        assert summer.checksums().tolist() == [reference_checksum(matrix) for matrix in matrices]


@pytest.mark.parametrize("kind", [TRITON, pytest.param(ViewProgram, id="host")])
def test_a_program_follows_its_buffers_to_other_addresses_and_alignments(kind):
    program = None
    for shift in (0, 0, 1):
        device, sources, targets, expected, copies, _ = case(kind, "float32", "float32", shift)
        program = program or copying(kind, device, [copies])
        program.bind(addresses(sources), addresses(targets))
        program.run(0)
        assert all(map(torch.equal, targets, expected))


def test_the_hosts_threads_share_large_copies(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    source, target = torch.randn(3001, 1500), torch.zeros(3001, 1501)
    copy = Copy(("t",), 3001, 1499, View(0, "float32", 1, (1500, 1)), View(0, "float32", 0, (1501, 1)))
    program = copier(torch.device("cpu"), [[copy]])
    program.bind(addresses([source]), addresses([target]))
    program.run(0)
    assert target.equal(torch.nn.functional.pad(source[:, 1:], (0, 2)))


@pytest.mark.parametrize("shape", [(1, 700_001), (301, 1001), (3, 300_001)])
def test_the_hosts_checksum_across_its_chunks(shape):
    matrix = torch.randint(256, shape, dtype=torch.uint8)
    view = View(0, "uint8", 0, (shape[1], 1))
    summer = ViewProgram(torch.device("cpu"), [[Copy(("t",), *shape, view, view)]], False, False)
    summer.bind(addresses([matrix]), addresses([matrix]))
    summer.run(0)
    assert summer.checksums().tolist() == [reference_checksum(matrix)]


@pytest.mark.parametrize("position", [0, 1, 4, 6, (1 << 33) + 8])
@pytest.mark.parametrize("shape", [(1, 3), (1, 1 << 15), (1, 70_001), (5, 1024), (5, 1028), (40, 1000)])
@pytest.mark.parametrize("full", [False, True])
def test_the_hosts_share_of_a_checksum_at_any_position(shape, position, full):
    memory = np.random.default_rng(0).integers(255 * full, 256, (shape[0], shape[1] + 5), np.uint8)
    raw = memory[:, 3:-2]
    shares = (byte << 8 * (k % 4) for k, byte in enumerate(raw.ravel().tolist(), position))
    expected = sum(share * (2 * (k // 4) + 1) for k, share in enumerate(shares, position))
    assert weighted(raw, position) % 2**64 == expected % 2**64


@pytest.mark.parametrize("threads", [1, 3])
def test_the_hosts_checksums_of_many_small_copies_among_others(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    shapes = [(1, 8), (16, 24), (3, 7), (1, 384)] * 5 + [(64, 1024)] * 17 + [(65, 1024)]
    memory = torch.empty(70 * 1030, dtype=torch.uint8)
    views = [View(0, "uint8", offset, (columns + 3, 1)) for offset, (_, columns) in enumerate(shapes)]
    copies = [Copy(("t",), *shape, view, view) for shape, view in zip(shapes, views, strict=True)]
    summer = checksummer(torch.device("cpu"), copies, read_back=True)
    summer.bind(addresses([memory]), addresses([memory]))
    for _ in range(2):
        before = memory.random_(256).clone()
        summer.run(0)
        matrices = (before.as_strided((c.rows, c.columns), c.target.strides, c.target.offset) for c in copies)
        assert summer.checksums().tolist() == list(map(reference_checksum, matrices))
        assert memory.equal(before)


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


@pytest.mark.parametrize("threads", [3, 16, 128])
def test_many_threads_take_the_checksum_of_a_large_copy(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    words = torch.randint(-(2**31), 2**31, (9001, 1031), dtype=torch.int32)
    view = View(0, "int32", 0, (1031, 1))
    summer = checksummer(words.device, [Copy(("w",), 9001, 1030, view, view)], read_back=False)
    summer.bind(addresses([words]), addresses([words]))
    summer.run(0)
    values = words[:, :1030].numpy().astype(np.uint32).astype(np.uint64).ravel()
    assert summer.checksums().tolist() == [(values * (2 * np.arange(len(values), dtype=np.uint64) + 1)).sum()]
