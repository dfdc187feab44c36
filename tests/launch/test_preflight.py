"""Ranks that take themselves for two hosts. tests/cluster has the checks of storage and data."""

import os
import socket
import time

import torch

from ray_ddp.cli.main import run
from ray_ddp.launch import preflight
from ray_ddp.train import main
from tests.processes import run_ranks


def as_two_hosts(trouble):
    socket.gethostname = lambda: f"node{os.environ['RANK']}"
    trouble(os.environ["RANK"])
    run(lambda _: main([]))


def older_torch(rank):
    if rank == "1":
        torch.__version__ = "2.11.0"


def port_that_refuses(rank):
    """Rank 1 does not listen. It calls rank 0 after rank 0's call, but before rank 0's report."""
    check_reach, connect = preflight.check_reach, socket.create_connection

    def connect_late(*arguments):
        time.sleep(0.2)
        return connect(*arguments)

    def without_listening(*arguments):
        socket.socket.listen, socket.create_connection = lambda *_: None, connect_late
        check_reach(*arguments)

    def reporting_late(*arguments):
        try:
            check_reach(*arguments)
        finally:
            time.sleep(0.5)

    preflight.check_reach = without_listening if rank == "1" else reporting_late


def test_versions_that_differ_are_named():
    output = run_ranks(2, older_torch, target=as_two_hosts, expected=2)
    assert output.count("host node1 has torch 2.11.0 and host node0 has") == 1


def test_a_rank_out_of_reach_is_named():
    output = run_ranks(2, port_that_refuses, target=as_two_hosts, expected=2)
    assert output.count("host node0 cannot reach host node1") == 1
    assert "cannot reach host node0" not in output
