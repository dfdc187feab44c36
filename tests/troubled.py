"""A recipe with dropout, BatchNorm and augmentation, which meets the trouble a test orders.

--data is a folder of orders. `kill-1-7` kills rank 1 before step 8; each fires once. In the
recipe `exposed`, `forward-1-7` kills it within that step, and so do the other PLACES. `start-2-7`
kills rank 2 as it loads its data, once a rank has died in that step.
An epoch has 10 steps, and the run 30.
"""

import collections
import ctypes
import dataclasses
import os
import random
import re
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ray_ddp import Recipe
from ray_ddp.parallel.local import UnixSocketGroup

FILE = __file__
Begun = collections.namedtuple("Begun", "step pid attempt at")
PLACES = ("forward", "backward", "reduction", "update", "evaluation")
state = {"orders": None, "nan": False, "step": None, "attempt": 0}


def order(*names):
    Path("orders").mkdir(exist_ok=True)
    for name in names:
        Path("orders", name).touch()


def flags(name, *more):
    order()
    return ["--recipe", FILE, "--data", Path("orders").absolute(), "--name", name, *more]


def rank():
    return int(os.environ.get("RANK", 0))


def ordered(name):
    try:
        (state["orders"] / name).unlink()
    except (FileNotFoundError, TypeError):
        return False
    return True


class Noisy(torch.utils.data.Dataset):
    classes = ("a", "b", "c")

    def __init__(self, count, seed):
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.randint(3, (count,), generator=generator)
        self.images = torch.randn(count, 1, 4, 4, generator=generator)
        self.images += self.labels.view(-1, 1, 1, 1)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = torch.randn(1, 4, 4) + np.random.rand() + random.random()
        return self.images[index] + 0.1 * noise, self.labels[index]


def data(path):
    state.update(orders=path, nan=False, step=None, attempt=time.time())
    if "RANK" in os.environ and ordered(f"starting-{rank()}"):
        die("start")
    if ordered("slow-data"):
        time.sleep(5)
    return Noisy(115, 1), Noisy(20, 2)


def die(place="", pid=None):
    for then in state["orders"].glob(f"start-*-{state['step']}"):
        then.rename(then.with_name(f"starting-{then.name.split('-')[1]}"))
    with (state["orders"] / "died").open("a") as deaths:
        print(time.time(), place, file=deaths)
    os.kill(pid or os.getpid(), signal.SIGKILL)


def die_if_ordered(place):
    if state["step"] is not None and ordered(f"{place}-{rank()}-{state['step']}"):
        die(place)


def die_while_saving(fsync, first_step):
    def fsync_and_die(descriptor):
        fsync(descriptor)
        found = re.search(r"step-(\d+)/.(optim|rank)", os.readlink(f"/proc/self/fd/{descriptor}"))
        if found and int(found[1]) >= first_step:
            die("a save")

    return fsync_and_die


def schedule(step, total):
    """Called before every step on every rank, which makes it the place for trouble."""
    at, state["step"] = f"{rank()}-{step}", step
    if state["orders"] and (state["orders"] / "steps").exists() and rank() == 0:
        with (state["orders"] / "steps").open("a") as steps:
            print(step, os.getpid(), state["attempt"], time.time(), file=steps)
    die_if_ordered("kill")
    if ordered(f"term-{at}"):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)
    if ordered(f"stop-{at}"):
        os.kill(os.getpid(), signal.SIGTERM)
    if ordered(f"segfault-{at}"):
        os.write(2, b"last words\n")
        ctypes.string_at(0)
    if ordered(f"abort-{at}"):
        os.abort()
    if ordered(f"killsave-{at}"):
        os.fsync = die_while_saving(os.fsync, step)
    if ordered(f"driver-{at}"):
        die("the driver", int((state["orders"] / "driver").read_text()))
    if ordered(f"freeze-{at}"):
        (state["orders"] / "frozen").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)
    if ordered(f"hang-{at}"):
        (state["orders"] / "hanging").touch()
        time.sleep(600)
    if ordered(f"bug-{at}"):
        raise KeyError("a bug of the user's")
    state["nan"] = state["nan"] or ordered(f"nan-{at}")
    if state["orders"] and (state["orders"] / "slow").exists():
        time.sleep(0.1)
    return 0.97**step


def loss(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets) * (float("nan") if state["nan"] else 1)


def model(info, width):
    return nn.Sequential(
        nn.Conv2d(1, width, 3), nn.BatchNorm2d(width), nn.ReLU(),
        nn.Flatten(), nn.Dropout(0.3), nn.Linear(4 * width, info.num_classes),
    )  # fmt: skip


recipe = Recipe(
    data=data,
    model=model,
    optimizer=lambda params, lr: torch.optim.AdamW(params, lr),
    loss=loss,
    schedule=schedule,
    epochs=3,
    batch_size=12,
    options={"width": 6},
)


def steps_begun():
    """Those of rank 0, once `steps` is ordered."""
    lines = map(str.split, Path("orders/steps").read_text().splitlines())
    return [Begun(int(step), pid, attempt, float(at)) for step, pid, attempt, at in lines]


def exposed_model(info, width):
    network = model(info, width)
    network[4].register_forward_hook(
        lambda layer, *_: die_if_ordered("forward" if layer.training else "evaluation")
    )
    network[5].register_full_backward_hook(lambda *_: die_if_ordered("backward"))
    return network


def exposed_optimizer(params, lr):
    optimizer = torch.optim.AdamW(params, lr)
    optimizer.register_step_post_hook(lambda *_: die_if_ordered("update"))
    return optimizer


def exposed_schedule(step, total):
    """Decays slowly, so that every step of a long run shows in its weights."""
    schedule(step, total)
    if ordered(f"reduction-{rank()}-{step}"):
        UnixSocketGroup.barrier = lambda group: die("reduction")
    return 1 / (1 + step / 100)


exposed = dataclasses.replace(
    recipe, model=exposed_model, optimizer=exposed_optimizer, schedule=exposed_schedule
)
shardable = dataclasses.replace(exposed, optimizer=recipe.optimizer)  # which has no step hook


def in_float64(info, width):
    network = model(info, width).double()
    network.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    return network


precise = dataclasses.replace(recipe, model=in_float64)
