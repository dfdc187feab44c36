"""Time and memory to decode class folders, and loading speed against ImageFolder.

The sources are 32 pixels wide, which is the best case for ImageFolder: it decodes them each epoch.
"""

import concurrent.futures
import multiprocessing
import re
import time
from pathlib import Path
from statistics import fmean

import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks import harness, turns
from benchmarks.workloads.images import cifar_slice
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import Batching, StepSampler
from ray_ddp.launch.machine import usable_cores
from ray_ddp.recipes import images

BATCH = 32


def peak_mb():
    """Not getrusage's peak, which a new process inherits from its parent."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def timed_read(folder, size):
    began = time.perf_counter()
    train, _ = images.data(folder, "resnet18", size, flip=True, skip_bad_images=False)
    return train, time.perf_counter() - began


def decoding(folder, size):
    before, (_, first) = peak_mb(), timed_read(folder, size)
    return f"{first:.1f}", f"{peak_mb() - before:.0f}", f"{timed_read(folder, size)[1]:.1f}"


def epoch_rate(batches, count):
    began = time.perf_counter()
    for _ in batches:
        pass
    return count / (time.perf_counter() - began)


def loading(folder, size, epochs):
    """Both crop, flip and normalise, and may use every core. Their epochs alternate."""
    train, _ = timed_read(folder, size)
    sampler = StepSampler(Batching(len(train), BATCH, BATCH), 0, 1, seed=0)
    own = Loader(train, sampler, 0, torch.device("cpu"))
    steps = [transforms.Resize(size), transforms.RandomCrop(size, size // 8)]
    steps += [transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    steps += [transforms.Normalize(images.IMAGENET.mean, images.IMAGENET.std)]
    dataset = ImageFolder(folder / "train", transforms.Compose(steps))
    loader = DataLoader(dataset, BATCH, True, num_workers=usable_cores(), persistent_workers=True)
    rates = [
        (epoch_rate(own, len(train)), epoch_rate(loader, len(dataset))) for _ in range(1 + epochs)
    ]
    ours, theirs = zip(*rates[1:], strict=True)
    return f"{fmean(ours):,.0f}", f"{fmean(theirs):,.0f}", turns.ratio(ours, theirs)


def measure(args):
    small, rows = cifar_slice(args.data, Path("slice").absolute(), 5000, 1000), []
    whole, spawning = args.data / "cifar10-jpeg", multiprocessing.get_context("spawn")
    for count, folder, size in (60000, whole, 32), (6000, small, 224):
        with concurrent.futures.ProcessPoolExecutor(1, spawning) as pool:  # for a peak of its own
            decoded = pool.submit(decoding, folder, size).result()
        rows.append((f"{count:,}", size, *decoded, *loading(folder, size, args.launches)))
    header = (
        "Images, Size, Decoding s, Peak MB added, Cached start s, Images/s, `ImageFolder`, Gain"
    )
    harness.print_table(header.split(", "), rows)
