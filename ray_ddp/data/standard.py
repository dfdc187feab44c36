"""Readers of the standard sets. Each returns two ArrayDatasets of uint8 images.

MNIST and CIFAR-10 have no validation set. Their second set is the official test set, and says so.
"""

import math
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
from torch import Tensor

from ray_ddp.data.arrays import ArrayDataset
from ray_ddp.data.cache import cache_root, cached_images, file_stamps
from ray_ddp.data.download import download_once
from ray_ddp.data.images.folders import subfolders
from ray_ddp.data.images.sets import ImageReader
from ray_ddp.errors import InputError

Transform = Callable[[Tensor], Tensor] | None
Sets = tuple[ArrayDataset, ArrayDataset]

DIGITS = tuple("0123456789")
MNIST_FILES = [
    (f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte") for part in ("train", "t10k")
]
CIFAR_FOLDER = "cifar-10-batches-py"
CIFAR_FILES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch", "batches.meta"]


def read_digits(train_transform: Transform = None, val_transform: Transform = None) -> Sets:
    """Returns scikit-learn's 1,797 digits as two ArrayDatasets. A fifth is for validation."""
    from sklearn.datasets import load_digits  # a slow import, which only this reader needs

    pixels, labels = load_digits(return_X_y=True)
    images = np.rint(pixels * 255 / 16).astype(np.uint8).reshape(-1, 1, 8, 8)
    held_out = np.arange(len(labels)) % 5 == 0
    return (
        ArrayDataset(images[~held_out], labels[~held_out], train_transform, DIGITS),
        ArrayDataset(images[held_out], labels[held_out], val_transform, DIGITS),
    )


def read_mnist(
    path: str | Path | None, train_transform: Transform = None, val_transform: Transform = None
) -> Sets:
    """Returns MNIST's training and test sets from `path/MNIST/raw`, downloaded if absent."""
    root = _data_folder(path)
    names = [name for pair in MNIST_FILES for name in pair]

    def holds_all(folder: Path) -> bool:
        return all((folder / name).is_file() for name in names)

    def download(staging: Path) -> None:
        from torchvision.datasets import MNIST

        MNIST(staging, download=True)

    raw = next(filter(holds_all, (root / "raw", root)), root / "MNIST" / "raw")
    download_once("MNIST", root, "MNIST/raw", "MNIST/raw/*.gz", lambda: holds_all(raw), download)
    return (
        _mnist_set(raw, *MNIST_FILES[0], train_transform),
        _as_test(_mnist_set(raw, *MNIST_FILES[1], val_transform)),
    )


def _as_test(dataset: ArrayDataset) -> ArrayDataset:
    dataset.is_test = True
    return dataset


def _mnist_set(raw: Path, images_file: str, labels_file: str, transform: Transform) -> ArrayDataset:
    images, labels = _map_idx(raw / images_file, (1, 28, 28)), _map_idx(raw / labels_file, ())
    if len(images) != len(labels) or labels.max() > 9:
        raise _damaged(raw / labels_file)
    return ArrayDataset(images, labels, transform, DIGITS)


def _map_idx(path: Path, sample_shape: tuple[int, ...]) -> np.ndarray:
    dimensions = 3 if sample_shape else 1
    header_bytes = 4 + 4 * dimensions
    with path.open("rb") as file:
        header = file.read(header_bytes).ljust(header_bytes, b"\0")
    magic, count = struct.unpack_from(">II", header)
    expected_bytes = header_bytes + count * math.prod(sample_shape)
    if magic != 0x800 + dimensions or not count or path.stat().st_size != expected_bytes:
        raise _damaged(path)
    return np.memmap(path, np.uint8, "r", header_bytes, (count, *sample_shape))


def read_cifar10(
    path: str | Path | None, train_transform: Transform = None, val_transform: Transform = None
) -> Sets:
    """Returns CIFAR-10's two sets, from class folders under `path` or the official files."""
    root = _data_folder(path)
    if root.is_dir() and any(folder.name.lower() == "train" for folder in subfolders(root)):
        reader = ImageReader(root.absolute(), 32, scores_test=True)
        return reader.sets(train_transform, val_transform)

    from torchvision.datasets import CIFAR10

    root = root.parent if root.name == CIFAR_FOLDER else root
    files = [root / CIFAR_FOLDER / name for name in CIFAR_FILES]
    download_once(
        "CIFAR-10",
        root,
        CIFAR_FOLDER,
        CIFAR10.filename,
        lambda: all(file.is_file() for file in files),
        lambda staging: CIFAR10(staging, download=True),
    )
    try:
        train, test = CIFAR10(root, train=True), CIFAR10(root, train=False)
    except RuntimeError:
        raise _damaged(root / CIFAR_FOLDER) from None
    labels, count = train.targets + test.targets, len(train)
    images, _ = cached_images(
        root / CIFAR_FOLDER,
        file_stamps(files),
        (len(labels), 3, 32, 32),
        lambda: (image.transpose(2, 0, 1) for part in (train, test) for image in part.data),
    )
    test_rows = range(count, len(labels))
    return (
        ArrayDataset(images, labels, train_transform, train.classes, range(count)),
        _as_test(ArrayDataset(images, labels, val_transform, train.classes, test_rows)),
    )


def _data_folder(path: str | Path | None) -> Path:
    root = cache_root() / "data" if path is None else Path(path).expanduser()
    if root.is_file():
        raise InputError(f"--data must be a folder for this recipe, but {root} is a file.")
    return root


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged or incomplete. Delete it, and it is downloaded again.")
