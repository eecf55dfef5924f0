"""The hand-over, with real trainers and a real LocalEngine."""

import asyncio
import copy
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import changeover
from changeover.memory import room, tag
from changeover.memory.host_chunk import HostChunk
from changeover.sync import offloader
from tests.engines.tiny_checkpoints import (
    PROMPTS,
    VOCABULARY,
    gap,
    random_model,
    save_checkpoint,
    serves,
)
from tests.support.memory import creations_fail, saves
from tests.support.processes import Side, fails, run
from tests.support.toy import Toy
from tests.support.weights import assert_same, local, snapshot


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_checkpoint("dense", tmp_path_factory.mktemp("dense")))


@pytest.fixture(scope="module")
def engine(folder):
    with changeover.LocalEngine(folder, device="cpu") as engine:
        yield engine


def is_offloaded(model):
    """Offloaded tensors are in a file, and those that are back are in a memfd."""
    address = local(next(model.parameters())).data_ptr()
    for line in open("/proc/self/maps"):  # noqa: SIM115
        start, end = (int(word, 16) for word in line.split()[0].split("-"))
        if start <= address < end:
            return "(deleted)" in line and "memfd" not in line
    raise AssertionError("not mapped")


def learn(model, optimizer, seed):
    ids = torch.randint(VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(seed)).to(model.device)
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def state_of(model, optimizer):
    state = {f"{n} {key}": t for n, entry in enumerate(optimizer.state.values()) for key, t in entry.items()}
    return snapshot(dict(model.named_parameters())) | snapshot(state)


def gathered(model):
    whole = random_model("dense")
    for target, shard in zip(whole.parameters(), model.parameters(), strict=True):
        parts = [local(shard).cpu()] * (dist.get_world_size() if dist.is_initialized() else 1)
        if dist.is_initialized():
            parts = [torch.empty_like(part) for part in parts]
            dist.all_gather(parts, local(shard).cpu())
        target.data = torch.cat(parts).clone()
    return whole


@pytest.mark.parametrize("leave_free", [None, 1], ids=["at once", "in the background"])
@pytest.mark.parametrize("ranks", [1, 2], ids=["plain", "FSDP2"])
def test_training_is_bit_identical_with_a_hand_over_every_step(folder, device, ranks, leave_free):
    def build(seed):
        model = random_model("dense", seed).to(device)
        if ranks > 1:
            mesh, precision = init_device_mesh(device, (ranks,)), MixedPrecisionPolicy(torch.bfloat16)
            for module in [*model.model.layers, model]:
                fully_shard(module, mesh=mesh, mp_policy=precision)
        return model, torch.optim.AdamW(model.parameters(), lr=0.01)

    def train(rank):
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        engine = changeover.LocalEngine(folder, device=device, kv_cache_bytes=1 << 22) if rank == 0 else None
        results = []
        for handing_over in (True, False):
            actor, critic, (reference, _) = build(1), build(2), build(3)
            if handing_over:
                options = {"offload": [reference, *critic], "leave_free": leave_free}
                link = changeover.connect(actor[0], engine, optimizer=actor[1], **options)
            for step in range(5):
                if handing_over:
                    whole = gathered(actor[0])
                    with saves() as copied, link.rollout() as report:
                        assert engine is None or serves(engine, whole)
                    assert (set(report.routes), report.planned) == ({"direct"}, step == 0)
                    # Two models with two moments each, and neither their gradients nor the reference.
                    assert step == 0 or 5.9 < sum(copied) * ranks / (4 * whole.num_parameters()) < 9.5
                with torch.no_grad():
                    logits = reference(torch.tensor(PROMPTS[:1], device=device)).logits
                for pair in (actor, critic):
                    learn(*pair, seed=10 * step + rank)
            results.append([state_of(*actor), state_of(*critic), snapshot({"logits": logits})])
        for pair in zip(*results, strict=True):
            assert_same(*pair)
        return len(results[0][0])

    assert run(Side(train, ranks)) == [[4 * 20] * ranks]


