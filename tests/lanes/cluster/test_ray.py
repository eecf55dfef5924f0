"""`changeover grpo --ray`, as a user runs it, on two nodes."""

import json

import pytest

from tests.cli.test_grpo import project  # noqa: F401
from tests.lanes.cluster.ray_cluster import started
from tests.support.hosts import Cluster

pytestmark = pytest.mark.xdist_group("ray")
OPTIONS = "--model model --data data.jsonl --reward letters:share_of_a --max-new-tokens 8 --lr 0.01 --json"
PLACE = """
import json, sys
from changeover.frameworks.ray.placement import cluster, placed
with cluster(sys.argv[1]):
    for ranks, separate in ((4, 0), (2, 1)):
        with placed(ranks, 2, separate, None, 100) as found:
            seats = [[(actor.ip, actor.gpus) for actor in side] for side in (found.trainers, found.engines)]
            print(json.dumps([found.device, *seats]))
"""


@pytest.fixture(scope="module")
def nodes():
    with Cluster(2) as cluster:
        yield cluster.hosts


@pytest.fixture(scope="module")
def ray(nodes):
    with started(nodes, cpus=1, gpus=2) as running:
        yield running


def grpo(ray, folder, options):
    options = f"{OPTIONS} --ray {ray.address} --device cpu {options}"
    return ray.python("-m", "changeover", "grpo", *options.split(), cwd=folder)


@pytest.mark.parametrize(
    ("options", "routes", "replicas"),
    [
        ("--trainer fsdp:dp=2", {"direct", "network"}, 2),
        pytest.param("--trainer fsdp:dp=1 --separate 1", {"network"}, 1, marks=pytest.mark.long),
    ],
    ids=["colocated", "separate"],
)
def test_grpo_trains_on_two_nodes(ray, nodes, project, options, routes, replicas):  # noqa: F811
    before = nodes[1].traffic()
    done = grpo(ray, project, f"{options} --save trained")
    assert done.returncode == 0, done.stderr
    steps = [json.loads(line) for line in done.stdout.splitlines()]
    assert [step["version"] for step in steps] == [1, 2, 3]
    assert all(step["logprob_gap"] < 1e-4 and step["grad_norm"] > 0 for step in steps)
    assert all(step["routes"].keys() == routes for step in steps)
    assert ("changeover/seconds/offload" in steps[0]["metrics"]) == (replicas == 2)
    assert sum(nodes[1].traffic()) - sum(before) > 3 * steps[0]["routes"]["network"]
    assert all(host.ip in done.stderr for host in nodes)
    assert (project / "trained" / "model.safetensors").exists()


@pytest.mark.long
def test_asynchronous_grpo_learns_while_it_generates(ray, project):  # noqa: F811
    done = grpo(ray, project, "--trainer fsdp:dp=1 --separate 1 --staleness 2 --steps 24 --trace trace.json")
    assert done.returncode == 0, done.stderr
    steps = [json.loads(line) for line in done.stdout.splitlines()]
    assert {step["step"] - step["version"] for step in steps} - {0} in ({1}, {2}, {1, 2})
    rewards = [step["reward"] for step in steps]
    assert sum(rewards[-4:]) > 2 * sum(rewards[:4]), rewards
    spans = [
        event for event in json.loads((project / "trace.json").read_text())["traceEvents"] if "dur" in event
    ]
    training, generating = ([s for s in spans if s["name"] == name] for name in ("train", "generate"))
    beside = [
        a
        for a in training
        if any(b["ts"] < a["ts"] + a["dur"] and a["ts"] < b["ts"] + b["dur"] for b in generating)
    ]
    print(rewards, len(beside))
    assert len(beside) > len(training) / 2


def test_each_rank_sees_only_its_own_gpu_and_an_engine_those_of_its_replica(ray):
    done = ray.python("-c", PLACE, ray.address)
    assert done.returncode == 0, done.stderr
    (device, trainers, engines), (_, apart, (own,)) = map(json.loads, done.stdout.splitlines())
    assert (
        device == "cuda" and len(set(map(tuple, trainers))) == 4 and all(gpu in "01" for _, gpu in trainers)
    )
    for (ip, gpus), pair in zip(engines, (trainers[:2], trainers[2:]), strict=True):
        assert [[ip, gpu] for gpu in gpus.split(",")] == pair
    assert sorted(own[1].split(",")) == ["0", "1"] and own[0] not in {ip for ip, _ in apart}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--trainer fsdp:dp=3", "needs 3 CPUs, and the Ray cluster has 2"),
        ("--trainer fsdp:dp=1 --reward letters:absent", "absent"),
        ("--ray local", "would start Ray"),
    ],
)
def test_what_cannot_run_is_named(ray, project, options, message):  # noqa: F811
    done = grpo(ray, project, options)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr, done.stderr
