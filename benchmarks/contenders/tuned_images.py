"""An image workload as a tuned GPU script, which is the harder yardstick there. For torchrun.

The data lives on the device and is augmented there. It uses cuDNN's autotuning, channels-last,
fused SGD and DDP with bucket views, and never waits for the device.
"""

import itertools

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.contenders.ddp import process_group
from benchmarks.job import Job, Stopwatch


def on_device(data, device):
    if hasattr(data, "images"):
        images, labels = (
            torch.from_numpy(data.images).permute(0, 3, 1, 2),
            torch.tensor(data.labels),
        )
    else:
        images, labels = data.data[:, None], data.targets
    return images.to(device), labels.to(device)


def augmented(images):
    count, device = len(images), images.device
    windows = nn.functional.pad(images, [4] * 4).unfold(2, 32, 1).unfold(3, 32, 1)
    top, left = torch.randint(9, (2, count), device=device)
    cropped = windows[torch.arange(count, device=device), :, top, left]
    return cropped.where(torch.rand(count, 1, 1, 1, device=device) < 0.5, cropped.flip(-1))


def train(job):
    work, stopwatch = job.work(), Stopwatch(job)
    images, labels = on_device(work.data()[0], job.device)
    model = work.new_model().to(job.device, memory_format=torch.channels_last)
    rank, size = dist.get_rank(), dist.get_world_size()
    if size > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = work.optimizer(model.parameters(), work.lr, fused=True)
    orders = (torch.randperm(len(labels), device=job.device) for _ in itertools.count())
    batches = (each for order in orders for each in order[rank::size].split(job.batch_size // size))
    for indices in itertools.islice(batches, job.steps):
        inputs = augmented(images[indices]) if images.shape[1] == 3 else images[indices]
        optimizer.zero_grad()
        work.loss(model, (inputs / 64 - 2, labels[indices])).backward()
        optimizer.step()
        stopwatch.tick()
    if rank == 0:
        stopwatch.report()


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    with process_group(given := Job.given()):
        train(given)
