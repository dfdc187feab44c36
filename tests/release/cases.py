"""The runs of tests/fixtures/format-1-stopped, and the script that made them with release 8e2e648.

Each run was stopped by SIGTERM after its sixth step. `NAME.end.pt` records what the
release made of it. The fixtures are never made again; to add one, copy this file to an empty
folder and run `PYTHONPATH=RELEASE python cases.py NAME` there.
"""

import dataclasses
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import Dataset, TensorDataset

import ray_ddp
from ray_ddp.recipes import digits


def points(count, seed, width=6):
    inputs = torch.randn(count, width, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def network(info, hidden=8):
    return nn.Sequential(
        nn.Linear(info.input_shape[0], hidden, bias=False),
        nn.BatchNorm1d(hidden),
        nn.Tanh(),
        nn.Dropout(0.2),
        nn.Linear(hidden, 3),
    )


class Drawing(Dataset):
    def __init__(self, count, seed):
        self.points = points(count, seed)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, label = self.points[index]
        return inputs + 0.3 * (torch.randn(6) + np.random.rand() - random.random()), label


plain = ray_ddp.Recipe(
    data=lambda path: (points(50, 1), points(21, 2)),
    model=network,
    optimizer=lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9),
    epochs=3,
    batch_size=12,
    lr=0.05,
)
drawing = dataclasses.replace(plain, data=lambda path: (Drawing(50, 1), Drawing(21, 2)))
wide = dataclasses.replace(plain, model=lambda info: network(info, 64))
future_names = dataclasses.replace(
    plain,
    model=lambda info, steps: network(info, hidden=steps),
    optimizer=lambda params, lr, ema: torch.optim.SGD(params, lr, momentum=ema),
    options={"steps": 5, "ema": 0.5, "eval_every": 0, "shard": "no", "reproducible": False},
)
derived = dataclasses.replace(digits.recipe, epochs=2, batch_size=400, lr=1e-3)


def holding_its_data():
    sets = points(1000, 1, width=300), points(21, 2, width=300)
    return dataclasses.replace(plain, data=lambda path: sets, batch_size=250)


captured = holding_its_data()


def write_images():
    for label, colour in {"cat": (200, 30, 30), "sky": (30, 60, 220)}.items():
        Path("photos", label).mkdir(parents=True, exist_ok=True)
        for number in range(20):
            noise = np.arange(32 * 32 * 3).reshape(32, 32, 3) * (number + 3) % 31
            Image.fromarray((noise + colour).astype(np.uint8)).save(f"photos/{label}/{number}.png")


IMAGES = {"data": "photos", "model": "squeezenet1_1", "image_size": 32, "freeze_backbone": True}
# name -> (recipe, workers, settings)
CASES = {
    "seeded": (f"{__file__}:plain", 2, {"seed": 7, "schedule": "cosine", "warmup_steps": 2}),
    "drawing": (f"{__file__}:drawing", 1, {"seed": 3, "micro_batch_size": 5}),
    "compressed": (f"{__file__}:wide", 2, {"sync": "powersgd", "clip_grad_norm": 1}),
    "captured": (captured, 1, {}),
    "derived": (derived, 1, {}),
    "images": ("images", 1, IMAGES | {"epochs": 3, "batch_size": 8, "seed": 2, "lr": 0.005}),
    "future-names": (f"{__file__}:future_names", 1, {"option": {"steps": 7, "ema": 0.75}}),
}
STOP_STEP = 6


def fit(name, **more):
    recipe, workers, settings = CASES[name]
    launcher = "inline" if workers == 1 else "torchrun"
    ray_ddp.fit(recipe, name=name, launcher=launcher, log_every=2, **settings, **more)


def example_inputs(run):
    shape = (3, *run.info.input_shape)
    return torch.linspace(-2, 2, int(np.prod(shape))).view(shape).sin()


def stop_midway(name):
    taken = []

    def count(*_):
        taken.append(1)
        if len(taken) == STOP_STEP:
            os.kill(os.getpid(), signal.SIGTERM)

    register_optimizer_step_post_hook(count)
    try:
        fit(name, keep_checkpoints=1)
    except ray_ddp.RunStopped:
        return
    sys.exit("the run was not stopped")


def record(name):
    def on_ranks(action):
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [*torchrun, "--nproc-per-node=2"] if CASES[name][1] == 2 else []
        subprocess.run([sys.executable, *launcher, __file__, name, action], check=True)

    write_images()
    on_ranks("stop")
    if name == "images":  # one copy of its weights is large enough
        shutil.rmtree(min(Path("runs/images/checkpoints").iterdir()))
    shutil.copytree(f"runs/{name}", f"fixtures/{name}")
    stopped = ray_ddp.load_run(f"runs/{name}", "last")
    given = ["--recipe", f"{__file__}:captured"] if name == "captured" else []
    evaluate = [sys.executable, "-m", "ray_ddp.evaluate", f"runs/{name}", *given]
    printed = subprocess.check_output(evaluate, text=True)
    on_ranks("finish")
    before, after = stopped.model.state_dict(), torch.load(f"runs/{name}/model.pt")
    rows = Path(f"runs/{name}/metrics.jsonl").read_text().splitlines()
    end = {
        "outputs": stopped.model(example_inputs(stopped)).detach(),
        "evaluated": printed.splitlines()[1],
        "changed": {key: value for key, value in after.items() if not value.equal(before[key])},
        "metrics": [json.loads(row) for row in rows],
        "summary": json.loads(Path(f"runs/{name}/summary.json").read_text()),
    }
    torch.save(end, f"fixtures/{name}.end.pt")


if __name__ == "__main__":
    case, action = [*sys.argv[1:], "record"][:2]
    {"record": record, "stop": stop_midway, "finish": fit}[action](case)
