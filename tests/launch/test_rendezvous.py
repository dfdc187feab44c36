"""What torch's store gives away, and where it listens."""

import contextlib
import datetime
import json
import os
import re
import socket

import psutil
import pytest
import torch.distributed as dist

import ray_ddp
from ray_ddp.launch import machine, rendezvous, torchrun
from ray_ddp.launch.control.messages import Join
from ray_ddp.launch.control.transport import TOKEN_LENGTH, Address, Connection
from tests.engine.workloads import awkward
from tests.processes import Process, free_port

WAIT = datetime.timedelta(seconds=30)


def train_and_read_the_store():
    """Once all ranks have joined, each reads the store as any other client could."""
    master, port, train = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), torchrun._train

    def read_first(client, *rest):
        client.barrier("joined")
        store = dist.TCPStore(master, port, timeout=WAIT)
        stored = {key: store.get(key) for key in store.list_keys()}
        everything = b" ".join(key.encode() + value for key, value in stored.items())
        assert client._address.token.encode() not in everything
        (entry,) = (json.loads(value) for key, value in stored.items() if "coordinator" in key)
        words = re.findall(f"[0-9a-f]{{{TOKEN_LENGTH}}}".encode(), everything)
        assert words
        for word in words:
            connection = Connection(Address(*entry[:2], word.decode()))
            with contextlib.closing(connection), pytest.raises(ConnectionError):
                connection.ask(Join(1, 0, "h", 9))
        listening = (each for each in psutil.Process().net_connections() if each.status == "LISTEN")
        print("store on", [each.laddr.ip for each in listening if each.laddr.port == port])
        client.barrier("read")
        train(client, *rest)

    torchrun._train = read_first
    ray_ddp.fit(awkward, name="run", max_steps=1)


def test_the_store_listens_on_one_address_and_holds_no_token():
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.2", "MASTER_PORT": free_port()}
    first, second = (Process(train_and_read_the_store, RANK=rank, **shared) for rank in (0, 1))
    assert "store on ['127.0.0.2']" in first.wait()
    assert "store on []" in second.wait()


@pytest.fixture
def named(monkeypatch):
    """A machine that knows itself as 127.0.1.1, as Debian does, and a name that comes late."""
    answers = {"own": ["127.0.1.1"], "localhost": ["127.0.0.1"], "pod": [None, "192.0.2.7"]}

    def look_up(name):
        if address := answers[name].pop(0):
            return address
        raise socket.gaierror

    monkeypatch.setattr(socket, "gethostbyname", look_up)
    monkeypatch.setattr(rendezvous, "LOOKUP_PAUSE_SECONDS", 0)
    return lambda *outside: monkeypatch.setattr(machine, "outside_addresses", lambda: outside)


@pytest.mark.parametrize(
    ("master", "outside", "expected"),
    [
        ("own", ["192.0.2.1"], "192.0.2.1"),
        ("own", [], "127.0.1.1"),
        ("localhost", ["192.0.2.1"], "127.0.0.1"),
        ("pod", ["192.0.2.1", "192.0.2.2"], "192.0.2.7"),
    ],
)
def test_a_name_stands_for_the_address_that_other_ranks_use(named, master, outside, expected):
    named(*outside)
    assert rendezvous.store_address(master, WAIT) == expected


def test_a_name_that_could_mean_several_addresses_is_refused_with_them(named):
    named("192.0.2.1", "198.51.100.1")
    with pytest.raises(ray_ddp.InputError, match=r"one of 192\.0\.2\.1, 198\.51\.100\.1 that"):
        rendezvous.store_address("own", WAIT)
