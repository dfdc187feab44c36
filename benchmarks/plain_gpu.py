"""The reference workloads as a tuned GPU script, which is the harder yardstick there.

The data lives on the device and is augmented there. It uses cuDNN's autotuning, channels-last,
fused SGD and DDP with bucket views, and never waits for the device. Like the other contenders,
it leaves TF32 as torch has it.

    torchrun --standalone --nproc-per-node 2 plain_gpu.py mnist-cnn DATA --steps 500 --use-gpu
"""

import itertools
import json
import os

import torch
import torch.distributed as dist
from plain_ddp import WARM_UP, WORKLOADS, now
from stopwatch import parse_args
from torch import nn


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


def train(args):
    make_model, make_data, batch, sgd = WORKLOADS[args.workload]
    torch.manual_seed(0)
    images, labels = on_device(make_data(args.data, True), args.device)
    model = make_model().to(args.device, memory_format=torch.channels_last)
    rank, size = dist.get_rank(), dist.get_world_size()
    if size > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), **sgd, fused=True)
    orders = (torch.randperm(len(labels), device=args.device) for _ in itertools.count())
    batches = (indices for order in orders for indices in order[rank::size].split(batch))
    for step, indices in zip(range(1, args.steps + 1), batches, strict=False):
        inputs = augmented(images[indices]) if images.shape[1] == 3 else images[indices]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs / 64 - 2), labels[indices]).backward()
        optimizer.step()
        if step == WARM_UP:
            start = now()
    rate = (args.steps - WARM_UP) * batch * size / (now() - start)
    if rank == 0:
        print(json.dumps({"steps": args.steps, "samples_per_second": rate}), flush=True)


if __name__ == "__main__":
    arguments = parse_args()
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.backends.cudnn.benchmark = True
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    train(arguments)
    dist.destroy_process_group()
