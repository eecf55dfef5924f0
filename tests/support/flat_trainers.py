"""What FSDP1 and DeepSpeed are both tested with. Expected values are whole tensors that never met changeover.

A `kind` is a class like `Trainer`, which wraps a model in a way that its seed chooses.
"""

import os
import random
import tempfile
from contextlib import contextmanager

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import changeover
from changeover.memory.chunk import chunk_at
from tests.engines.tiny_checkpoints import PROMPTS, VOCABULARY, random_model, serves
from tests.support.formats import dyadic
from tests.support.memory import saves
from tests.support.processes import Side, run
from tests.support.weights import VERSIONS, Tensors, assert_same, poison, snapshot


class Trainer:
    model: nn.Module
    sent: nn.Module
    """What the user gives to a Sender."""
    optimizer = None
    is_sharded = keeps_strides = can_run = stays_on_device = True
    engine_dtypes = (torch.float32, torch.bfloat16)

    def tensors(self):
        """This rank's parameters and optimizer state, where the trainer keeps them."""

    def whole(self, *, write):
        """A context in which the trainer's own code has gathered every parameter."""

    def step(self, loss):
        """A backward pass and, unless gradients are being accumulated, an update."""

    def parameters(self):
        """Inside `whole`, under the names that they had before the model was wrapped."""
        wrappers = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "module")
        named = self.model.named_parameters(remove_duplicate=False)
        return {".".join(part for part in name.split(".") if part not in wrappers): p for name, p in named}

    @torch.no_grad()
    def load(self, model):
        with self.whole(write=True):
            ours = self.parameters()
            for name, parameter in model.named_parameters():
                ours[name].copy_(parameter)

    def gathered(self):
        with self.whole(write=False):
            return {name: p.detach().cpu().clone() for name, p in self.parameters().items()}


def is_layer(module):
    return type(module).__name__.endswith(("DecoderLayer", "Block"))


class Block(nn.Module):
    """A tree of parameters of any shapes, some tied and some not contiguous. A forward pass uses all."""

    def __init__(self, rng, depth, strided):
        super().__init__()
        for number in range(rng.randint(1, 3)):
            shape = [rng.choice([1, 2, 3, 5, 8, 13]) for _ in range(rng.randint(1, 4))]
            order = rng.sample(range(len(shape)), len(shape) if strided and rng.random() < 0.3 else 0)
            tensor = torch.randn(shape).permute(order or tuple(range(len(shape))))
            self.register_parameter(f"w{number}", nn.Parameter(tensor))
        if rng.random() < 0.3:
            self.tied = self.w0
        if rng.random() < 0.3:
            self.register_buffer("counts", torch.arange(rng.randint(1, 5)))
        self.names = list(self._parameters)
        self.blocks = nn.ModuleList(
            Block(rng, depth - 1, strided) for _ in range(depth and rng.randint(0, 3))
        )

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x + sum(getattr(self, name).float().square().mean() for name in self.names)


def random_tree(seed, version, strided):
    torch.manual_seed(1000 * seed + version)
    return Block(random.Random(seed), 2, strided)


def with_checkpointing(model, rng):
    for blocks in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
        for number in range(len(blocks)):
            if rng.random() < 0.3:
                blocks[number] = checkpoint_wrapper(blocks[number])
    return model


