"""Hugging Face's streaming data sets, from local files."""

import functools
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, IterableDatasetDict, interleave_datasets, load_dataset
from datasets.distributed import split_dataset_by_node
from torch import nn

import ray_ddp
from ray_ddp import Recipe
from tests import runs
from tests.engine.streams import plain_loop, samples
from tests.engine.test_streams import assert_gives, fit  # noqa: F401
from tests.processes import run_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def shards(monkeypatch):
    monkeypatch.setattr("datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)
    for seed, count in enumerate((37, 9, 54, 11)):
        rows = [{"x": x.tolist(), "label": int(y)} for x, y in samples(count, seed)]
        pq.write_table(pa.Table.from_pylist(rows), f"{seed}.parquet", row_group_size=10)


def data(change, _path=None):
    files = {"train": [f"{n}.parquet" for n in range(3)], "validation": "3.parquet"}
    splits = load_dataset("parquet", data_files=files, streaming=True)
    splits = splits.cast_column("label", ClassLabel(names=["cat", "dog", "eel"]))
    splits["train"] = change(splits["train"])
    return IterableDatasetDict(splits).with_format("torch")


def model(info):
    return nn.Linear(5, info.num_classes if info else 3)


def recipe_of(change):
    return Recipe(functools.partial(data, change), model, epochs=2, batch_size=8)


def expected(change):
    return plain_loop(
        Recipe(
            lambda path: list(data(change).values()),
            model,
            forward=lambda model, batch: (model(batch["x"]), batch["label"]),
            epochs=2,
            batch_size=8,
        )
    )


def rarely_shuffled(stream):
    """A resume's first samples would not show that the buffer is lost."""
    parts = [stream, stream.shuffle(seed=0, buffer_size=20)]
    return interleave_datasets(parts, [0.97, 0.03], seed=0)


@pytest.mark.parametrize(
    ("change", "way"),
    [
        (
            lambda stream: stream.map(lambda rows: rows, batched=True, batch_size=7).take(90),
            "state",
        ),
        (lambda stream: stream.shuffle(seed=0, buffer_size=20), "replay"),
        (rarely_shuffled, "replay"),
    ],
)
def test_a_resume_uses_the_state_only_where_that_is_whole(fit, change, way):  # noqa: F811
    said = "A resume loads its state_dict" in fit(recipe_of(change), max_steps=17)
    fit(recipe_of(change))
    assert (said, runs.summary("run")["stream_resume"]) == (way == "state", way)
    assert_gives("run", expected(change))
    assert ray_ddp.load_run("runs/run").info.classes == ("cat", "dog", "eel")


def by_node(stream):
    return split_dataset_by_node(stream, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def train_by_node():
    ray_ddp.fit(recipe_of(by_node), name="run")


def test_a_stream_that_is_split_by_node_is_read_whole():
    run_ranks(2, target=train_by_node)
    assert_gives("run", expected(lambda stream: stream))
