"""An image workload on Ray Train, as its own guide sets it up. The runner keeps Ray offline."""

import itertools
import json
import os

import ray.train.torch
from torch.utils.data import DataLoader

from benchmarks.job import Job, Stopwatch

WORKERS = 2


def worker():
    job = Job.given()
    work, stopwatch = job.work(), Stopwatch(job)
    (data, val), bare = work.data(), work.new_model()
    loader = DataLoader(data, job.batch_size // WORKERS, shuffle=True)
    loader, model = ray.train.torch.prepare_data_loader(loader), ray.train.torch.prepare_model(bare)
    optimizer = work.optimizer(model.parameters(), work.lr)
    for batch in itertools.islice(loader, job.steps):
        optimizer.zero_grad()
        work.loss(model, batch).backward()
        optimizer.step()
        stopwatch.tick()
    if ray.train.get_context().get_world_rank() == 0:
        return {"val_loss": work.val_loss(bare, val)}


if __name__ == "__main__":
    result = ray.train.torch.TorchTrainer(
        worker,
        scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
        run_config=ray.train.RunConfig(storage_path=os.path.abspath("ray")),
    ).fit()
    print(json.dumps(result.return_value), flush=True)
