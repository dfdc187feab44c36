"""Streams that read a list of shards, which may change between two launches."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch.utils.data import IterableDataset

import ray_ddp
from ray_ddp.data.streams.files import listed_files, lost_files


class Lines(IterableDataset):
    def __init__(self):
        self.files = sorted(Path().glob("*.jsonl"))

    def __iter__(self):
        for file in self.files:
            for row in map(json.loads, file.read_text().splitlines()):
                yield torch.tensor([row["x"] / 100]), row["x"] % 2


@pytest.fixture(autouse=True)
def files(in_own_folder):
    for name in "abc":
        Path(f"{name}.jsonl").write_text("".join(f'{{"x": {n}}}\n' for n in range(80)))


def test_a_resume_without_a_file_that_is_yet_to_be_read_is_refused():
    def fit(**settings):
        recipe = ray_ddp.Recipe(
            lambda _: (Lines(), None), lambda _: torch.nn.Linear(1, 2), epochs=1
        )
        return ray_ddp.fit(recipe, name="run", launcher="inline", batch_size=20, **settings)

    fit(max_steps=2)
    os.rename("c.jsonl", "away")
    with pytest.raises(ray_ddp.InputError, match=r"has lost files.*c\.jsonl"):
        fit()
    os.rename("away", "c.jsonl")
    assert fit().steps == 12


def test_a_shorter_file_of_a_hugging_face_stream_is_lost_and_a_longer_one_is_not():
    def files():
        load = pytest.importorskip("datasets").load_dataset
        return listed_files(load("json", data_files="*.jsonl", streaming=True)["train"].shuffle(0))

    before = files()
    Path("a.jsonl").write_text(Path("a.jsonl").read_text() * 2)
    Path("b.jsonl").write_text('{"x": 0}\n')
    os.rename("c.jsonl", "d.jsonl")
    assert sorted(lost_files(before, files())) == ["b.jsonl", "c.jsonl"]