def language_model(seed, version):
    """Dense, MoE or MLA, and for odd seeds with adapters: on the fused experts too, if it has them."""
    kind = ("dense", "moe", "mla")[seed // 2 % 3]
    model = random_model(kind, 0 if seed % 2 else version)
    if seed % 2 == 0:
        return model
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"] if kind != "dense" else None
    config = LoraConfig(r=2, lora_alpha=4, target_modules=["o_proj", "v_proj"], target_parameters=experts)
    model, generator = get_peft_model(model, config), torch.Generator().manual_seed(version)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = dyadic(parameter.shape, generator)
    return model


def published(model):
    """The checkpoint that PEFT's own merge and transformers' own export give."""
    model = model.merge_and_unload() if hasattr(model, "peft_config") else model
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tensors = {name: t.clone() for name, t in load_file(f"{folder}/model.safetensors").items()}
    if model.config.tie_word_embeddings:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    return tensors


def collectives():
    """How many this rank has started, as the process groups themselves count them."""
    backends = {g._get_backend(d) for g in dist.distributed_c10d._world.pg_map for d in g._device_types}
    return sum(backend._get_sequence_number_for_group() for backend in backends)


@contextmanager
def gathering_only(model):
    """In the block, the only collectives are all-reduces that are no larger than the model's adapters."""
    real, sizes, before = dist.all_reduce, [], collectives()
    dist.all_reduce = lambda tensor, *more, **named: (
        sizes.append(tensor.nbytes),
        real(tensor, *more, **named),
    )[1]
    try:
        yield
    finally:
        dist.all_reduce = real
    assert collectives() - before == len(sizes)
    assert sum(sizes) <= sum(4 * (p.numel() + 7) for name, p in model.named_parameters() if "lora_" in name)


def syncs_exactly(address, kind, ranks, seeds, device, *, language):
    """For each seed: three versions, with a pass through the model before some, into a poisoned engine."""

    def build(seed, version):
        return language_model(seed, version) if language else random_tree(seed, version, kind.keeps_strides)

    def train(rank):
        for seed in seeds:
            rng = random.Random(seed)
            adapted, captured = language and seed % 2, seed % 4 == 2
            trainer = kind(with_checkpointing(build(seed, 0), rng), device, rng, exact=adapted)
            inputs = torch.tensor(PROMPTS[:1], device=device) if language else torch.ones((), device=device)
            direct = "direct" if trainer.stays_on_device or device == "cpu" else None
            route, planned = rng.choice([direct, "staged", None]), []
            with changeover.Sender(trainer.sent, f"{address}{seed}", route=route) as sender:
                for version in VERSIONS:
                    before, whole = collectives(), build(seed, version)
                    trainer.load(whole)
                    assert collectives() > before or not trainer.is_sharded  # so the count can be trusted
                    if rng.random() < 0.7 and trainer.can_run:
                        with torch.no_grad():
                            trainer.model(inputs)
                    with gathering_only(whole):
                        report = sender.send(wait=False).result(120) if captured else sender.send()
                        planned.append(report.planned)
                    yield version
            # As with any trainer, a second plan leaves out what adapters freeze, or narrows a capture.
            assert planned == [True, (adapted or captured) and planned[1], False], (seed, trainer, planned)

    def serve(rank):
        for seed in seeds:
            rng, found = random.Random(seed), []
            wanted = [build(seed, version) for version in VERSIONS]
            wanted = [published(model) if language else model.state_dict() for model in wanted]
            dtype = torch.float32 if language and seed % 2 else rng.choice(kind.engine_dtypes)
            wanted = [{n: t.to(dtype) if t.is_floating_point() else t for n, t in w.items()} for w in wanted]
            module = Tensors({name: t.to(device).contiguous().clone() for name, t in wanted[0].items()})
            with changeover.Receiver(module, f"{address}{seed}", timeout=120) as receiver:
                for expected in wanted:
                    poison(module)
                    assert receiver.receive().fallback == 0
                    found.append(snapshot(module.state_dict()))
                    assert_same(found[-1], expected)
            yield len(found)

    sent, (received,) = run(
        Side(lambda r: list(train(r)), ranks), Side(lambda r: list(serve(r)), grouped=False)
    )
    assert len(sent[0]) == sum(received) == 3 * len(seeds)


def trains_alike_with_hand_overs(folder, make, device, architecture, leave_free=None, ranks=2, steps=4):
    """`make(model, trained)` gives a Trainer. An actor, a critic and a reference train with a hand-over
    before each backward pass, and again without. Returns, by rank, what was copied, in actors' sizes."""

    def train(rank):
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True, warn_only=True)
        engine = changeover.LocalEngine(folder, device=device, kv_cache_bytes=1 << 22) if rank == 0 else None
        whole, results, shares = random_model(architecture), [], []
        for handing_over in (True, False):
            actor, critic, reference = (make(random_model(architecture, n).train(), n < 3) for n in (1, 2, 3))
            if handing_over:
                options = {
                    "offload": [reference.model, critic.model, critic.optimizer],
                    "leave_free": leave_free,
                }
                link = changeover.connect(actor.model, engine, optimizer=actor.optimizer, **options)
            for step in range(steps):
                generator = torch.Generator().manual_seed(10 * step + rank)
                ids = torch.randint(VOCABULARY, (2, 12), generator=generator).to(device)
                whole.load_state_dict(actor.gathered())
                with torch.no_grad():
                    logits = reference.model(ids).logits + actor.model(ids).logits
                if handing_over:
                    with saves() as copied, link.rollout() as report:
                        assert engine is None or serves(engine, whole)
                        assert all(
                            map(is_asleep, [*actor.tensors(), *critic.tensors(), *reference.tensors()])
                        )
                    assert report.planned == (step == 0)
                    shares.append(sum(copied) * ranks / (4 * whole.num_parameters()))
                for trainer in (actor, critic):
                    trainer.step(trainer.model(ids, labels=ids).loss)
            assert (whole.lm_head.weight - random_model(architecture, 1).lm_head.weight).abs().max() > 0.005
            state = dict(enumerate([logits, *actor.tensors(), *critic.tensors()]))
            results.append([snapshot(one) for one in (actor.gathered(), critic.gathered(), state)])
        for pair in zip(*results, strict=True):
            assert_same(*pair)
        return shares

    return run(Side(train, ranks))[0]


def is_asleep(tensor):
    """On the CPU the kernel says so: the tensor is in a file, and not in a memfd."""
    address = tensor.data_ptr()
    if not tensor.numel() or (tensor.is_cpu and torch.cuda.is_initialized()):
        return True
    if tensor.is_cuda:
        return (chunk := chunk_at(address)) is not None and not chunk.awake
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(word, 16) for word in line.split()[0].split("-"))
            if start <= address < end:
                return "(deleted)" in line and "memfd" not in line
    return False
