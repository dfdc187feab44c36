"""The short cuts in reading an ordinary Dataset give the bits of the long way."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, default_collate
from torchvision import datasets, transforms

from ray_ddp import ArrayDataset, Normalize
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import Batching, MicroBatch, StepSampler
from ray_ddp.data.seeding import seed_all
from ray_ddp.data.vision import deferred

PARTS = [[3, 1, 4, 0, 9], [2, 7, 5, 8], [6]]


def assert_reads_as_one_by_one(dataset, collate=None):
    micros = [MicroBatch(2, 0, slot, np.array(part)) for slot, part in enumerate(PARTS)]
    ours = [batch for _, batch in Loader(dataset, micros, 5, torch.device("cpu"), collate)]
    for part, batch in zip(PARTS, ours, strict=True):
        samples = [(seed_all(5, "sample", 2, index), dataset[index])[1] for index in part]
        expected = (collate or default_collate)(samples)
        torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_stride=True)


DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "numpy": lambda: np.random.normal(),
    "random": lambda: random.gauss(0, 1),
    "torch's seed": lambda: float(torch.initial_seed() % 1000),
}


class Drawing:
    def __init__(self, name, drawing):
        self.name, self.drawing = name, drawing

    def __getitem__(self, index):
        return DRAWS[self.name]() if index in self.drawing else 0.0


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("drawing", [(), (7,), (9,), range(10)])
def test_each_sample_draws_from_its_own_seed(name, drawing):
    assert_reads_as_one_by_one(
        Drawing(name, drawing), lambda samples: torch.tensor([*samples, DRAWS[name]()])
    )


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "1"])
@pytest.mark.parametrize(
    "before", [[], [transforms.RandomCrop(5), transforms.RandomVerticalFlip()]]
)
@pytest.mark.parametrize("after", [[], [transforms.Normalize([0.13], [0.31])]])
def test_torchvisions_last_transforms_take_a_whole_batch(tmp_path, mode, before, after):
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(12, 6, 9, 3))):
        (folder := tmp_path / f"images/{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).convert(mode).save(folder / f"{number}.png")
    transform = transforms.Compose([*before, transforms.ToTensor(), *after])
    whole = datasets.ImageFolder(tmp_path / "images", transform, lambda n: n + 1, Image.open)
    dataset = Subset(whole, list(range(11, 0, -1)))
    assert deferred(whole) and deferred(dataset)
    assert_reads_as_one_by_one(dataset)
    assert whole.transform is transform

    whole.transform = transforms.Compose([transform, transforms.RandomErasing(1)])
    assert deferred(whole) is None
    assert_reads_as_one_by_one(dataset)


@pytest.mark.parametrize("relabel", [None, lambda label: label % 2])
def test_mnist_is_read_straight_from_its_tensor(relabel):
    whole = datasets.MNIST.__new__(datasets.MNIST)
    whole.data = torch.randint(256, (12, 7, 5), dtype=torch.uint8)
    whole.targets, whole.target_transform = torch.arange(12, dtype=torch.uint8), relabel
    whole.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.1, 0.3)])
    assert isinstance(deferred(whole)[0], range) == (relabel is None)
    assert_reads_as_one_by_one(Subset(whole, list(range(11, 0, -1))))


@pytest.mark.parametrize("transform", [None, Normalize([0.3, 0.1], [0.2, 0.7])])
def test_arrays_that_are_read_ahead_give_the_same_batches(transform):
    pixels = np.random.default_rng(0).integers(256, size=(700, 2, 9, 9), dtype=np.uint8)
    dataset = ArrayDataset(pixels, np.arange(700), transform)
    sampler = StepSampler(Batching(700, 13, 5), 1, 2, seed=0)

    def read(is_fixed):
        loader = Loader(dataset, sampler, 0, torch.device("cpu"), is_fixed=is_fixed)
        return [(micro.step, micro.slot, batch, torch.rand(())) for micro, batch in loader]

    torch.testing.assert_close(read(True), read(False), rtol=0, atol=0, check_stride=True)
