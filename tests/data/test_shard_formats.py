"""Each format gives what its own library reads, or is refused with the cause."""

import csv
import gzip
import hashlib
import json
import os
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from ray_ddp import InputError, read_shards
from ray_ddp.data.classes import class_conflict
from ray_ddp.data.fingerprint import fingerprint
from ray_ddp.data.shards import gzipped, layout
from ray_ddp.data.shards.checks import check_alike, check_missing_values
from tests.data.shard_files import as_row, rows, write_parquet, write_tar, write_tars
from tests.object_server import serving

TEXTS = ["2020-01-01", 'a "b",\nc\r\n', "é кошка", "NA", "", "12"]
# What shows only in a later block must decide the type of the first too.
TABLE = [
    {"id": n, "text": TEXTS[n % 6 * (n > 300)], "x": n if n < 590 else n / 8, "ok": n % 2 == 0}
    for n in range(600)
]


def write_lines(path, samples):
    Path(path).write_text("".join(json.dumps(sample) + "\n" for sample in samples))


def write_csv(path, samples, encoding="utf-8"):
    with open(path, "w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, samples[0])
        writer.writeheader()
        writer.writerows(samples)


def write_arrow(path, samples, new=pa.ipc.new_stream, **options):
    table = pa.Table.from_pylist(samples)
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=50)


WRITERS = {
    "a.jsonl": write_lines,
    "a.csv": write_csv,
    "excel.csv": lambda path, samples: write_csv(path, samples, "utf-8-sig"),
    "a.arrow": write_arrow,
    "a.feather": lambda path, rows: write_arrow(path, rows, pa.ipc.new_file, compression="zstd"),
}


def packed(path):
    Path(f"{path}.gz").write_bytes(gzip.compress(Path(path).read_bytes()))
    os.remove(path)
    return f"{path}.gz"


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_gives_the_rows_that_were_written(name):
    os.mkdir("bucket")
    WRITERS[name](f"bucket/{name}", TABLE)
    dataset = read_shards("bucket")
    assert list(dataset) == TABLE and len(dataset.reader.layout) > 2
    assert {type(row["x"]) for row in dataset} == {float}
    with serving(".") as server:
        assert list(read_shards(server.address("bucket"))) == TABLE
    if name.endswith((".csv", ".jsonl")):
        assert list(read_shards(packed(f"bucket/{name}"))) == TABLE


