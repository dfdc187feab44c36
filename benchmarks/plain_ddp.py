"""The yardstick: the three reference workloads as people write them today.

Per-sample torchvision transforms, DataLoader, DistributedSampler, stock
DistributedDataParallel on gloo. Rank 0 prints one JSON line.

    torchrun --standalone --nproc-per-node 2 plain_ddp.py mnist-mlp DATA --steps 1500
"""

import argparse
import itertools
import json
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision import datasets, transforms

WARM_UP = 3


def mlp():
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 128),
        nn.ReLU(),
        nn.Linear(128, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def convnet():
    return nn.Sequential(
        nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU(),
        nn.Conv2d(10, 20, 5), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU(),
        nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Dropout(), nn.Linear(50, 10),
    )  # fmt: skip


def vgg11():
    layers, width = [], 3
    for stage in ([64], [128], [256, 256], [512, 512], [512, 512]):
        for out in stage:
            layers += [nn.Conv2d(width, out, 3, padding=1), nn.BatchNorm2d(out), nn.ReLU(True)]
            width = out
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))


def mnist(root, train):
    steps = [transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))]
    return datasets.MNIST(root, train=train, transform=transforms.Compose(steps))


class Cifar(Dataset):
    """The JPEG copy, held decoded in memory as torchvision's CIFAR10 holds the original."""

    def __init__(self, root, train):
        folder = datasets.ImageFolder(Path(root, "cifar10-jpeg", "train" if train else "test"))
        self.images = np.stack([np.asarray(image) for image, _ in folder])
        self.labels = folder.targets
        augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        mean, std = np.array([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]]) / 255
        steps = [transforms.ToTensor(), transforms.Normalize(mean, std)]
        self.transform = transforms.Compose(augment + steps if train else steps)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


# model, data, batch per rank, SGD settings
WORKLOADS = {
    "mnist-mlp": (mlp, mnist, 8, {"lr": 0.001, "momentum": 0.9}),
    "mnist-cnn": (convnet, mnist, 32, {"lr": 0.01, "momentum": 0.5}),
    "cifar10-vgg11": (vgg11, Cifar, 64, {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}),
}


def gather_scatter(model):
    """Average each parameter's gradient on rank 0, one gather and one scatter a tensor."""
    root, size = dist.get_rank() == 0, dist.get_world_size()
    for parameter in model.parameters():
        parts = [torch.empty_like(parameter.grad) for _ in range(size)] if root else None
        dist.gather(parameter.grad, parts)
        dist.scatter(parameter.grad, [sum(parts) / size] * size if root else None)


@torch.no_grad()
def scores(model, data):
    model.eval()
    pairs = [(model(x), y) for x, y in DataLoader(data, 256)]
    outputs, labels = map(torch.cat, zip(*pairs, strict=True))
    return {
        "val_loss": nn.functional.cross_entropy(outputs, labels).item(),
        "accuracy": (outputs.argmax(1) == labels).double().mean().item(),
    }


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def train(args):
    make_model, make_data, batch, sgd = WORKLOADS[args.workload]
    torch.manual_seed(args.seed)
    data, bare = make_data(args.data, True), make_model().to(args.device)
    model = nn.parallel.DistributedDataParallel(bare) if args.sync == "ddp" else bare
    optimizer = torch.optim.SGD(model.parameters(), **sgd)
    sampler = DistributedSampler(data, seed=args.seed)
    loader = DataLoader(data, batch, sampler=sampler, num_workers=args.loader_workers)

    def batches():
        for epoch in range(args.epochs):
            sampler.set_epoch(epoch)
            yield from loader

    for step, (x, y) in enumerate(itertools.islice(batches(), args.steps), 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.to(args.device)), y.to(args.device)).backward()
        if args.sync == "gather-scatter":
            gather_scatter(model)
        optimizer.step()
        if step == WARM_UP:
            start = now()
    rate = (step - WARM_UP) * batch * dist.get_world_size() / (now() - start)
    if dist.get_rank() == 0:
        result = {"workload": args.workload, "steps": step, "samples_per_second": round(rate, 1)}
        if args.evaluate:
            result |= scores(bare.cpu(), make_data(args.data, False))
        print(json.dumps(result), flush=True)


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("data", help="holds MNIST/raw and cifar10-jpeg/{train,test}")
    parser.add_argument("--sync", choices=["ddp", "gather-scatter"], default="ddp")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--loader-workers", type=int, default=0)
    parser.add_argument("--evaluate", action="store_true")
    parser.add_argument(
        "--use-gpu", dest="device", action="store_const", const="cuda", default="cpu"
    )
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_args()
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    train(arguments)
    dist.destroy_process_group()
