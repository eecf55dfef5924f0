"""A store's trainer, and `changeover push --follow`, on several hosts."""

import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Client, Listener

import pytest
import torch
import torch.distributed as dist
from torch import nn

from changeover import Sender
from changeover.cli.main import main
from changeover.engines import dispatch
from changeover.engines.base.messages import decode_answers, decode_command, encode
from tests.support.hosts import Cluster
from tests.support.processes import Side, barrier, run
from tests.support.stores import BF16, Objects, at_step
from tests.support.toy import Toy
from tests.support.weights import assert_same, overwrite

SPEC = {"text.weight": ((2000, 1000), BF16), "tower.weight": (2, 2)}
PORT = 30000


def test_only_what_changed_crosses_the_network(tmp_path):
    store, meet = f"file://{tmp_path}/run", barrier(2)

    class Remote:
        """Stands for the engine's HTTP route."""

        name = "the toy"

        def call(self, command, seconds):
            with Client((far.ip, PORT)) as connection:
                connection.send_bytes(encode(command).encode())
                return decode_answers(connection.recv_bytes().decode())

        def close(self):
            pass

    def push(rank):
        dispatch.channel_to = lambda url, timeout: Remote()
        sys.argv = f"changeover push {store} --follow --address tcp://{near.ip}:0 --to http://{far.ip}:{PORT}".split()
        meet("listening")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=lambda: (meet("done"), os.kill(os.getpid(), signal.SIGINT))).start()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code

    def serve(rank):
        toy, crossed = Toy(), []
        toy.module["text"] = nn.Linear(1000, 2000, bias=False, dtype=torch.bfloat16)

        def answer(listener):
            while True:
                with listener.accept() as connection:
                    command = decode_command(connection.recv_bytes().decode())
                    connection.send_bytes(encode([toy.own.answer(command)]).encode())

        threading.Thread(target=answer, args=[Listener((far.ip, PORT))], daemon=True).start()
        meet("listening")
        with Sender(weights := at_step(0, SPEC), store, delta=True) as sender:
            for version in (1, 2, 3):
                overwrite(weights, at_step(version, SPEC))
                before, deadline = far.traffic()[0], time.monotonic() + 60
                sender.send()
                while toy.own.guard.version != version:
                    assert time.monotonic() < deadline
                    time.sleep(0.01)
                assert_same(toy.module.state_dict(), weights)
                crossed.append(far.traffic()[0] - before)
        meet("done")
        return crossed

    with Cluster(2) as cluster:
        near, far = cluster.hosts
        (status,), (crossed,) = run(Side(push, hosts=[near]), Side(serve, hosts=[far]))
    assert status == 130 and crossed[0] > 4_000_000 and max(crossed[1:]) < 80_000


def test_a_trainer_on_two_hosts_whose_first_rank_exits_at_once(tmp_path):
    """That rank holds the process group's store, in which the ranks meet."""
    store = f"file://{tmp_path}/run"

    def train(rank):
        dist.init_process_group("gloo", f"tcp://{near.ip}:{PORT}", rank=rank, world_size=2)
        with Sender(weights := at_step(0), store, delta=True) as sender:
            for version in (1, 2, 3):
                overwrite(weights, at_step(version))
                report = sender.send()
            return report.version if rank else os._exit(0)

    with Cluster(2) as cluster:
        near, _ = cluster.hosts
        assert run(Side(train, 2, grouped=False, dying=0, hosts=cluster.hosts)) == [[None, 3]]
    assert_same(dict(Objects(store).versions())[3], at_step(3))
