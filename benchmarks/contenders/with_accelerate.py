"""A workload on Accelerate, with the model, optimizer and loader prepared. For torchrun."""

import itertools

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from benchmarks.job import Job, Stopwatch

if __name__ == "__main__":
    job, accelerator = Job.given(), Accelerator(cpu=True)
    work, stopwatch = job.work(), Stopwatch(job)
    (data, val), bare = work.data(), work.new_model()
    model, optimizer, loader = accelerator.prepare(
        bare,
        work.optimizer(bare.parameters(), work.lr),
        DataLoader(data, job.batch_size // accelerator.num_processes, shuffle=True),
    )
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    for batch in itertools.islice(loader, job.steps):
        optimizer.zero_grad()
        accelerator.backward(work.loss(model, batch))
        if work.clip:
            accelerator.clip_grad_norm_(model.parameters(), work.clip)
        optimizer.step()
        stopwatch.tick()
    if accelerator.is_main_process:
        stopwatch.report(val_loss=work.val_loss(bare, val))
    accelerator.end_training()
