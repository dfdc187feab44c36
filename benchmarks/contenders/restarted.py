"""The workload of studies/goodput.py: as a recipe, and for Ray Train with and without torchft."""

import collections
import datetime
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import ray_ddp

STEPS = Path("steps.txt")
Begun = collections.namedtuple("Begun", "rank step pid at")
SAMPLES, BATCH, WIDTH = 1 << 16, 256, 512
SAVE_EVERY = 200  # steps, for stock Ray Train


def begun():
    lines = map(str.split, STEPS.read_text().split("\n")[:-1])
    return [Begun(int(rank), int(step), int(pid), float(at)) for rank, step, pid, at in lines]


def note(file, rank, step):
    with open(file, "a") as steps:
        steps.write(f"{rank} {step} {os.getpid()} {time.time()}\n")


def data(_path=None):
    inputs = torch.randn(SAMPLES, 64, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :10].argmax(1)), None


def model(_info=None):
    hidden = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    return nn.Sequential(nn.Linear(64, WIDTH), *hidden, nn.Linear(WIDTH, 10))


def optimizer(parameters, lr=1e-3):
    return torch.optim.AdamW(parameters, lr)


def schedule(step, _total):
    if "RANK" in os.environ:
        note(STEPS, os.environ["RANK"], step)
    return 1.0


recipe = ray_ddp.Recipe(data, model, optimizer, schedule=schedule, batch_size=BATCH, epochs=10**4)


def take_step(network, updates, samples, step, rank):
    start = (step * BATCH + rank * BATCH // 2) % SAMPLES
    inputs, labels = samples[start : start + BATCH // 2]
    updates.zero_grad()
    nn.functional.cross_entropy(network(inputs), labels).backward()
    updates.step()


def stock(config):
    import ray.train.torch

    rank, samples, first = ray.train.get_context().get_world_rank(), data()[0], 0
    updates = optimizer((plain := model()).parameters())
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, moments, first = torch.load(f"{folder}/state.pt")
        plain.load_state_dict(weights)
        updates.load_state_dict(moments)
    network = ray.train.torch.prepare_model(plain)
    for step in itertools.count(first):
        note(config["steps"], rank, step)
        take_step(network, updates, samples, step, rank)
        if (step + 1) % SAVE_EVERY == 0:
            with tempfile.TemporaryDirectory() as folder:
                saved = None
                if rank == 0:
                    state = plain.state_dict(), updates.state_dict(), step + 1
                    torch.save(state, f"{folder}/state.pt")
                    saved = ray.train.Checkpoint.from_directory(folder)
                ray.train.report({}, saved)


def with_torchft(config):
    """A step needs both workers, so that it has the whole batch."""
    import ray.train
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    rank, samples = ray.train.get_context().get_world_rank(), data()[0]
    inner = optimizer((plain := model()).parameters())
    patience = datetime.timedelta(seconds=30)
    group = torchft.ProcessGroupGloo(timeout=patience)
    manager = torchft.Manager(
        pg=group,
        min_replica_size=2,
        load_state_dict=lambda s: (plain.load_state_dict(s[0]), inner.load_state_dict(s[1])),
        state_dict=lambda: (plain.state_dict(), inner.state_dict()),
        world_size=1,
        rank=0,
        replica_id=f"worker-{rank}",
        timeout=2 * patience,
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, patience, torch.device("cpu")),
    )
    network = torchft.DistributedDataParallel(manager, plain)
    updates = torchft.Optimizer(manager, inner)
    while True:
        note(config["steps"], rank, manager.current_step())
        take_step(network, updates, samples, manager.current_step(), rank)


if __name__ == "__main__":
    import ray.train.torch
    from ray.train.v2.torch.torchft_config import TorchftConfig

    lighthouse = {"min_replicas": 2, "bind": "127.0.0.1:0"}
    is_stock = sys.argv[1] == "stock"
    ray.train.torch.TorchTrainer(
        stock if is_stock else with_torchft,
        train_loop_config={"steps": str(STEPS.absolute())},
        torch_config=None if is_stock else TorchftConfig(lighthouse, backend="gloo"),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=os.path.abspath("ray"),
            failure_config=ray.train.FailureConfig(max_failures=-1),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()
