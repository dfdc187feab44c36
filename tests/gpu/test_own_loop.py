"""Own loops on GPUs, against the unchanged ones on the CPU."""

import functools

import pytest
import torch
from torch import nn

from tests.gpu import machine
from tests.script import plain

pytestmark = pytest.mark.gpu
pytest.importorskip("tqdm")  # which `make gpu-check` does not install

from tests.script import loops, sharded, test_aliases  # noqa: E402


def moving_itself(start):
    model, optimizer, loader = loops.basics(lambda: nn.BatchNorm1d(8))
    device = "cpu" if start is plain.PlainRun else machine.TYPE
    model.to(device)
    run, total = start(model=model, optimizer=optimizer), 0
    device = getattr(run, "device", device)
    for _ in run.epochs(2):
        for x, y in run.batches(loader):
            assert x.is_cpu
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            loops.update(optimizer, loss)
            total = total + loss.detach()
            run.state["last"] = run.state.get("last", 0) + loss.detach()
    return model.state_dict(), total, run.state


CASES = {
    "moving_itself": moving_itself,
    "sharded": sharded.touching_state,
    "holding_a_view": functools.partial(test_aliases.holding, "columns", "in the loop"),
    **{name: loops.CASES[name] for name in ("classifier", "loss_by_tokens", "second_order")},
}


def fit_each(stop):
    def on_cpu(case):
        return lambda start: torch.utils._pytree.tree_map_only(
            torch.Tensor, torch.Tensor.cpu, case(start)
        )

    for name, case in CASES.items():
        shard = "optimizer" if name == "sharded" else "none"
        plain.fit(on_cpu(case), name, use_gpu=True, max_steps=stop, shard=shard)


def test_own_loops_stop_on_one_gpu_and_end_on_two():
    for workers, stop in ((1, 5), (2, None)):
        machine.run_ranks(workers, fit_each, stop)
    for name, case in CASES.items():
        plain.assert_same(plain.result(".", name), plain.plainly(case))
