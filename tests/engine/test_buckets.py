"""The reducer of GPU runs, on CPU ranks: what it sends, and when."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from ray_ddp import InputError
from ray_ddp.monitor import NullMonitor
from ray_ddp.parallel.reducers import buckets
from ray_ddp.parallel.reducers.base import Weights
from ray_ddp.parallel.world import World
from tests.processes import run_ranks


def step(reducer, losses):
    """Returns how many sums had begun when the first layer got its gradient, and the weight."""
    for parameter in reducer.parameters:
        parameter.grad = None
    begun = []
    with reducer.parameters[0].register_hook(lambda _: begun.append(len(reducer._started))):
        for number, loss in enumerate(losses, 1):
            reducer.backward(loss(), last=number == len(losses), slot=number)
    return begun[-1:], reducer.sum(False, Weights([1 + 1 / 1024], True, 2.0)).weight


def check():
    dist.init_process_group("gloo")
    rank, searches, search = dist.get_rank(), [], buckets._leaves_of
    buckets._leaves_of = lambda loss: searches.append(1) or search(loss)
    buckets.FIRST_BUCKET_BYTES = buckets.BUCKET_BYTES = buckets.SINGLE_BUCKET_BYTES = 1
    torch.manual_seed(0)
    kinds = torch.bfloat16, torch.float32, torch.float64
    model = nn.ModuleList(nn.Linear(2, 2, bias=False, dtype=kind) for kind in kinds)
    plain, inputs = copy.deepcopy(model), torch.randn(2, 2)

    def loss(layers, row):
        for layer in layers:
            row = layer(row.to(layer.weight.dtype))
        return row.square().sum()

    reducer = buckets.Buckets(model, World(torch.device("cpu"), NullMonitor(), rank, 2, 60))
    begun, weight = step(reducer, [lambda: loss(model, inputs[rank])] * 2)
    assert begun == [2] and not searches and weight == 2 + 2 / 1024
    for row in (*inputs, *inputs):
        loss(plain, row).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
        assert ours.grad._base is not None

    without_last = [lambda: loss(model[:2], inputs[rank])]
    assert step(reducer, without_last)[0] == [0] and not searches
    assert step(reducer, without_last)[0] == [2] and model[2].weight.grad is None

    def hidden():
        row = model[0](inputs[rank].bfloat16())
        return checkpoint(loss, model[1:], row, use_reentrant=True)

    with pytest.raises(InputError, match="use_reentrant=False"):
        step(reducer, [hidden])
    dist.barrier()


def test_sums_overlap_the_backward_pass_and_the_graph_is_searched_only_when_that_needs_it():
    run_ranks(2, target=check)
