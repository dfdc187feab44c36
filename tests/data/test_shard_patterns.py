"""A pattern gives the rows of the set, each once, or is refused."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_ddp import InputError, read_shards
from tests.object_server import serving


def write(*names):
    for name in names:
        Path("bucket", name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"name": [name]}), f"bucket/{name}")


@pytest.fixture(params=["disk", "s3"])
def read(request):
    with serving(".") as server:
        root = "bucket" if request.param == "disk" else server.address("bucket")
        yield lambda pattern, **options: list(read_shards(f"{root}/{pattern}", **options))


def names(rows):
    return [row["name"] for row in rows]


def test_what_is_hidden_at_any_level_is_left_out(read):
    write("set [v2]/a/0.parquet", "set [v2]/_temporary/0.parquet", "set [v2]/.old/b/0.parquet")
    Path("bucket/set [v2]/labels.csv").write_text("a\n1\n")
    for pattern in ("", "/**/*.parquet", "/*/*.parquet"):
        assert names(read(f"set [v2]{pattern}")) == ["set [v2]/a/0.parquet"]
    assert len(read("set [v2]/_temporary")) == 1


@pytest.mark.parametrize(
    "log", ["_delta_log/0.json", "_spark_metadata/0", ".hoodie/a", "metadata/v1.metadata.json"]
)
def test_a_table_with_a_log_is_read_only_by_its_files_names(read, log):
    write("lake/table/data/day=1/a.parquet", f"lake/table/{log}")
    for pattern in ("lake", "lake/table", "**/*.parquet", "lake/table/data/day=1/*.parquet"):
        with pytest.raises(InputError, match=r"lake/table is .*deleted and replaced rows"):
            read(pattern)
    assert len(read("lake/table/data/day=1/a.parquet")) == 1


def test_links_add_no_row_twice():
    write("set/v2/a.parquet", "outside.parquet", "blobs/b")
    links = {"latest": "v2", "self": ".", "v2/up": "../..", "b.parquet": "../blobs/b"}
    for name, target in links.items():
        os.symlink(target, f"bucket/set/{name}")
    for pattern in ("bucket/set", "bucket/set/**/*.parquet"):
        assert names(read_shards(pattern)) == ["blobs/b", "set/v2/a.parquet"]


def test_a_numbered_shard_that_the_pattern_wants_must_be_there(read):
    write(*(f"set/train-0000{n}-of-00004.parquet" for n in (0, 1, 2)))
    for pattern in ("set", "set/train-*", "s*", "**/*.parquet"):
        with pytest.raises(InputError, match=r"lacks \S+/train-00003-of-00004\.parquet"):
            read(pattern)
    assert len(read("set/train-0000[01]-*")) == len(read("set/train-0000{1..2}-of-*")) == 2
    write("set/train-00004-of-00004.parquet", "set/train-00003-of-00004.parquet")
    os.remove("bucket/set/train-00000-of-00004.parquet")
    assert len(read("set")) == 4
    write("set/train-00000-of-00001.parquet")
    with pytest.raises(InputError, match="two writings"):
        read("set")


def test_the_folders_under_the_pattern_are_columns(read):
    write("a/lang=en/label=train/0.parquet", "a/lang=en/label=test tube/0.parquet")
    assert read("a") == pq.read_table("bucket/a").to_pylist()
    write("b/label=0/0.parquet", "b/label=x/0.parquet")
    with pytest.raises(InputError, match="label=x is no integer"):
        read("b")
    for pattern in ("b", "b/label=0*"):
        assert read(pattern, column_types={"label": "string"})[0]["label"] == "0"
    write("c/split=train/0.parquet", "c/split=test/0.parquet")
    with pytest.raises(InputError, match="holds both"):
        read("c")


def test_files_without_an_extension_need_their_format(read):
    write("set/000000_0", "set/_SUCCESS")
    for pattern in ("set", "set/*"):
        with pytest.raises(InputError, match="format="):
            read(pattern)
        assert names(read(pattern, format="parquet")) == ["set/000000_0"]
