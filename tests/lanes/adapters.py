"""What both engines' lanes do with LoRA adapters. `ask(adapter, prompt)` is the engine's own way to generate,
and gives the tokens, their log-probabilities, and how many of the prompt's tokens came from the cache."""

import copy
import re
from contextlib import ExitStack

import peft
import pytest
import torch

import changeover

PROMPT = [3 + 7 * i % 200 for i in range(300)]
ROUNDING = 0.05
CONFIGS = {
    "math": {"r": 8, "lora_alpha": 12, "target_modules": "all-linear"},
    # Parts of fused layers, with ranks and scales that differ, which the engines' own loaders get wrong.
    "code": {
        "r": 4,
        "lora_alpha": 8,
        "target_modules": ["q_proj", "k_proj", "up_proj", "down_proj"],
        "rank_pattern": {"k_proj": 2},
        "alpha_pattern": {"down_proj": 3},
    },
}


def adapted(base, configs=None):
    """A trainer in float32, whose base has the values that a bf16 engine has."""
    (first, settings), *others = (configs or CONFIGS).items()
    model = peft.get_peft_model(copy.deepcopy(base).float(), peft.LoraConfig(**settings), first)
    for name, settings in others:
        model.add_adapter(name, peft.LoraConfig(**settings))
    return model.eval()


def factors(model, name):
    return [one for path, one in model.named_parameters() if f".{name}." in path]


@torch.no_grad()
def train(model, name, version):
    generator = torch.Generator().manual_seed(sum(name.encode()) * 100 + version)
    for factor in factors(model, name):
        factor.copy_(0.15 * torch.randn(factor.shape, generator=generator))


@torch.no_grad()
def gap(model, name, answer, part=slice(None)):
    """How far an answer's log-probabilities are from those of PEFT's forward pass, at the median."""
    tokens, logprobs, _ = answer
    with ExitStack() as stack:
        stack.enter_context(model.disable_adapter()) if name is None else model.set_adapter(name)
        logits = model(torch.tensor([PROMPT + tokens], device=model.device)).logits[0, len(PROMPT) - 1 : -1]
    theirs = logits.log_softmax(-1)[range(len(tokens)), tokens].cpu()
    return (theirs - torch.tensor(logprobs))[part].abs().median().item()


def serves(model, name, ask):
    answer = ask(name, PROMPT)
    assert gap(model, name, answer) < ROUNDING, name
    return answer


def two_adapters_over_three_versions(base, engine, ask, ranks):
    """The engine sleeps between the versions. It has fewer slots than it has models to serve."""
    model, before = adapted(base), {}
    with (
        changeover.connect(model, engine, adapter="math", offload=[]) as math,
        changeover.connect(model, engine, adapter="code") as code,
    ):
        for version in (1, 2, 3):
            old = copy.deepcopy(model)
            for name in CONFIGS:
                train(model, name, version)
                assert version == 1 or gap(model, name, before[name]) > 3 * ROUNDING
            with math.rollout() as report:
                if version > 1:  # it has outlasted the sleep, and so has the base
                    serves(old, "code", ask)
                reports = {"math": report, "code": code.sync(version=10 * version)}
                answers = {name: ask(name, PROMPT) for name in ("math", "code", None)}
                again = {name: ask(name, PROMPT) for name in answers}
            for name, answer in answers.items():
                assert max(gap(model, name, answer), gap(model, name, again[name])) < ROUNDING, name
                assert answer[2] == 0 < again[name][2], name
            assert (reports["math"].version, reports["code"].version) == (version, 10 * version)
            for name, one in reports.items():
                assert one.bytes == 2 * ranks * sum(factor.numel() for factor in factors(model, name))
            before = answers
    with changeover.connect(model, engine, adapter="math") as link:
        link.sync()  # the weights are awake again, and the caller wakes the rest


def each_has_its_own_cache(base, engine, ask):
    model = adapted(base)
    with ExitStack() as stack:
        links = {n: stack.enter_context(changeover.connect(model, engine, adapter=n)) for n in CONFIGS}
        for name, link in links.items():
            train(model, name, 4)
            link.sync()
        for name in ("math", "code", None):
            serves(model, name, ask)
        train(model, "math", 5)
        assert not links["math"].sync().planned
        cached = {name: serves(model, name, ask)[2] for name in ("math", "code", None)}
        assert cached["math"] == 0 and min(cached["code"], cached[None]) >= 256
    with changeover.connect(model, engine, adapter="math", keep_cache=True) as link:
        link.sync()
    assert serves(model, "math", ask)[2] >= 256


