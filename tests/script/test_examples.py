"""Each example against its unchanged self, in float64."""

import json
import signal
from pathlib import Path

import pytest
import torch

from tests import runs, synthetic
from tests.processes import ROOT, Process, run_ranks, start_ranks, train
from tests.script import plain

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples/own_loop"
# The arguments, the model, and the update at which a worker is killed.
CASES = {
    "mnist": (["--epochs", 2, "--batch-size", 16, "--dropout", 0, "--data", "."], "model", 7),
    "wgan_gp": (["--epochs", 2], "maker", 27),
    "recurrent_lm": (["text.txt", "--epochs", 2, "--width", 8], "model", 8),
    "ppo": (["--rollouts", 5], "model", 70),
}
PREAMBLE = """
import itertools, os, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
torch.set_default_dtype(torch.float64)
def kill_at(left):
    register_optimizer_step_post_hook(lambda *_: None if next(left) else os.kill(os.getpid(), 9))
if "KILL_AT" in os.environ:
    kill_at(itertools.count(int(os.environ["KILL_AT"]) * int(os.environ["RANK"]) - 1, -1))
"""


def own_lines(output):
    return [line for line in output.splitlines() if line.startswith(("epoch", "rollout"))]


@pytest.mark.parametrize("name", CASES)
def test_an_example_ends_as_its_unchanged_self(name):
    arguments, model, kill_at = CASES[name]
    synthetic.write_mnist(".", 75, 20)
    Path("text.txt").write_text((ROOT / "LICENSE").read_text() * 8)
    source = (EXAMPLES / f"{name}.py").read_text()
    Path("changed.py").write_text(PREAMBLE + source)
    saving = f"torch.save({model}.state_dict(), 'plain.pt')"
    Path("unchanged.py").write_text(PREAMBLE + plain.unchanged(source) + saving)
    lines = own_lines(Process("unchanged.py", *arguments).wait())

    def command(run):
        return "--script", "changed.py", "--name", run, "--checkpoint-every", 1, "--", *arguments

    assert own_lines(run_ranks(2, *command("two"))) == lines != []
    first, second = start_ranks(2, *command("killed"), KILL_AT=kill_at)
    first.wait(1), second.wait(-signal.SIGKILL)
    output = run_ranks(3, *command("killed"))
    assert "Resuming at step" in output and own_lines(output)[-1] == lines[-1]
    for run in ("two", "killed"):
        plain.assert_same(runs.weights(run), torch.load("plain.pt"))


def test_ppo_solves_cartpole():
    flags = "--launcher", "inline", "--cpus-per-worker", 1, "--name", "ppo"
    assert "Solved." in train("--script", EXAMPLES / "ppo.py", *flags).wait()
    assert json.loads(Path("runs/ppo/summary.json").read_text())["status"] == "finished"


def test_grpos_reward_rises():
    shown = run_ranks(2, "--script", EXAMPLES / "grpo.py", "--name", "grpo", "--", "--steps", 60)
    rewards = [float(line.split()[-1]) for line in shown.splitlines() if ": reward" in line]
    assert rewards[0] < 0.25 and rewards[-1] > 0.45