def pretend_free(monkeypatch, link, nbytes):
    """On a device of 2 GiB, with the whole trainer on it."""

    def memory(device):
        return nbytes + sum(c.nbytes for c in link._steps.offloader._chunks() if not c.awake), 1 << 31

    for module in (room, offloader):
        monkeypatch.setattr(module, "memory", memory)
    return lambda: memory(None)[0]


def test_more_leaves_if_the_engine_has_no_room_after_all(monkeypatch, caplog):
    toy = Toy()
    model, critic = copy.deepcopy(toy.module), torch.nn.Linear(1024, 1024)
    with changeover.connect(model, toy, offload=[critic], leave_free=0.5) as link:
        free = pretend_free(monkeypatch, link, 1 << 30)

        def resume(tags):
            if "kv_cache" in tags and free() < (1 << 30) + 1000_000:
                raise changeover.ChangeoverError("no room for the cache")

        toy.resume = resume
        for _ in range(2):
            with link.rollout():
                assert is_offloaded(critic) and toy.module.text.weight.equal(model.text.weight)
    assert caplog.text.count("leave_free seems too small") == 1 and "no room for the cache" in caplog.text


def test_only_what_does_not_fit_leaves_and_what_stays_keeps_its_mapping(engine, monkeypatch):
    model = random_model("dense", 1)
    optimizer, nbytes = torch.optim.AdamW(model.parameters(), lr=0.01), 4 * model.num_parameters()
    learn(model, optimizer, 0)
    monkeypatch.setattr(tag, "CHUNK_BYTES", nbytes // 4)
    lent, descriptor = [], HostChunk.descriptor
    monkeypatch.setattr(HostChunk, "descriptor", lambda chunk: (lent.append(chunk), descriptor(chunk))[1])
    with changeover.connect(model, engine, optimizer=optimizer, leave_free=1 << 30) as link:
        # In models' sizes: what is lacking, whether the weights stay, and whether they are mapped anew.
        steps = [(0, True, True), (1, True, False), (1.5, True, False), (4, False, False), (0, True, True)]
        for step, (lacking, stay, mapped) in enumerate([*steps, (1, True, False)]):
            pretend_free(monkeypatch, link, (1 << 30) - lacking * nbytes)
            learn(model, optimizer, step)
            twin, before = copy.deepcopy(model), state_of(model, optimizer)
            lent.clear()
            with saves() as copied, link.rollout() as report:
                assert serves(engine, twin) and is_offloaded(model) != stay
            assert (report.planned, set(report.routes), bool(lent)) == (step == 0, {"direct"}, mapped)
            assert min(lacking, 3) - 0.2 <= sum(copied) / nbytes <= lacking + 0.5
            assert_same(state_of(model, optimizer), before)


@pytest.mark.parametrize("value", [-0.1, 80, True, "60GB", float("nan")])
def test_leave_free_is_a_share_or_bytes(engine, value):
    with fails("leave_free is", "share of the GPU"):
        changeover.connect(random_model("dense"), engine, offload=[], leave_free=value)
    with fails("leave_free is for a hand-over"):
        changeover.connect(random_model("dense"), engine, leave_free=0.5)


def test_without_optimizer_or_offload_both_sides_stay(engine):
    model = random_model("dense", 4)
    with changeover.connect(model, engine) as link:
        with link.rollout(), link.rollout():
            assert not is_offloaded(model)
        assert serves(engine, model)


def test_an_exception_in_the_block_leaves_the_trainer_usable(engine):
    model = random_model("dense", 5)
    twin = copy.deepcopy(model)
    optimizer, twins = torch.optim.AdamW(model.parameters()), torch.optim.AdamW(twin.parameters())
    with changeover.connect(model, engine, optimizer=optimizer) as link:
        for step in range(2):
            with pytest.raises(KeyError), link.rollout():
                assert is_offloaded(model) and serves(engine, twin)
                raise KeyError
            assert not is_offloaded(model) and engine.state == "asleep"
            learn(model, optimizer, step)
            learn(twin, twins, step)
    assert_same(state_of(model, optimizer), state_of(twin, twins))


def test_an_exception_on_one_rank_reaches_the_others(folder):
    def train(rank):
        model = random_model("dense", 5)
        engine = changeover.LocalEngine(folder, device="cpu") if rank == 0 else None
        with changeover.connect(model, engine, offload=[]) as link:
            expected = fails("rank 0 left the rollout with KeyError") if rank else pytest.raises(KeyError)
            with expected, link.rollout():
                if rank == 0:
                    raise KeyError
            assert not is_offloaded(model)
            with link.rollout():
                assert rank or serves(engine, model)

    run(Side(train, 2))


def test_a_failed_connect_leaves_another_link_alone(engine):
    model = random_model("dense", 6)
    with changeover.connect(model, engine, timeout=10) as link:
        with fails("already has a link"):
            changeover.connect(model, [engine, Toy()])
        with link.rollout():
            assert serves(engine, model)


def test_a_refused_sync_rolls_the_hand_over_back(engine):
    model, critic = random_model("dense", 6), random_model("dense", 7)
    model.value_head = torch.nn.Linear(2, 1)
    with changeover.connect(model, engine, offload=[critic]) as link:
        with fails("value_head"), link.rollout():
            raise AssertionError("entered")
        assert not is_offloaded(model) and not is_offloaded(critic) and engine.state == "asleep"
        del model.value_head
        with link.rollout():
            assert is_offloaded(critic) and serves(engine, model)


def test_the_actor_can_keep_its_parameters(engine):
    model, reward = random_model("dense", 8), random_model("dense", 9)
    optimizer = torch.optim.AdamW(model.parameters())
    offload = [changeover.Offload(model, optimizer, parameters=False), reward]
    with changeover.connect(model, engine, offload=offload) as link, link.rollout():
        assert (is_offloaded(model), is_offloaded(reward), serves(engine, model)) == (False, True, True)
    for options, parts in [
        ({"offload": ["critic"]}, ["holds a str"]),
        ({"optimizer": model}, ["optimizer is"]),
    ]:
        with fails(*parts):
            changeover.connect(model, engine, **options)


def test_a_second_link_offloads_the_same_model_and_closing_brings_it_back(engine):
    model = random_model("dense", 10)
    for _ in range(2):
        with changeover.connect(model, engine, offload=[]) as link, link.rollout():
            assert is_offloaded(model)
            link.close()
            assert not is_offloaded(model) and engine.state == "asleep"


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_trainer_with_no_room_to_come_back_loses_nothing(engine, goes_on):
    model = random_model("dense", 11)
    before = snapshot(model)
    with changeover.connect(model, engine, offload=[]) as link:
        rollout = link.rollout()
        rollout.__enter__()
        with creations_fail("cpu", after=0), fails("no room to wake the offloaded parameters"):
            rollout.__exit__(None, None, None)
        if goes_on:
            with link.rollout():
                assert serves(engine, model)
    assert not is_offloaded(model)
    assert_same(model, before)


def test_leaving_drains_a_request_from_another_thread(engine):
    model, done = random_model("dense", 12), []
    with changeover.connect(model, engine, offload=[]) as link:
        with link.rollout():
            thread = threading.Thread(target=lambda: done.extend(engine.generate(PROMPTS * 200)))
            thread.start()
            while not engine._channel._owing and thread.is_alive():
                time.sleep(0.001)
        thread.join(60)
    assert len(done) == 400 and gap(model, done[::100]).max() < 1e-4


def test_the_event_loop_runs_during_a_hand_over_and_a_cancelled_one_is_undone(engine):
    model = random_model("dense", 13)

    async def main(link):
        async def roll():
            async with link.rollout():
                raise AssertionError("entered")

        (worker,) = engine._workers.pids
        os.kill(worker, signal.SIGSTOP)
        task = asyncio.create_task(roll())
        await asyncio.sleep(0.2)
        with fails("in another call"):
            link.sync()
        task.cancel()
        await asyncio.sleep(0.05)
        os.kill(worker, signal.SIGCONT)
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not is_offloaded(model) and engine.state == "asleep"
        async with link.rollout() as report:
            assert report.version == 2 and serves(engine, model)

    with changeover.connect(model, engine, offload=[]) as link:
        asyncio.run(main(link))


@pytest.mark.long
def test_nobody_proceeds_before_a_slow_rank_and_a_dead_engine_frees_the_trainer(folder):
    def train(rank):
        engine = changeover.LocalEngine(folder, device="cpu", tp=2) if rank == 0 else None
        model, late = random_model("dense", 14), {}
        link = changeover.connect(model, engine, offload=[random_model("dense", 15)])
        with link.rollout():
            pass
        finish = tag.Sleep.finish

        def slowly(self, tags=None):
            time.sleep(1)
            finish(self, tags)
            late["weights" if tags is None else "others"] = time.time()

        def stall(name):
            os.kill(engine._workers.pids[1], signal.SIGSTOP)

            def resume():
                late[name] = time.time()
                os.kill(engine._workers.pids[1], signal.SIGCONT)

            threading.Timer(1, resume).start()

        if rank == 1:
            tag.Sleep.finish = slowly
        else:
            engine._phases.clear()
            wake = link._trainers.engine.wake_weights
            link._trainers.engine.wake_weights = lambda: (stall("mapped"), wake())
        with link.rollout() as report:
            if rank == 0:
                stall("freed")
        tag.Sleep.finish = finish
        starts = {f"trainer {phase.name}": phase.start for phase in report.phases}
        if rank == 0:
            del link._trainers.engine.wake_weights
            for _, phase in engine._phases:
                starts[phase.name] = min(phase.start, starts.get(phase.name, phase.start))

        with fails("Engine rank 1 was ended by signal 9"), link.rollout():
            if rank == 0:
                os.kill(engine._workers.pids[1], signal.SIGKILL)
        assert not is_offloaded(model)
        return starts, late

    (((starts, engines), (other_starts, trainers)),) = run(Side(train, 2))
    assert starts["wake_weights"] > trainers["others"] and starts["wake_cache"] > trainers["weights"]
    assert starts["restore"] > engines["mapped"]
    assert min(starts["trainer reload"], other_starts["trainer reload"]) > engines["freed"]


@pytest.mark.long
def test_the_trainer_and_the_kv_cache_are_never_resident_together(tmp_path):
    """Weights 30, KV cache 60 and trainer 30, as the kernel counts the memfds of both processes."""
    model = random_model("dense", 16)
    model.resize_token_embeddings(50_000, mean_resizing=False)
    model.save_pretrained(tmp_path)
    unit, samples = 4 * model.num_parameters() / 30, []

    def train(rank):
        def memfds():
            sizes = {}
            for pid in (os.getpid(), *engine._workers.pids):
                for line in open(f"/proc/{pid}/maps"):  # noqa: SIM115
                    if "memfd:changeover" in line:
                        start, end = (int(word, 16) for word in line.split()[0].split("-"))
                        sizes[line.split()[4]] = end - start
            return sum(sizes.values()) / unit

        engine = changeover.LocalEngine(tmp_path, device="cpu", kv_cache_bytes=int(60 * unit))
        link = changeover.connect(model, engine, offload=[])
        for name in ("sleep", "wake_weights", "restore", "wake_cache"):
            real = getattr(link._trainers.engine, name)
            setattr(
                link._trainers.engine,
                name,
                lambda real=real: (samples.append(memfds()), real(), samples.append(memfds())),
            )
        for _ in range(3):
            with link.rollout():
                assert serves(engine, model)
        return max(samples), memfds()

    (((peak, training),),) = run(Side(train))
    assert 89 < peak <= 95 and 29 < training < 32


@pytest.mark.parametrize("kind", ["moe", "mla"])
@pytest.mark.long
def test_a_small_kv_cache_splits_batches_and_refuses_what_cannot_fit(tmp_path, kind, device):
    model, prompts = random_model(kind, 17).to(device), [[3, 4, 5], [9], [7] * 9] * 4
    with (
        changeover.LocalEngine(
            save_checkpoint(kind, tmp_path), device=device, kv_cache_bytes=16384
        ) as engine,
        changeover.connect(model, engine, offload=[]) as link,
    ):
        for _ in range(2):
            with link.rollout():
                completions = engine.generate(prompts, max_new_tokens=8)
                with fails("KV cache holds", "needs 93", "kv_cache_bytes"):
                    engine.generate(prompts[:1], max_new_tokens=90)
            assert [one.prompt for one in completions] == prompts and gap(model, completions).max() < 1e-4