def equals_the_engines_own_load(base, engine, ask, load, folder):
    model = adapted(base)
    train(model, "math", 6)
    model.save_pretrained(folder, selected_adapters=["math"])
    load("from-file", str(folder / "math"))
    with changeover.connect(model, engine, adapter="math") as link:
        link.sync()
    assert ask("math", PROMPT) == ask("from-file", PROMPT)
    with pytest.raises(changeover.ChangeoverError, match="another name"):
        changeover.connect(adapted(base, {"one": CONFIGS["math"]}), engine, adapter="from-file")


def mistakes_change_nothing(base, narrower, engine, ask):
    model = adapted(base)
    train(model, "math", 7)
    with changeover.connect(model, engine, adapter="math") as link:
        link.sync()
    for wrong, settings, cause in (
        (base, {"r": 32, "target_modules": ["q_proj"]}, "has rank 32, and the engine's slots hold 8"),
        (base, {"r": 4, "target_modules": ["q_proj", "lm_head"]}, "no slot for the adapter of lm_head"),
        (narrower, {"r": 4, "target_modules": ["up_proj"]}, "start the engine on the trainer's base"),
    ):
        with (
            changeover.connect(adapted(wrong, {"math": settings}), engine, adapter="math") as link,
            pytest.raises(changeover.ChangeoverError, match=re.escape(cause)) as caught,
        ):
            link.sync()
        assert caught.value.engine_serves
    serves(model, "math", ask)


def a_failure_leaves_the_version_before(base, engine, ask, fail):
    """`fail(step)` has the last rank fail once: after the "transfer", or after the "load" into its slot."""
    model, old = adapted(base), adapted(base)
    for one in (model, old):
        train(one, "math", 8)
    with changeover.connect(model, engine, adapter="math") as link:
        link.sync()
        train(model, "math", 9)
        for step in ("transfer", "load"):
            fail(step)
            with pytest.raises(changeover.ChangeoverError, match="went wrong") as caught:
                link.sync()
            assert caught.value.engine_serves
            serves(old, "math", ask)
        link.sync()
        serves(model, "math", ask)


def a_dummy_base_is_sent_first(base, engine, ask):
    """It leaves the KV cache asleep."""
    model = adapted(base)
    train(model, "math", 10)
    with pytest.raises(changeover.MismatchError, match="no base for the adapter"):
        changeover.connect(model, engine, adapter="math")
    with changeover.connect(model, engine) as whole, model.disable_adapter():
        whole.sync()
    with changeover.connect(model, engine, adapter="math") as link:
        link.sync()
    serves(model, "math", ask)
    with changeover.connect(model, engine, offload=[]) as whole:
        for _ in range(2):  # an update may empty the slots, and this link's sleep drops the base
            with model.disable_adapter(), whole.rollout():
                answer = ask("math", PROMPT)
            assert gap(model, "math", answer) < ROUNDING
            with pytest.raises(changeover.MismatchError, match="no base for the adapter"):
                changeover.connect(model, engine, adapter="math")
        with model.disable_adapter():
            whole.sync()


def fail_once(step, slots):
    """In an engine's process. `slots` is its class of ours."""
    from changeover.transports.receive_executor import ReceiveExecutor

    owner, name = (slots, "load") if step == "load" else (ReceiveExecutor, "transfer")
    stock = getattr(owner, name)

    def failing(*arguments, **options):
        setattr(owner, name, stock)
        stock(*arguments, **options)
        raise RuntimeError(f"a {step} went wrong")

    setattr(owner, name, failing)


def from_sharded_trainers(base, url, ask):
    """Two ranks, of FSDP2 and then of FSDP1."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    from tests.support.processes import Side, run

    def trainer(rank):
        for name in CONFIGS:
            train(model := adapted(base), name, 12)
            if name == "math":
                for module in (*model.base_model.model.model.layers, model):
                    fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
            else:
                model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
            with changeover.connect(model, None if rank else url, adapter=name) as link:
                link.sync()

    run(Side(trainer, 2))
    for name in CONFIGS:
        train(model := adapted(base), name, 12)
        serves(model, name, ask)
