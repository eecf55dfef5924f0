"""Engines that hold more than one language model's weights, or hold them differently."""

import os
from importlib import import_module

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import LlavaForConditionalGeneration

import changeover
from tests.lanes.vllm import engines, models
from tests.lanes.vllm.release import has
from tests.support.processes import Side, fails, run
from tests.support.weights import VERSIONS, overwrite

ALONE = {"tensor_parallel_size": 1}
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def elsewhere(function, **environment):
    """In a process of its own, so that its settings reach no other test."""
    return run(Side(lambda _: (os.environ.update(environment), function())[1]))[0][0]


def rollouts(llm, kind, versions=VERSIONS):
    """The report and the answers, at each version."""
    model = models.model(kind, 0)
    with changeover.connect(model, llm, offload=[]) as link:
        for version in versions:
            overwrite(model.state_dict(), models.model(kind, version).state_dict())
            with link.rollout() as report:
                yield report, engines.answers(llm)


def test_weights_that_a_kernel_hides_go_through_vllm_and_are_counted(checkpoint):
    folder = checkpoint("dense", 0)

    def use():
        import_module("vllm._cpu_ops" if has("vllm._cpu_ops") else "vllm._custom_ops")._supports_onednn = True
        with engines.llm(folder) as llm:
            return list(rollouts(llm, "dense"))

    found = elsewhere(use)
    for version, (report, answers) in zip(VERSIONS, found, strict=True):
        # On each of two ranks and in each of two layers: q, k, v, o, gate, up and down.
        assert report.fallback == 2 * 2 * 7
        for prompt, answer in zip(models.PROMPTS, answers, strict=True):
            assert models.gap("dense", version, prompt, *answer) < models.ROUNDING


@pytest.mark.parametrize(
    ("options", "environment"),
    [(ALONE | {"pipeline_parallel_size": 2}, {}), (ALONE | {"enable_lora": True}, IN_PROCESS)],
    ids=["two pipeline stages", "LoRA wrappers, in the trainer's process"],
)
def test_other_arrangements_answer_as_a_fresh_engine_does(checkpoint, options, environment):
    first, last = checkpoint("dense", 0), checkpoint("dense", 2)

    def synced():
        with engines.llm(first, **options) as llm:
            llm.sleep(1)  # as when the trainer needs the room to load
            return [answers for _, answers in rollouts(llm, "dense", (1, 2))][-1]

    def started():
        with engines.llm(last, **options) as llm:
            return engines.answers(llm)

    assert elsewhere(synced, **environment) == elsewhere(started, **environment)


def test_an_engine_that_dropped_its_weights_before_connect_is_refused(checkpoint):
    with engines.llm(checkpoint("dense", 0), **ALONE) as llm:
        llm.sleep(2)
        with fails("level 2 before connect"):
            changeover.connect(models.model("dense", 1), llm)


def test_vllms_own_calls_beside_a_link(checkpoint):
    first, second = checkpoint("dense", 1), checkpoint("dense", 2)

    def serves(llm, version):
        return models.gap("dense", version, models.PROMPTS[0], *engines.answers(llm)[0]) < models.ROUNDING

    def use():
        with engines.llm(first, **ALONE) as llm:
            trainer = models.model("dense", 3)
            with changeover.connect(trainer, llm) as link:
                llm.enqueue([{"prompt_token_ids": [5]}], use_tqdm=False)
                with fails("wait_for_completion"):
                    link.sync()
                llm.wait_for_completion(use_tqdm=False)
                link.sync()
                assert serves(llm, 3)
                with fails("no sleep level 3"):
                    llm.sleep(3)
                llm.sleep(2)
                llm.wake_up()
                with fails("dropped in sleep"):
                    engines.answers(llm)
                llm.collective_rpc("reload_weights", kwargs={"weights_path": second})
                assert serves(llm, 2)
                link.sync()
                assert serves(llm, 3)

    elsewhere(use, **IN_PROCESS)


def register_backend():
    """One of vLLM's kind, as its NCCL backend is, that reads each tensor from a checkpoint."""
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.distributed.weight_transfer.base import WeightTransferEngine

    class FromFiles(WeightTransferEngine):
        def update_weights(self, info):
            saved = models.tensors(info["folder"])
            self.model.load_weights((name, saved[name]) for name in info["names"])

        def unused(self, *args):
            pass

        init_transfer_engine = start_weight_update = finish_weight_update = unused
        receive_weights = trainer_send_weights = shutdown = unused

    WeightTransferEngineFactory.register_engine("files", FromFiles)


