"""Shards as people write them, with pyarrow and tarfile."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SIZES = (31, 7, 90, 12, 55, 3, 42)


def rows(count=sum(SIZES)):  # noqa: B008
    """Sorted by class."""
    noise = np.random.default_rng(0).normal(size=(count, 5))
    labels = [3 * n // count for n in range(count)]
    return [{"id": n, "x": (noise[n] + y).tolist(), "y": y} for n, y in enumerate(labels)]


def parts(samples, sizes):
    ends = np.cumsum(sizes)
    return [samples[end - size : end] for size, end in zip(sizes, ends, strict=True)]


def write_parquet(folder, sizes=SIZES, **options):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, part in enumerate(parts(rows(sum(sizes)), sizes)):
        path = f"{folder}/part-{number:03}.parquet"
        pq.write_table(pa.Table.from_pylist(part), path, **{"row_group_size": 4} | options)


def write_tar(path, files, mode="w", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as archive:
        for name, content in files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_tars(folder, sizes=SIZES):
    for number, part in enumerate(parts(rows(sum(sizes)), sizes)):
        files = [
            (f"{row['id']:05}.{extension}", content)
            for row in part
            for extension, content in (("x", np.array(row["x"]).tobytes()), ("y", b"%d" % row["y"]))
        ]
        write_tar(f"{folder}/part-{number:03}.tar", files)


def as_row(sample):
    """Returns a sample of either format as it is in `rows`."""
    if "__key__" not in sample:
        return sample
    values = np.frombuffer(sample["x"]).tolist()
    return {"id": int(sample["__key__"]), "x": values, "y": int(sample["y"])}
