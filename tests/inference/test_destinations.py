"""What `predict` leaves in a folder of parts, read by pyarrow's own reader."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from ray_ddp import InputError
from ray_ddp.inference import destinations
from ray_ddp.store.folder import open_folder


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(destinations, "PART_ROWS", 4)


def tables(count, fails=False):
    yield from (pa.table({"index": [n, n + 1], "text": ['a,"b', "é"]}) for n in range(0, count, 2))
    if fails:
        raise KeyboardInterrupt


def opened(output="out", format="parquet"):
    return destinations.destination(output, format, open_folder("run"), None, 0)


def write(given, output="out", format="parquet"):
    with opened(output, format) as destination:
        destination.write(given)
        destination.mark_whole()


def read(format="parquet"):
    return pyarrow.dataset.dataset("out", format=format).to_table()


def contents():
    return {path: path.read_bytes() for path in Path("out").iterdir()}


def test_a_repeated_command_leaves_only_its_own_rows():
    for count, format, reader in (
        (22, "parquet", "parquet"),
        (6, "csv", "csv"),
        (10, "jsonl", "json"),
    ):
        write(tables(count), format=format)
        assert read(reader) == pa.concat_tables(tables(count))
    parts = [f"part-00000{n}.jsonl" for n in range(3)]
    assert sorted(os.listdir("out")) == ["_SUCCESS", "_ray_ddp-predict.json", *parts]


def test_a_stopped_command_leaves_whole_parts_and_no_mark():
    write(tables(22))
    before = contents()
    with pytest.raises(KeyboardInterrupt):
        write(tables(2, fails=True))
    assert contents() == before
    with pytest.raises(KeyboardInterrupt):
        write(tables(10, fails=True))
    assert read()["index"].to_pylist() == list(range(8))
    assert not Path("out/_SUCCESS").exists()
    Path("out/.part-000002.parquet.0123abcd.part").write_text("what a kill leaves")
    write(tables(22))
    assert contents() == before


@pytest.mark.parametrize("name", ["part-000001.parquet", "part-000009.csv", "notes.txt", ".lock"])
def test_a_file_that_is_not_ours_stays(name):
    write(tables(10))
    Path("out", name).write_text("mine")
    before = contents()
    with pytest.raises(InputError, match=f"holds {name}, which predict did not write"):
        write(tables(4))
    assert contents() == before


def test_two_commands_do_not_share_a_folder():
    with opened(), pytest.raises(InputError, match="another command is writing"):
        write(tables(4))


def test_a_column_that_changes_its_type_is_not_cut_to_fit():
    with pytest.raises(InputError, match="--format jsonl"):
        write([pa.table({"id": [1, 2, 3, 4]}), pa.table({"id": [0.5]})])


def test_parts_and_single_files_go_to_s3(s3):
    client, bucket, address = s3
    for count in (22, 6):
        write(tables(count), address)
    write(tables(6), address.replace("/runs?", "/one.parquet?"))
    keys = [each["Key"] for each in client.list_objects_v2(Bucket=bucket)["Contents"]]
    parts = ["runs/part-000000.parquet", "runs/part-000001.parquet"]
    assert keys == ["one.parquet", "runs/_SUCCESS", "runs/_ray_ddp-predict.json", *parts]
    one, *others = (
        pq.read_table(pa.BufferReader(client.get_object(Bucket=bucket, Key=key)["Body"].read()))
        for key in ["one.parquet", *parts]
    )
    assert one == pa.concat_tables(others) == pa.concat_tables(tables(6))