@pytest.mark.needs("vllm.v1.worker.gpu_worker:Worker.start_draft_weight_update")
def test_vllms_own_sessions_mend_the_engine_only_by_writing(checkpoint):
    first, second = checkpoint("dense", 1), checkpoint("dense", 2)
    names = list(models.tensors(second))

    def session(llm, *chunks):
        llm.start_weight_update()
        for chunk in chunks:
            llm.update_weights({"update_info": {"names": chunk, "folder": second}})
        llm.finish_weight_update()

    def use():
        register_backend()
        with (
            engines.llm(first, weight_transfer_config={"backend": "files"}, **ALONE) as llm,
            changeover.connect(models.model("dense", 3), llm),
        ):
            for cause in ("broken", "dropped in sleep"):
                if cause == "broken":
                    with fails("no.such.tensor"):
                        session(llm, [*names[:5], "no.such.tensor"])
                else:
                    llm.sleep(2)
                    llm.wake_up()
                for chunks in ([], [[]]):
                    with fails(cause):
                        engines.answers(llm)
                    session(llm, *chunks)
                with fails(cause):
                    engines.answers(llm)
                session(llm, names[:5], names[5:], [])
                assert models.gap("dense", 2, models.PROMPTS[0], *engines.answers(llm)[0]) < models.ROUNDING

    elsewhere(use, **IN_PROCESS)


def test_persistent_buffers_are_synced_and_need_a_source(checkpoint):
    """Gemma 4 scales each layer's output by one."""
    folder, scalar = checkpoint("gemma4", 0), "*.layer_scalar"

    def use():
        model = models.model("gemma4", 1)
        with engines.llm(folder, load_format="dummy", **ALONE) as llm:
            with changeover.connect(model, llm, ignore=scalar) as link, fails("layers.0.layer_scalar"):
                link.sync()
            with fails("layer_scalar", "dummy weights"):
                changeover.connect(model, llm, ignore=scalar, frozen=scalar)
            with changeover.connect(model, llm, offload=[]) as link:
                for version in (1, 2):
                    overwrite(model.state_dict(), models.model("gemma4", version).state_dict())
                    sent = [layer.layer_scalar.item() for layer in model.model.layers]
                    with link.rollout():
                        (held,) = llm.apply_model(
                            lambda m: [one.layer_scalar.item() for one in m.model.layers]
                        )
                        assert held == sent and engines.answers(llm)

    elsewhere(use, **IN_PROCESS)


def test_dummy_scales_of_a_kv_cache_are_refused(checkpoint):
    """A CPU has no quantised KV cache, so the number is set as vLLM's processing would set it."""
    folder = checkpoint("dense", 0)

    def use():
        with engines.llm(folder, load_format="dummy", **ALONE) as llm:
            (attention,) = llm.apply_model(lambda model: model.model.layers[0].self_attn.attn)
            assert attention._k_scale_float == 1
            attention._k_scale_float = 4e-4
            with fails("KV cache are dummy weights"):
                changeover.connect(models.model("dense", 1), llm)

    elsewhere(use, **IN_PROCESS)


def test_a_vision_tower_is_updated_or_frozen(checkpoint):
    image = Image.fromarray(torch.arange(28 * 28 * 3).mul(7).to(torch.uint8).view(28, 28, 3).numpy())
    prompts = [{"prompt": "w5 <image> w6", "multi_modal_data": {"image": image}}]
    options = {"limit_mm_per_prompt": {"image": 1}, "skip_mm_profiling": True}
    old, new = (models.tensors(checkpoint("vision", version)) for version in (1, 2))
    language = {name: tensor for name, tensor in new.items() if "vision_tower" not in name}
    mixed = checkpoint("vision", 3)
    save_file(old | language, f"{mixed}/model.safetensors")

    def started(folder):
        with engines.llm(folder, **options) as llm:
            return engines.answers(llm, prompts)

    expected = started(mixed), started(checkpoint("vision", 2))
    assert expected[0] != expected[1]
    with engines.llm(checkpoint("vision", 1), **options) as llm:
        engines.answers(llm, prompts)  # the image's encoding is now cached
        with changeover.connect(language, llm) as link, fails("vision_tower", "frozen"):
            link.sync()
        with changeover.connect(language, llm, offload=[], frozen="vision_tower.*") as link:
            for _ in range(2):
                with link.rollout():
                    assert engines.answers(llm, prompts) == expected[0]
        with changeover.connect(language, llm, frozen="vision_tower.*") as link, link.rollout():
            assert engines.answers(llm, prompts) == expected[0]
        trainer = LlavaForConditionalGeneration.from_pretrained(checkpoint("vision", 2))
        with changeover.connect(trainer, llm, ignore="*.post_layernorm.*") as link:
            link.sync()
        assert engines.answers(llm, prompts) == expected[1]
