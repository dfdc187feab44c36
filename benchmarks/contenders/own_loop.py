"""A workload as a one-process script with the changed lines, for --script.

It takes the yardstick's batches. With the argument `backward` it uses `run.backward`.
"""

import functools
import sys

from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ray_ddp
from benchmarks.job import Job, Stopwatch


def train(job, shares_backward):
    work = job.work()
    (data, val), model, stopwatch = work.data(), work.new_model(), Stopwatch(job)
    optimizer = work.optimizer(model.parameters(), work.lr)
    order = list(DistributedSampler(data, 1, 0))[: job.batch_size * job.steps]
    run = ray_ddp.start(model=model, optimizer=optimizer)
    for batch in run.batches(DataLoader(data, job.batch_size, sampler=order)):
        optimizer.zero_grad()
        if shares_backward:
            run.backward(functools.partial(work.loss, model), batch)
        else:
            work.loss(model, batch).backward()
        if work.clip:
            nn.utils.clip_grad_norm_(model.parameters(), work.clip)
        optimizer.step()
        stopwatch.tick()
    stopwatch.report(val_loss=work.val_loss(model, val))


if __name__ == "__main__":
    train(Job.given(), "backward" in sys.argv)
