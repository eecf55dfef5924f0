"""Engines that were started from checkpoints of compressed-tensors."""

import pytest
import torch

import changeover
from changeover.formats.base import formats
from tests.lanes.rollbacks import check_deltas, check_rollbacks
from tests.lanes.sweep.compressed import Compressed, compress
from tests.lanes.vllm import engines, models
from tests.lanes.vllm.test_setups import ALONE
from tests.support.formats import quantise_rows
from tests.support.processes import fails
from tests.support.weights import Tensors, assert_same, poison, step

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@pytest.mark.short
@pytest.mark.parametrize("name", [name for name in formats() if name[-4:] in DTYPES])
def test_the_bytes_are_those_of_compressed_tensors(address, name):
    """So are those of the reference with which tests/sync/test_row_formats.py checks every sharding."""
    sizes = torch.logspace(-9, 3, 64)[:, None]
    master = torch.randn(64, 384, generator=torch.Generator().manual_seed(0)) * sizes
    master[1], master[40, :128], master[41, :3], master[42] = 0, -0.0, -0.0, torch.arange(384) % 16 - 7.5
    theirs = compress(master.to(DTYPES[name[-4:]]), name)
    theirs.pop("_shape", None)
    assert_same(quantise_rows(master, name), theirs)
    module = poison(Tensors({"w" + end: part.clone() for end, part in theirs.items()}))
    with (
        changeover.Sender({"w": master}, address) as sender,
        changeover.Receiver(module, address, quantize=name) as receiver,
    ):
        step(sender, receiver)
    assert_same(module, {"w" + end: part for end, part in theirs.items()})


def saved(case, version, folder):
    case.model(version).save_pretrained(folder)
    models.text_processor("text").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("int4-g128-bf16", marks=pytest.mark.short),
        pytest.param("fp8-channel-bf16", marks=pytest.mark.long),
    ],
)
def test_a_live_engine_answers_as_a_fresh_one_across_sleeps_rollbacks_and_deltas(name, tmp_path):
    case = Compressed("qwen3_moe", {"moe_intermediate_size": 128}, name=name)
    with engines.llm(saved(case, 0, tmp_path), **ALONE) as llm:

        def observe():
            return engines.answers(llm), engines.probe(llm, "probe_digests")

        fresh, addresses, model = observe(), engines.probe(llm, "probe_addresses"), case.model(0)
        check_rollbacks(llm, case.model, observe)
        check_deltas(llm, case.model, observe)
        with changeover.connect(tmp_path, llm) as link:  # a checkpoint that is quantised already
            link.sync()
        assert observe() == fresh
        with changeover.connect(model, llm, offload=[]) as link:
            for version in (1, 0):
                model.load_state_dict(case.model(version).state_dict())
                with link.rollout() as report:
                    assert (observe() == fresh) == (version == 0)
                    assert engines.probe(llm, "probe_addresses") == addresses
        whole = sum(parameter.nbytes for parameter in model.parameters())
        assert report.bytes < 0.7 * whole and not report.planned


@pytest.mark.long
def test_a_format_that_cannot_be_written_is_refused_by_name(tmp_path):
    case = Compressed("qwen3", name="int4-g256-bf16")
    with engines.llm(saved(case, 0, tmp_path), **ALONE) as llm:
        fresh = engines.answers(llm)
        with (
            changeover.connect(case.model(1), llm) as link,
            fails("compressed-tensors, pack-quantized, int4 by group, groups of 256", "can't write"),
        ):
            link.sync()
        assert engines.answers(llm) == fresh
