"""Recipes that read rows of an `id`, a `label` and three features, and files of such rows."""

import csv
import dataclasses
import io
import json
import os
import signal
import tarfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import torch
from torch import nn
from torch.utils.data import IterableDataset

import ray_ddp

FEATURES, CLASSES = ("a", "b", "c"), ("low", "=mid", "high")
DEADLY = 7.0  # as the first feature, it does what the file `trap` says to the process that sees it


def table(count, seed=0, first=0):
    values = np.random.default_rng(seed).normal(size=(count, 3))
    labels = (values + np.random.default_rng(seed + 1).normal(size=values.shape)).argmax(1)
    columns = {"id": [f"r{n}" for n in range(first, first + count)], "label": labels}
    return pa.table(columns | dict(zip(FEATURES, values.T, strict=True)))


def inputs_of(rows):
    return torch.tensor([rows[name].to_pylist() for name in FEATURES], dtype=torch.float64).T


def write(rows, path):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(rows, path, row_group_size=50)
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(rows, path)
    elif path.suffix == ".csv":
        pyarrow.csv.write_csv(rows, path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows.to_pylist()))
    else:
        with tarfile.open(path, "w") as archive:
            for row in rows.to_pylist():
                for name in row.keys() - {"id"}:
                    member = tarfile.TarInfo(f"{row['id']}.{name}")
                    member.size = len(content := str(row[name]).encode())
                    archive.addfile(member, io.BytesIO(content))
    return str(path.absolute())


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def pair(row):
    return torch.tensor([float(row[n]) for n in FEATURES], dtype=torch.float64), int(row["label"])


class Model(nn.Linear):
    def __init__(self, outputs=3):
        super().__init__(3, outputs, dtype=torch.float64)

    def forward(self, inputs):
        if inputs.is_cpu and (inputs[:, 0] == DEADLY).any() and Path("trap").exists():
            spring_trap()
        return super().forward(inputs)


def spring_trap():
    action = Path("trap").read_text()
    with open("trapped", "a") as file:
        print(os.getpid(), file=file)
    if action == "kill once":
        os.unlink("trap")
    if action == "fail":
        raise ZeroDivisionError("in the model")
    time.sleep(600) if action == "hang" else os.kill(os.getpid(), signal.SIGKILL)


def with_trap(rows, at, action):
    Path("trap").write_text(action)
    first = rows["a"].to_pylist()
    first[at] = DEADLY
    return rows.set_column(rows.column_names.index("a"), "a", pa.array(first))


class Lines(IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        for batch in pq.ParquetFile(self.path).iter_batches():
            for row in batch.to_pylist():
                yield {"id": row["id"], "x": pair(row)[0], "label": row["label"]}


def shards(path):
    return [ray_ddp.read_shards(f"{path}/{n}*", pair, classes=CLASSES) for n in ("train", "val")]


def of_ray_data(path):
    import ray.data

    def stacked(rows):
        return {
            "id": rows["id"],
            "x": np.stack([rows[n] for n in FEATURES], 1),
            "label": rows["label"],
        }

    return [
        ray.data.read_parquet(f"{path}/{n}.parquet").map_batches(stacked) for n in ("train", "val")
    ]


def by_name(model, batch):
    return model(batch["x"]), batch["label"]


recipe = ray_ddp.Recipe(shards, lambda info: Model(), epochs=1, batch_size=16, lr=0.3)
streamed = dataclasses.replace(
    recipe,
    data=lambda path: [Lines(f"{path}/{n}.parquet") for n in ("train", "val")],
    forward=by_name,
)
on_ray_data = dataclasses.replace(streamed, data=of_ray_data)


def fit(folder, given=f"{__file__}:recipe", suffix="parquet"):
    """Returns the run's path. Its data is in `folder`, with 45 rows for validation."""
    write(table(64), f"{folder}/train.{suffix}")
    write(table(45, 2), f"{folder}/val.{suffix}")
    where = {"storage_path": f"{folder}-runs", "name": "run", "cpus_per_worker": 1}
    return ray_ddp.fit(given, data=folder, launcher="inline", **where).path


def expected(run, rows):
    """Returns the scores of a plain linear layer with the run's last weights."""
    weights = torch.load(Path(run, "model.pt"))
    return inputs_of(rows) @ weights["weight"].T + weights["bias"]


def assert_classified(found, scores, classes=CLASSES):
    assert found["label"].to_pylist() == [classes[n] for n in scores.argmax(1)]
    np.testing.assert_allclose(found["confidence"], scores.softmax(1).amax(1), rtol=1e-6)
