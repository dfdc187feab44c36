"""What a rank sends and receives does not grow with the number of ranks."""

import dataclasses
import math
import resource

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ray_ddp
from ray_ddp.engine import metrics
from ray_ddp.launch import machine
from ray_ddp.parallel import world
from ray_ddp.parallel.local import UnixSocketGroup
from tests import runs, troubled
from tests.control.simulation import STEP, simulate
from tests.processes import Process, run_ranks


def test_many_ranks_start_on_a_few_kilobytes_and_outlive_a_kill():
    found = simulate(96, files=2000, seconds=0)
    assert found.most_bytes < 20_000
    lost = f"rank 1 on host host-0 was lost; resuming at step {STEP} with 96 workers"
    assert found.notices == [lost]


def with_few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (300, 3000))
    machine.allow_open_files(2000)
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (3000, 3000)
    with pytest.raises(ray_ddp.InputError, match=r"8,448 open files.*allows 3,000.*ulimit -Hn"):
        machine.allow_open_files(8192)


def test_the_limit_on_open_files_is_raised_or_named():
    Process(with_few_files).wait()


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=40), st.randoms())
def test_entries_that_are_joined_in_any_groups_give_the_exact_mean(values, chance):
    entries = [(1, "score", 3.0, value) for value in values * 30]
    parts = [entries[n::5] for n in range(5)]
    chance.shuffle(parts)
    joined = metrics.joined([metrics.joined(parts[:3]), metrics.joined(parts[3:])])
    assert len(joined) <= metrics.MAX_ENTRIES
    assert metrics.added({}, joined) == {"score": [math.fsum(values * 30), 3.0 * len(entries)]}


def as_many_hosts(name, few_ranks):
    UnixSocketGroup.connect, world.FEW_RANKS, metrics.MAX_ENTRIES = (
        lambda *_: None,
        few_ranks,
        few_ranks,
    )
    if not few_ranks:
        dist.all_gather = None
    recipe = dataclasses.replace(troubled.recipe, loss=nn.CrossEntropyLoss())
    ray_ddp.fit(recipe, name=name, steps=12, log_every=3, micro_batch_size=2, sync="buckets")


def test_ranks_that_combine_in_a_tree_give_the_same_run():
    for name, few_ranks in (("tree", 0), ("all", 256)):
        run_ranks(5, name, few_ranks, target=as_many_hosts)
    runs.assert_same_run("tree", "all")
