"""Data in the layouts of MNIST and CIFAR-10: a pattern for each class, under noise."""

import struct
from pathlib import Path

import numpy as np
from PIL import Image


def _images(count, shape, seed):
    patterns = np.random.default_rng(0).integers(
        0, 200, (10, shape[0] // 4, shape[1] // 4, *shape[2:])
    )
    labels = np.arange(count) % 10
    noise = np.random.default_rng(seed).integers(0, 56, (count, *shape), np.uint8)
    return patterns.astype(np.uint8).repeat(4, 1).repeat(4, 2)[labels] + noise, labels


def write_mnist(root, train, test):
    raw = Path(root, "MNIST/raw")
    raw.mkdir(parents=True)
    for seed, (name, count) in enumerate([("train", train), ("t10k", test)], 1):
        images, labels = _images(count, (28, 28), seed)
        header = struct.pack(">IIII", 0x803, count, 28, 28)
        (raw / f"{name}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">II", 0x801, count)
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(header + labels.astype(np.uint8).tobytes())
    return Path(root)


def write_cifar10(root, train, test):
    folder = Path(root, "cifar10-jpeg")
    for seed, (name, count) in enumerate([("train", train), ("test", test)], 1):
        for number, (image, label) in enumerate(
            zip(*_images(count, (32, 32, 3), seed), strict=True)
        ):
            (folder / name / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / name / str(label) / f"{number}.jpg")
    return folder
