"""A failure costs the step that it cuts short, and the run ends as an unbroken one does."""

import contextlib
import errno
import re
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset

import ray_ddp
from ray_ddp import Callback, TrainingError
from ray_ddp.loop import rollback
from ray_ddp.parallel.local import UnixSocketGroup
from tests import runs, troubled
from tests.engine import parts
from tests.engine.workloads import awkward
from tests.processes import run_ranks, start_ranks, train

EXPOSED = ["--recipe", f"{troubled.FILE}:exposed", "--log-every", 3]


def outputs_of(ranks, dead):
    codes = [-signal.SIGKILL if rank in dead else 1 for rank in range(len(ranks))]
    return "".join(rank.wait(code) for rank, code in zip(ranks, codes, strict=True))


def copies_with_each_sum():
    copy, hooks = rollback.Rollback._copy, []
    rollback.Rollback._copy = lambda *given: hooks.append(given[1]) or copy(*given)
    counts = []
    for sync in "auto", "powersgd":
        ray_ddp.fit(awkward, name=sync, sync=sync, max_steps=3)
        counts.append(hooks.count("after_step"))
    assert counts == [3, 3], hooks


def test_a_step_copies_nothing_where_no_survivor_could_save_it():
    run_ranks(2, target=copies_with_each_sum)


def test_a_kill_anywhere_costs_at_most_one_step():
    flags = troubled.flags("run", *EXPOSED)
    run_ranks(3, *troubled.flags("whole", *EXPOSED))
    for place, rank, step, saved in [
        ("forward", 0, 4, 4),
        ("evaluation", 0, 9, 10),
        ("reduction", 2, 13, 13),
        ("update", 0, 17, 18),  # a step that logs
    ]:
        troubled.order(f"{place}-{rank}-{step}")
        output = outputs_of(start_ranks(3, *flags), [rank])
        assert f"The last finished step, {saved}, is saved." in output
    # Rank 0 dies as it writes the best checkpoint, and rank 1 has kept that too.
    troubled.order("killsave-0-19", "slow")
    outputs_of(start_ranks(3, *flags), [0])
    assert runs.checkpoints("run")[-1] >= 20
    Path("orders/slow").unlink()
    # And as it writes the last.
    troubled.order("killsave-0-29")
    assert "step, 30, is saved" in outputs_of(start_ranks(3, *flags, "--keep-checkpoints", 9), [0])
    run_ranks(3, *flags, "--keep-checkpoints", 9)
    runs.assert_same_run("run", "whole")
    runs.assert_one_value_a_step("run", sorted({*range(3, 31, 3), 10, 20}))
    stored = (
        torch.load(f"runs/{run}/checkpoints/step-00000020/model.pt") for run in ("run", "whole")
    )
    torch.testing.assert_close(*stored, rtol=0, atol=0)


def over_gloo(name):
    UnixSocketGroup.connect = lambda *_: None  # as between hosts
    settings = {"data": Path("orders").absolute(), "timeout": 2, "sync": "ddp", "log_every": 3}
    try:
        ray_ddp.fit(troubled.FILE, name=name, **settings)
    except TrainingError as error:
        print(error)


@pytest.mark.slow
def test_a_rank_that_waits_in_gloo_for_a_frozen_one_saves():
    troubled.order("freeze-1-7")
    first, _ = start_ranks(2, "run", target=over_gloo)
    assert re.search(r"has not responded.*\nThe last finished step, 7, is saved", first.wait())
    for name in ("run", "whole"):
        run_ranks(2, name, target=over_gloo)
    runs.assert_same_run("run", "whole")


def test_state_that_died_with_a_rank_means_the_newest_checkpoint():
    troubled.order("kill-1-14")
    output = outputs_of(start_ranks(2, *troubled.flags("run", "--sync", "powersgd")), [1])
    assert "A resume goes on from the newest checkpoint" in output
    assert runs.checkpoints("run") == [10]


def test_a_closed_terminal_saves():
    troubled.order("slow")
    process = train(*troubled.flags("run", "--launcher", "inline", "--epochs", 100))
    process.wait_for("epoch   1/")
    process.signal_group(signal.SIGHUP)
    output = process.wait(129)
    assert f"saved at step {runs.checkpoints('run')[-1]}" in output
    assert runs.summary("run")["status"] == "stopped"


def fail_once(place):
    if Path(place).exists():
        Path(place).unlink()
        raise KeyError(place)


