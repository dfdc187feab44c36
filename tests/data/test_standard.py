import concurrent.futures
import dataclasses
import functools
import gzip
import hashlib
import http.server
import pickle
import struct
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torchvision.datasets import CIFAR10, MNIST

import ray_ddp
from ray_ddp import InputError, read_cifar10, read_digits, read_mnist
from ray_ddp.data.sets import sets_of
from ray_ddp.recipes import mnist_mlp
from tests import synthetic


def md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


@pytest.fixture
def served():
    """The folder `served` on a loopback server: its address, and the paths asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    Path("served").mkdir()
    handler = functools.partial(Handler, directory=Path("served").absolute())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", asked
        server.shutdown()


@pytest.fixture
def mnist_server(served, monkeypatch):
    generator = np.random.default_rng(0)
    for part, count in (("train", 70), ("t10k", 20)):
        images = struct.pack(">IIII", 0x803, count, 28, 28) + generator.bytes(count * 784)
        labels = struct.pack(">II", 0x801, count) + bytes(n % 10 for n in range(count))
        Path(f"served/{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        Path(f"served/{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    monkeypatch.setattr(MNIST, "mirrors", [served[0]])
    monkeypatch.setattr(MNIST, "resources", [(n, md5(f"served/{n}")) for n, _ in MNIST.resources])
    return served[1]


def test_digits_are_scikit_learns():
    train, val = read_digits()
    theirs = load_digits()
    assert len(train) + len(val) == 1797
    assert (val.targets == theirs.target[::5]).all()
    assert np.allclose(val.inputs[:, 0] / 255 * 16, theirs.images[::5], atol=0.04)


def test_mnist_is_downloaded_once_however_many_ask(mnist_server):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(read_mnist, ["my data"] * 3))
    asked = len(mnist_server)
    read_mnist("one reader")
    assert len(mnist_server) == 2 * asked
    theirs = MNIST("my data")
    for train, _ in results:
        assert (train.inputs[:, 0] == theirs.data.numpy()).all()
        assert (train.targets == theirs.targets.numpy()).all()
        assert isinstance(train.inputs, np.memmap)


def test_a_truncated_download_leaves_nothing_and_the_next_one_works(mnist_server):
    archive = Path("served/t10k-images-idx3-ubyte.gz")
    whole = archive.read_bytes()
    archive.write_bytes(whole[:500])
    with pytest.raises(InputError, match="download failed"):
        read_mnist("data")
    assert not Path("data/MNIST").exists()
    archive.write_bytes(whole)
    assert len(read_mnist("data")[1]) == 20


def test_no_network_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(MNIST, "mirrors", ["http://127.0.0.1:9/"])
    with pytest.raises(InputError, match=r"MNIST is not in .* Check the network"):
        read_mnist("data")


def test_a_half_extracted_file_is_named(mnist_server):
    read_mnist("data")
    file = Path("data/MNIST/raw/train-images-idx3-ubyte")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match="train-images-idx3-ubyte is damaged"):
        read_mnist("data")


@pytest.mark.parametrize(("recipe", "parameters"), [("mnist-mlp", 109_386), ("mnist-cnn", 21_840)])
def test_mnist_recipes_train(mnist_server, recipe, parameters):
    result = ray_ddp.fit(recipe, data="data", epochs=1, launcher="inline")
    assert sum(p.numel() for p in ray_ddp.load_model(result).parameters()) == parameters
    assert result.summary["val_samples"] == 20


class WorseAndWorse(ray_ddp.Callback):
    def after_evaluation(self, run):
        run.scores["val_accuracy"] = 1 / run.step


def test_the_test_set_picks_no_weights_and_stops_no_run():
    recipe = dataclasses.replace(mnist_mlp.recipe, callbacks=[WorseAndWorse()])
    settings = {"data": synthetic.write_mnist("data", 32, 10), "launcher": "inline", "epochs": 3}
    result = ray_ddp.fit(recipe, **settings)
    best, last = (ray_ddp.load_model(result, each).state_dict() for each in ("best", "last"))
    torch.testing.assert_close(best, last, rtol=0, atol=0)
    with pytest.raises(InputError, match=r"early-stop-patience needs .* only a test set"):
        ray_ddp.fit(recipe, early_stop_patience=1, **settings)
    with pytest.raises(InputError, match=r"`best` needs .* only a test set"):
        ray_ddp.fit(dataclasses.replace(recipe, best="min:loss"), **settings)


def test_a_test_set_that_stands_in_for_validation_is_known_as_one():
    train, test = read_cifar10(synthetic.write_cifar10("data", 20, 10))
    assert (len(train), len(test)) == (20, 10)
    assert sets_of(lambda: (train, test)).val_is_test
    assert sets_of(lambda: {"train": [1], "test": [2]}).val_is_test
    assert not sets_of(lambda: {"train": [1], "dev": [2], "test": [3]}).val_is_test
    assert not sets_of(lambda: ([1], None)).val_is_test


def test_cifar10_from_the_official_archive(served, monkeypatch):
    folder = Path(CIFAR10.base_folder)
    folder.mkdir()
    generator = np.random.default_rng(0)
    for name, _ in CIFAR10.train_list + CIFAR10.test_list:
        batch = {"data": generator.integers(0, 256, (2, 3072), np.uint8), "labels": [1, 7]}
        (folder / name).write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    with tarfile.open(f"served/{CIFAR10.filename}", "w:gz") as archive:
        archive.add(folder)
    for listing in ("train_list", "test_list"):
        sums = [(name, md5(folder / name)) for name, _ in getattr(CIFAR10, listing)]
        monkeypatch.setattr(CIFAR10, listing, sums)
    monkeypatch.setattr(CIFAR10, "meta", {**CIFAR10.meta, "md5": md5(folder / "batches.meta")})
    monkeypatch.setattr(CIFAR10, "url", served[0] + CIFAR10.filename)
    monkeypatch.setattr(CIFAR10, "tgz_md5", md5(f"served/{CIFAR10.filename}"))

    train, val = read_cifar10("data")
    theirs = CIFAR10("data", train=False)
    assert (len(train), len(val), val.is_test) == (10, 2, True)
    assert torch.equal(val[1][0], torch.from_numpy(theirs.data[1]).permute(2, 0, 1))
    result = ray_ddp.fit("cifar10-vgg11", data="data", max_steps=1, launcher="inline")
    assert sum(p.numel() for p in ray_ddp.load_model(result).parameters()) == 9_231_114
