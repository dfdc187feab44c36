"""Ranks that take themselves for two hosts. tests/cluster has the checks of storage and data."""

import os
import socket

import torch

from ray_ddp.cli.main import run
from ray_ddp.launch import preflight
from ray_ddp.train import main
from tests.processes import run_ranks


def as_two_hosts(trouble):
    socket.gethostname = lambda: f"node{os.environ['RANK']}"
    if os.environ["RANK"] == "1":
        trouble()
    run(lambda _: main([]))


def older_torch():
    torch.__version__ = "2.11.0"


def port_that_refuses():
    check_reach = preflight.check_reach

    def without_listening(*arguments):
        socket.socket.listen = lambda *_: None
        check_reach(*arguments)

    preflight.check_reach = without_listening


def test_versions_that_differ_are_named():
    output = run_ranks(2, older_torch, target=as_two_hosts, expected=2)
    assert output.count("host node1 has torch 2.11.0 and host node0 has") == 1


def test_a_rank_out_of_reach_is_named():
    output = run_ranks(2, port_that_refuses, target=as_two_hosts, expected=2)
    assert output.count("host node0 cannot reach host node1") == 1