class Counting(nn.Sequential):
    """Changes in `forward` a buffer of each kind, and a plain attribute."""

    def __init__(self):
        super().__init__(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
        self.register_buffer("passes", torch.zeros(()))
        self.register_buffer("centre", torch.zeros(3))
        self.step = -1

    def forward(self, inputs):
        outputs = super().forward(inputs)
        if self.training:
            self.passes += 1
            self.centre = 0.5 * self.centre + outputs.detach().mean(0)
        fail_once(f"{'forward' if self.training else 'validation'}-{int(self.passes)}")
        return outputs - self.centre / (1 + self.passes)


class Meddling(Callback):
    """Each hook changes its own state, the weights, the rate and the log before it can fail."""

    def __init__(self, changes_weights=True):
        self.calls, self.changes_weights = [], changes_weights

    def meddle(self, run, hook):
        self.calls.append(hook)
        if self.changes_weights:
            run.model[0].weight.data.mul_(0.99)
        run.model[2].p *= 0.9
        run.log("calls", len(self.calls))
        run.log_text(hook, "text")
        fail_once(f"{hook}-{run.step}")

    def before_step(self, run):
        self.meddle(run, "before_step")

    def after_step(self, run):
        self.meddle(run, "after_step")

    def after_evaluation(self, run):
        self.meddle(run, "after_evaluation")

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def phases():
    def loss(model, batch):
        return cross_entropy(model(batch[0]), batch[1])

    def optimizers(parameters, lr):
        return {
            "a": torch.optim.Adam(parameters[:2], lr),
            "b": torch.optim.Adam(parameters[2:], lr),
        }

    return {"step": {"a": loss, "b": loss}, "optimizer": optimizers}


def meddled(changes_weights=True):
    return {
        "callbacks": [Meddling(changes_weights)],
        "optimizer": lambda parameters, lr: torch.optim.Adam(parameters, lr),
        "scheduler": lambda optimizer, total: torch.optim.lr_scheduler.StepLR(optimizer, 2),
        "scheduler_interval": "step",
        "ema": 0.8,
    }


def break_and_resume(fields, place):
    """Returns the error, once the resumed run is known to be the unbroken one."""

    def fit(name):
        recipe = parts.recipe(**{"model": lambda info: Counting().double()} | fields())
        ray_ddp.fit(recipe, launcher="inline", name=name, steps=9, eval_every=4, log_every=2)

    fit("whole")
    Path(place).touch()
    with pytest.raises(TrainingError, match=place) as caught:
        fit("run")
    fit("run")
    runs.assert_same_run("run", "whole")
    return str(caught.value)


@pytest.mark.parametrize(
    ("fields", "place", "saved"),
    [
        (dict, "forward-7", 6),
        (dict, "validation-8", 8),
        (meddled, "forward-7", 6),
        (meddled, "before_step-5", 5),
        (meddled, "after_step-6", 5),
        (meddled, "after_evaluation-8", 8),
        (phases, "forward-14", 6),
        (lambda: {"optimizer": lambda p, lr: torch.optim.LBFGS(p, lr, 3)}, "forward-17", 5),
    ],
)
def test_an_exception_leaves_no_trace_of_its_step(fields, place, saved):
    assert f"The last finished step, {saved}, is saved." in break_and_resume(fields, place)
    if fields is meddled:
        texts = [runs.events(run).Tensors("before_step") for run in ("run", "whole")]
        assert [each.step for each in texts[0]] == [each.step for each in texts[1]]


class Killing(Callback):
    def after_step(self, run):
        if troubled.ordered(f"after-{run.rank}-{run.step}"):
            troubled.die()


def with_own_buffers(name):
    troubled.state["orders"] = Path("orders")
    fields = meddled() | {"model": lambda info: Counting().double()}
    fields["callbacks"].append(Killing())
    with contextlib.suppress(TrainingError):
        ray_ddp.fit(parts.recipe(**fields), name=name, log_every=2)


def test_a_survivor_saves_buffers_that_follow_the_samples():
    troubled.order("after-0-6")
    start_ranks(2, "run", target=with_own_buffers)[1].wait()
    assert runs.checkpoints("run") == [4, 6]
    for name in ("run", "whole"):
        run_ranks(2, name, target=with_own_buffers)
    runs.assert_same_run("run", "whole")


@pytest.mark.parametrize(
    ("changes_weights", "place", "said"),
    [
        (False, "forward-7", "step, 6, is saved"),
        (True, "forward-7", "step, 6, is saved"),
        (False, "before_step-6", "from the newest checkpoint"),
        (False, "after_step-6", "from the newest checkpoint"),
    ],
)
def test_weights_too_large_to_copy_are_saved_unless_a_hook_is_cut_short(
    changes_weights, place, said, monkeypatch
):
    monkeypatch.setattr(rollback, "MAX_BYTES", 2000)
    monkeypatch.setattr("ray_ddp.engine.tracking.nodes.LEAF_BYTES", 1)
    assert said in break_and_resume(lambda: meddled(changes_weights), place)


@pytest.mark.parametrize("hook", ["before_step", "after_step"])
def test_a_failure_in_the_first_step_after_an_unfreezing_is_saved_whole(hook):
    def unfreeze(self, run):
        if run.step == 6:
            run.model.requires_grad_(True)

    def fields():
        def model(info):
            (network := Counting().double())[0].requires_grad_(False)
            return network

        return {"callbacks": [type("Unfreeze", (Callback,), {hook: unfreeze})()], "model": model}

    assert "step, 6, is saved" in break_and_resume(fields, "forward-7")


class Flaky(Dataset):
    def __init__(self, failures):
        self.samples, self.failures = parts.data(None)[0], failures

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, label = self.samples[index]
        inputs = inputs + torch.randn(5)
        if Path("runs/run/checkpoints").exists() and self.failures:
            raise self.failures.pop()
        return inputs, label


def test_a_passing_error_in_the_data_is_retried(capsys):
    failures = [OSError(errno.ESTALE, "Stale file handle"), ConnectionResetError(), OSError("odd")]
    for name in ("whole", "run"):
        recipe = parts.recipe(data=lambda path: (Flaky(failures), None))
        ray_ddp.fit(recipe, launcher="inline", name=name, epochs=20)
    assert not failures
    assert (
        "reading the data failed (Stale file handle), and is tried again" in capsys.readouterr().err
    )
    runs.assert_same_run("run", "whole")


def many_metrics():
    def step(model, batch):
        loss = cross_entropy(model(batch[0]), batch[1])
        return loss, len(batch[1]), {f"m{number}": float(number) for number in range(10_000)}

    ray_ddp.fit(parts.recipe(step=step), name="run", steps=2)


def test_ranks_pool_more_metrics_than_a_socket_holds():
    run_ranks(2, target=many_metrics)
    assert runs.metrics("run")[-1]["train_m9999"] == 9999
