"""mnist-cnn on shards. `--data` holds train/ and test/, as studies/shards.py writes them."""

import dataclasses

import numpy as np
import torch

from benchmarks.contenders.recipes import built_in
from ray_ddp import read_shards
from ray_ddp.recipes import mnist_cnn

DIGITS = "0123456789"


def images_of(pixels):
    return torch.from_numpy(np.frombuffer(bytearray(pixels), np.uint8).reshape(-1, 1, 28, 28))


def decode_batch(samples):
    """Is the built-in recipe's work: its transform takes a whole batch too."""
    images = images_of(b"".join([sample["image"] for sample in samples]))
    labels = np.array([int(sample["label"]) for sample in samples])
    return mnist_cnn.normalize(images), torch.from_numpy(labels)


def decode_sample(sample):
    return mnist_cnn.normalize(images_of(sample["image"]))[0], int(sample["label"])


def sets(path, transform=None):
    return [read_shards(f"{path}/{part}", transform, classes=DIGITS) for part in ("train", "test")]


by_batch = dataclasses.replace(built_in, data=sets, collate=decode_batch)
by_sample = dataclasses.replace(built_in, data=lambda path: sets(path, decode_sample))