@pytest.mark.parametrize("memory", [layout.MEMORY_BYTES, 100])
def test_gzipped_and_plain_tars_make_one_set(monkeypatch, memory):
    monkeypatch.setattr(layout, "MEMORY_BYTES", memory)
    write_tars("set")
    path = Path(packed("set/part-002.tar"))
    assert [as_row(sample) for sample in read_shards("set")] == rows()
    os.truncate(path, path.stat().st_size - 4)
    with pytest.raises(InputError, match=r"part-002\.tar\.gz is damaged"):
        read_shards("set")
    monkeypatch.setattr(gzipped, "MAX_BYTES", 5000)
    with pytest.raises(InputError, match="unpacks to over"):
        read_shards(packed("set/part-000.tar"))


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrows_dictionaries_are_followed(new):
    words = [[f"word {n}" * 30 for n in range(count)] for count in (40, 40, 40, 80, 120)]
    batches = [pa.record_batch({"word": pa.array(each * 20).dictionary_encode()}) for each in words]
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    with new("a.arrow", batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    assert [row["word"] for row in read_shards("a.arrow")] == [w for e in words for w in e * 20]
    os.truncate("a.arrow", os.path.getsize("a.arrow") - 8)
    with pytest.raises(InputError, match=r"a\.arrow is damaged"):
        read_shards("a.arrow")


def test_hugging_faces_files_give_their_rows_and_classes():
    datasets = pytest.importorskip("datasets")

    def table(names):
        plain = datasets.Dataset.from_dict({"ids": [[1], [2, 3], []], "label": [0, 1, 1]})
        return plain.cast_column("label", datasets.ClassLabel(names=names))

    table(["neg", "pos"]).save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: {"label": 0})  # leaves a cache-*.arrow
    table(["neg", "pos"]).to_parquet("a.parquet")
    table(["pos", "neg"]).to_parquet("b.parquet")
    for dataset in map(read_shards, ("saved", "saved/*.arrow", "a.parquet")):
        assert (list(dataset), dataset.classes) == (list(table(["neg", "pos"])), ("neg", "pos"))
    assert read_shards("a.parquet", classes=["bad", "good"]).classes == ("bad", "good")
    assert not class_conflict(("bad", "good"), dataset, "validation")
    assert class_conflict(("pos", "neg"), dataset, "validation")
    with pytest.raises(InputError, match=r"b\.parquet for \['pos', 'neg'\]"):
        read_shards("*.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,b\n1,кошка\n".encode("cp1251"), "line 2 on: it is not UTF-8"),
        ("a.csv", b"a;b\n1;2\n", "parted by ';'"),
        ("a.csv", b"A title\na,b\n1,2\n", "Expected 1 columns, got 2"),
        ("a.csv", b"5.1,cat\n4.9,dog\n", "5.1 stands in place of a column's name"),
        ("a.csv", b"a,a\n1,2\n", "two columns are called a"),
        ("a.csv", b'a,b\n1,"x\n2,y\n', "line 2 on: a quote is never closed"),
        ("a.csv", b"a\n" + b"1\n" * 5000 + b"?\n", r"numbers, and also '\?'"),
        ("a.csv", b"a\n1\n2\n" + b"9" * 20, "numbers, and also '999"),
        ("a.jsonl", '{"a": 1}\n'.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b'{"a": 1}\n' * 455 + b'{"a": "1"}\n', "from line 4.. on.*one type"),
        ("a.jsonl", b'{"a": 1}\n{"a": ', "one object on each line"),
        ("a.jsonl", b'{"a": 1}\nnull\n', "line 2 on"),
        ("a.jsonl", b'{"a": ' + b"[" * 10**5 + b"]" * 10**5 + b"}", "nested more than"),
        ("a.jsonl", b'{"a": 18446744073709551615}', "would be rounded"),
        ("a.json", b'[{"a": 1}]', "one object on each line"),
        ("a.txt", b"text", "format=.*as a stream"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_text_that_could_be_misread_is_refused(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_shards(name)


def test_nested_json_has_one_type_from_its_first_line_on():
    early = {"tags": [], "meta": {"day": "2020-01-01", "n": None}, "none": None, "gaps": [None, 1]}
    late = early | {"tags": [["a"]], "meta": {"day": "today", "n": 2**63 - 1}}
    write_lines("a.jsonl", samples := [early] * 200 + [late])
    assert list(read_shards("a.jsonl")) == samples


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_a_table_that_is_one_json_object_is_not_taken_for_a_sample(orient):
    pd.DataFrame({"x": [1, 2, 3]}).to_json("a.json", orient=orient)
    with pytest.raises(InputError, match="lines=True"):
        read_shards("a.json")


def test_csv_as_pandas_and_spreadsheets_save_it():
    Path("a.csv").write_text(',zip,size, n,\n0,01234,5" pipe,NA,\n,,,,\n\n1,00501,6",2,')
    assert list(read_shards("a.csv")) == [
        {"zip": "01234", "size": '5" pipe', "n": None},
        {"zip": "00501", "size": '6"', "n": 2},
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_column_types_settle_what_differs_between_text_files(name):
    WRITERS[name](f"1{name}", [{"x": 1}])
    WRITERS[name](f"2{name}", [{"x": 1.5}])
    with pytest.raises(InputError, match=f"x is float in the shard .*2{name}.*column_types"):
        read_shards(f"*{name}")
    dataset = read_shards(f"*{name}", column_types={"x": "float64"})
    assert repr(list(dataset)) == "[{'x': 1.0}, {'x': 1.5}]"


def test_parquet_files_must_give_the_same_python_types():
    columns = [[None], pa.array([1], pa.int32()), [2], [2.0], ["1"]]
    for number, column in enumerate(columns):
        pq.write_table(pa.table({"y": column}), f"{number}.parquet")
    assert [row["y"] for row in read_shards("{0..2}.parquet")] == [None, 1, 2]
    for number, kind in ((3, "float"), (4, "text")):
        with pytest.raises(InputError, match=f"{kind} in the shard .*{number}.parquet, and int"):
            read_shards(f"{{0,1,{number}}}.parquet")
    with pytest.raises(InputError, match="integer in the training set, and text in the val"):
        check_alike(read_shards("2.parquet"), read_shards("4.parquet"))


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.csv", "a.arrow"])
def test_a_missing_value_is_named_if_the_recipe_fails_on_it(name):
    write = WRITERS.get(name, lambda path, rows: pd.DataFrame(rows, dtype="Int64").to_parquet(path))
    write(f"1{name}", [{"x": n, "y": 1} for n in range(2000)])
    write(f"2{name}", [{"x": n, "y": None if n == 1500 else 1} for n in range(2000)])
    check_missing_values(read_shards(f"*{name}", lambda row: torch.tensor(row["x"])), None)
    with pytest.raises(InputError, match=f"2{name} has no value for y"):
        check_missing_values(read_shards(f"*{name}"), None)


def test_what_is_read_for_a_row_group_does_not_grow_with_their_number():
    def note_bytes(groups):
        pq.write_table(pa.table({"x": range(groups)}), f"{groups}.parquet", row_group_size=1)
        dataset = read_shards(f"{groups}.parquet")
        assert dataset[-1] == {"x": groups - 1}
        index = dataset.reader.index_of(0)
        return len(index.note(*index.scan().blocks[-1].item()[-2:]))

    assert note_bytes(1000) < 1.1 * note_bytes(3)


def test_a_footer_may_give_no_total_of_rows():
    pq.write_table(pa.table({"id": range(6)}), "a.parquet")
    before, _, after = Path("a.parquet").read_bytes().partition(b"\x16\x0c\x19\x1c\x19")
    Path("a.parquet").write_bytes(before + b"\x16\x00\x19\x1c\x19" + after)
    assert pq.read_metadata("a.parquet").num_rows == 0
    assert list(read_shards("a.parquet")) == pq.read_table("a.parquet").to_pylist()


def test_dots_in_a_tars_names_are_not_guessed_at():
    days = [f"cam_2024.01.0{day}" for day in range(1, 6)]
    hidden = [".git/a.txt", "./x/.ipynb_checkpoints/b.jpg"]
    write_tar("a.tar", [(name, b"") for name in (*hidden, *(f"{day}.jpg" for day in days))])
    with pytest.raises(InputError, match="key_ends='last dot'"):
        read_shards("a.tar")
    assert list(read_shards("a.tar", key_ends="last dot")) == [
        {"__key__": d, "jpg": b""} for d in days
    ]
    assert len(read_shards("a.tar", key_ends="first dot")) == 1
    write_tar("b.tar", [(f"{key}.{frame}.jpg", b"") for key in "abc" for frame in (0, 1)])
    assert len(read_shards("b.tar")) == 3


def test_a_parquet_files_digest_is_as_stored_runs_have_it():
    write_parquet("set/lang=en/z=1", [3])
    write_parquet("set/lang=en/z=2", [3])
    content = Path("set/lang=en/z=1/part-000.parquet").read_bytes()
    footer = content[-8 - int.from_bytes(content[-8:-4], "little") :]
    scanned = hashlib.sha256(footer + b"{'z': 1}").hexdigest()
    digest = hashlib.sha256(ascii((len(content), scanned)).encode()).hexdigest()[:12]
    assert fingerprint(read_shards("set"), 0)["shards"][0][:2] == ["z=1/part-000.parquet", digest]
