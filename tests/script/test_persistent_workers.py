"""Persistent workers draw their seed only once, also in a run that is resumed."""

from pathlib import Path

import pytest
import torch

from tests import runs
from tests.processes import Process, train

pytestmark = pytest.mark.slow

SCRIPT = """
import os, pathlib, signal, sys, time, torch, ray_ddp

torch.manual_seed(0)
options = dict(shuffle=True, num_workers=1, persistent_workers=True, multiprocessing_context="fork")
loaders = {n: torch.utils.data.DataLoader(torch.arange(8.0)[:, None], 4, **options) for n in "ab"}
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
is_plain = sys.argv[1:] == ["plain"]
run = None if is_plain else ray_ddp.start(model=model, optimizer=optimizer)
for epoch in range(3) if is_plain else run.epochs(3):
    for inputs in loaders["a"] if is_plain else run.batches(loaders["a"]):
        if epoch == 1 and pathlib.Path("dies").exists():
            while not list(pathlib.Path("runs/run").glob("checkpoints/*/manifest.json")):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    list(loaders["b"])
torch.save(model.state_dict(), "plain.pt") if is_plain else None
"""


def test_a_resume_between_two_epochs_keeps_the_order_and_finds_the_folder_free():
    Path("script.py").write_text(SCRIPT)
    Process(Path("script.py").absolute(), "plain").wait()
    flags = ["--script", "script.py", "--launcher", "inline", "--name", "run"]
    Path("dies").touch()
    train(*flags).wait(-9)
    Path("dies").unlink()
    assert "Resuming at step 2 " in train(*flags).wait()
    torch.testing.assert_close(runs.weights("run"), torch.load("plain.pt"), rtol=0, atol=0)
