import pickle
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import functional as tv

from ray_ddp import ArrayDataset, Normalize, RandomCrop, RandomHorizontalFlip, Recipe, fit
from ray_ddp.data.fingerprint import fingerprint, same_data


def images(count, channels=3, side=8):
    torch.manual_seed(0)
    return torch.randint(256, (count, channels, side, side), dtype=torch.uint8)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0.05, 2)), min_size=3, max_size=3))
def test_normalize_agrees_with_torchvision(constants):
    mean, std = zip(*constants, strict=True)
    batch = images(5)
    expected = [tv.normalize(tv.to_tensor(tv.to_pil_image(image)), mean, std) for image in batch]
    torch.testing.assert_close(Normalize(mean, std)(batch), torch.stack(expected))


@pytest.mark.parametrize("size", [8, 64])
def test_each_crop_is_one_of_torchvisions_and_all_of_them_occur(size):
    batch, seen = images(300, side=size), set()
    for image, cropped in zip(batch, RandomCrop(size, padding=2)(batch), strict=True):
        padded = tv.pad(image, 2)
        offsets = ((top, left) for top in range(5) for left in range(5))
        (offset,) = (at for at in offsets if torch.equal(tv.crop(padded, *at, size, size), cropped))
        seen.add(offset)
    assert len(seen) == 25


def test_flip_mirrors_about_half_of_the_images():
    batch = images(400)
    result = RandomHorizontalFlip()(batch)
    flipped, kept = ((result == other).flatten(1).all(1) for other in (tv.hflip(batch), batch))
    assert (flipped ^ kept).all()
    assert 160 < flipped.sum() < 240


def test_a_mapped_set_travels_as_its_path():
    np.save("images.npy", images(2000).numpy())
    dataset = ArrayDataset(np.load("images.npy", mmap_mode="r"), np.zeros(2000, int), rows=[5, 1])
    sent = pickle.dumps(dataset)
    assert len(sent) < dataset.inputs.nbytes / 10
    assert torch.equal(pickle.loads(sent)[0][0], images(2000)[5])


def test_mapped_masks_are_never_copied_whole():
    masks = images(2000, channels=1, side=32)[:, 0]
    np.save("masks.npy", masks.numpy())
    inputs, mapped = np.zeros((2000, 1), np.uint8), np.load("masks.npy", mmap_mode="r")
    tracemalloc.start()
    sent = pickle.dumps(ArrayDataset(inputs, mapped, rows=[5, 1]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mapped.nbytes / 10
    dataset = pickle.loads(sent)
    for each in (dataset, dataset.resident_on(torch.device("cpu"))):
        torch.testing.assert_close(each.batch(np.array([1, 0]))[1], masks[[1, 5]].long())
    wide = ArrayDataset(inputs, masks.long(), rows=[5, 1])
    assert fingerprint(dataset, 0) == fingerprint(wide, 0)


def test_a_mapped_set_larger_than_memory_trains():
    count = 2 * psutil.virtual_memory().total // (3 * 224 * 224)
    with open("sparse.u8", "wb") as file:
        file.truncate(count * 3 * 224 * 224)
    pixels = np.memmap("sparse.u8", np.uint8, "r", shape=(count, 3, 224, 224))
    layers = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 2)
    recipe = Recipe(
        data=lambda path: (ArrayDataset(pixels, np.arange(count) % 2, Normalize([0], [1])), None),
        model=lambda info: torch.nn.Sequential(*layers),
    )
    assert fit(recipe, launcher="inline", max_steps=3).steps == 3


def test_a_resident_copy_gives_the_same_batches():
    dataset = ArrayDataset(images(20), np.arange(20), Normalize([0.5], [2]), rows=range(3, 17))
    indices = np.array([4, 0, 13])
    resident = dataset.resident_on(torch.device("cpu"))
    torch.testing.assert_close(resident.batch(indices), dataset.batch(indices))


def test_fingerprint_notices_one_pixel_but_not_rounding():
    def of(inputs):
        return fingerprint(ArrayDataset(inputs, np.zeros(len(inputs), int)), 0)

    changed = images(500)
    changed[317, 1, 2, 3] ^= 1
    assert not same_data(of(images(500)), of(changed))
    floats = images(500) / 255
    assert same_data(of(floats), of(floats * (1 + 1e-7)))
    assert not same_data(of(floats), of(floats.flip(0)))
