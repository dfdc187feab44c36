"""The built-in recipes' models and data sets, as people write them with torchvision."""

import functools
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn
from torch.optim import SGD
from torch.utils.data import Dataset
from torchvision import datasets, transforms

from benchmarks.workloads.base import Workload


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


def cifar_slice(data, target, train, test):
    """Copies the first images of each class to `target/cifar10-jpeg`, and returns that."""
    for split, count in (("train", train), ("test", test)):
        for source in (data / "cifar10-jpeg" / split).iterdir():
            folder = target / "cifar10-jpeg" / split / source.name
            folder.mkdir(parents=True)
            for image in sorted(source.iterdir())[: count // 10]:
                shutil.copy(image, folder)
    return target / "cifar10-jpeg"


def _workload(model, read, batch_size, lr, settings, root):
    def data():
        return read(root, True), read(root, False)

    return Workload(data, model, functools.partial(SGD, **settings), lr, batch_size)


mnist_mlp = functools.partial(_workload, mlp, mnist, 16, 0.001, {"momentum": 0.9})
mnist_cnn = functools.partial(_workload, convnet, mnist, 64, 0.01, {"momentum": 0.5})
cifar10_vgg11 = functools.partial(
    _workload, vgg11, Cifar, 128, 0.1, {"momentum": 0.9, "weight_decay": 1e-4}
)
