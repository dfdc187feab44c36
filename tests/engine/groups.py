"""Trains many named recipes in one process group, since starting one takes longer than a run."""

import contextlib
import io
from pathlib import Path

import torch

import ray_ddp
from tests import runs
from tests.processes import run_ranks

STOP = 3


def _train_all(cases, suffix, max_steps):
    for name, (recipe, settings) in cases().items():
        shown = io.StringIO()
        with contextlib.redirect_stdout(shown), contextlib.redirect_stderr(shown):
            try:
                ray_ddp.fit(recipe, name=name + suffix, max_steps=max_steps, **settings)
            except ray_ddp.RayDDPError as error:
                print(error)
        with Path(f"{name}.log").open("a") as log:
            log.write(shown.getvalue())


def _whole_and_begun(cases):
    _train_all(cases, "", None)
    _train_all(cases, "-resumed", STOP)


def resume_on_two_workers(folder, cases):
    """Trains each case only with a resume, into `Trained.resumed`."""
    with contextlib.chdir(folder):
        for max_steps in (STOP, None):
            run_ranks(2, cases, "-resumed", max_steps, target=_train_all)
    return Trained(folder)


def train_on_two_workers(folder, cases):
    """`cases()` gives {name: (recipe, settings)}. Each is trained whole, and with a resume."""
    with contextlib.chdir(folder):
        run_ranks(2, cases, target=_whole_and_begun)
        run_ranks(2, cases, "-resumed", None, target=_train_all)
    return Trained(folder)


class Trained:
    def __init__(self, folder):
        self.folder = folder

    def output(self, name):
        return (self.folder / f"{name}.log").read_text()

    def resumed(self, name):
        resumed = self.folder / f"runs/{name}-resumed"
        assert (resumed / "model.pt").exists(), self.output(name)
        assert f"Resuming at step {STOP}" in self.output(name)
        return resumed

    def run(self, name):
        """Returns the run's folder, once the resumed run is known to have the same bits."""
        whole = self.folder / f"runs/{name}"
        assert (whole / "model.pt").exists(), self.output(name)
        runs.assert_same_bits(whole, self.resumed(name))
        return whole

    def assert_gives(self, name, model):
        weights = runs.weights(self.run(name))
        torch.testing.assert_close(weights, model.state_dict(), rtol=1e-7, atol=1e-8)
