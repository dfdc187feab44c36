"""The yardstick: a DataLoader, a DistributedSampler and DistributedDataParallel. For torchrun.

With `tuned` it is the script that an expert writes: a fused optimizer, DDP's bucket views and
static graph, pinned batches, and logits only for labels.
"""

import contextlib
import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.job import Job, Stopwatch
from benchmarks.workloads.base import moved


@contextlib.contextmanager
def process_group(job):
    if job.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if job.device == "cuda" else "gloo")
    yield
    dist.destroy_process_group()


def epochs(loader):
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


def train(job, tuned):
    work, stopwatch, ranks = job.work(), Stopwatch(job), dist.get_world_size()
    (data, val), bare = work.data(), work.new_model().to(job.device)
    model = nn.parallel.DistributedDataParallel(
        work.tuned(bare) if tuned else bare, gradient_as_bucket_view=tuned, static_graph=tuned
    )
    optimizer = work.optimizer(bare.parameters(), work.lr, fused=tuned or None)
    loader = DataLoader(
        data,
        job.batch_size // ranks,
        sampler=DistributedSampler(data),
        collate_fn=work.collate,
        pin_memory=tuned and job.device == "cuda",
    )
    for given in itertools.islice(epochs(loader), job.steps):
        optimizer.zero_grad()
        with torch.autocast(job.device, torch.bfloat16, enabled=job.bf16):
            loss = work.loss(model, batch := moved(given, job.device))
        if (own := work.labels(batch)) is not None:
            dist.all_reduce(everyone := own.clone())
            loss = loss * ranks * own / everyone
        loss.backward()
        if work.clip:
            nn.utils.clip_grad_norm_(bare.parameters(), work.clip, foreach=tuned or None)
        optimizer.step()
        stopwatch.tick()
    if dist.get_rank() == 0:
        stopwatch.report(val_loss=work.val_loss(bare, val))


if __name__ == "__main__":
    with process_group(given := Job.given()):
        train(given, tuned="tuned" in sys.argv)
