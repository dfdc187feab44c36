"""SLURM sends SIGTERM to every process of a job, also to one that has only just started."""

import signal
from pathlib import Path

import pytest

import ray_ddp
from tests import troubled

BEFORE_ANY_CODE = """
import os, signal, sys
for helper in ("ray_ddp.report.trackers.serve", "--multiprocessing-fork"):
    if helper in sys.orig_argv:
        with open("signalled", "a") as log:
            print(helper, file=log)
        os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.mark.slow
def test_loaders_and_trackers_outlive_a_sigterm_while_they_start(tmp_path, monkeypatch, capsys):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(BEFORE_ANY_CODE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    settings = {"launcher": "inline", "epochs": 1, "loader_workers": 1, "report_to": "wandb"}
    assert ray_ddp.fit(troubled.recipe, **settings).steps == 10
    assert len(set(Path("signalled").read_text().split())) == 2
    assert capsys.readouterr().err == ""
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
