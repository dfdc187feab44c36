"""Reading shards: the formats, patterns, S3, the cache, and bad files."""

import itertools
import os
import random
import shutil
import signal
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch

from ray_ddp import InputError, StorageError, read_shards, read_tokens
from ray_ddp.data import retry
from ray_ddp.data.fingerprint import changed_shards, fingerprint, same_data
from ray_ddp.data.shards import sets, settings
from ray_ddp.data.shards.cache import BlockCache
from tests.data.shard_files import as_row, rows, write_parquet, write_tar, write_tars
from tests.object_server import serving
from tests.processes import Process

WRITERS = {"parquet": write_parquet, "tar": write_tars}
formats = pytest.mark.parametrize("kind", WRITERS)


@pytest.fixture(autouse=True)
def short_retries(monkeypatch):
    monkeypatch.setattr(retry, "QUICK_SECONDS", 0)
    monkeypatch.setattr(settings, "_current", settings.ShardSettings())


def everything(dataset):
    return [as_row(sample) for sample in dataset]


def flip(path, place):
    content = bytearray(Path(path).read_bytes())
    content[place] ^= 0x55
    Path(path).write_bytes(content)


@formats
def test_every_way_to_name_the_files_gives_the_samples_in_order(kind, s3):
    client, bucket, storage = s3
    WRITERS[kind]("set/train")
    for name in ("_SUCCESS", f".hidden.{kind}"):
        Path("set/train", name).write_text("")
    for path in Path("set/train").iterdir():
        client.put_object(Bucket=bucket, Key=f"runs/{path}", Body=path.read_bytes())
    for root in ("set", f"{storage}/set"):  # as a recipe adds to --data
        listed = [f"{root}/train/part-00[0-2].{kind}", f"{root}/train/part-00{{3,4,5,6}}.{kind}"]
        ends = ("", "/train/", "/train/*", f"/**/part-??[0-9].{kind}", "/t*", "/**")
        for pattern in (*(root + end for end in ends), f"{root}/train/part-{{000..006}}.{kind}"):
            assert len(read_shards(pattern)) == len(rows()), pattern
        assert everything(read_shards(listed)) == rows()
        with pytest.raises(InputError, match=f"part-007.{kind}"):
            read_shards(f"{root}/train/part-{{000..007}}.{kind}")
        with pytest.raises(InputError, match="no shards at"):
            read_shards(f"{root}/*.{kind}")
    local, remote = (fingerprint(read_shards(root), 0) for root in ("set", f"{storage}/set"))
    assert same_data(local, remote)
    in_use = read_shards(f"{storage}/set")
    shutil.rmtree("cache")
    client.put_object(Bucket=bucket, Key=f"runs/set/train/part-006.{kind}", Body=bytes(10**5))
    with pytest.raises(InputError, match=f"part-006.{kind} changed"):
        in_use[-1]


@pytest.mark.parametrize(
    "options",
    [
        {"row_group_size": None},
        {"compression": "zstd", "data_page_version": "2.0", "write_page_index": True},
        {"compression": "none", "use_dictionary": False, "write_statistics": False},
    ],
)
def test_a_row_is_what_pyarrow_reads(options):
    table = pa.table(
        {
            "text": pa.array(["é", None, "b"] * 7).dictionary_encode(),
            "image": [{"bytes": bytes([n]) * n, "path": None} for n in range(21)],
            "ragged": [[[n] * (n % 3)] for n in range(21)],
            "time": pa.array(range(21), pa.timestamp("ms")),
        }
    )
    indexed = table.append_column("__index_level_0__", pa.array(range(21)))
    pq.write_table(indexed, "a.parquet", **{"row_group_size": 5} | options)
    pq.write_table(table.slice(0, 0), "b.parquet")
    assert list(read_shards("*.parquet")) == table.to_pylist()


def test_a_named_range_index_and_a_folders_text_are_as_pandas_reads_them():
    frame = pd.DataFrame({"x": range(6)}, pd.RangeIndex(10, 22, 2, name="id"))
    for code in ("01", "1"):
        os.makedirs(f"set/code={code}")
        frame.to_parquet(f"set/code={code}/part.parquet", row_group_size=4)
    rows = frame.reset_index().to_dict("records")
    expected = [row | {"code": code} for code in ("01", "1") for row in rows]
    assert list(read_shards("set")) == expected


def test_a_partitioned_folder_keeps_its_column():
    pq.write_to_dataset(pa.Table.from_pylist(rows()), "set.parquet", partition_cols=["y"])
    assert list(read_shards("set.parquet")) == rows()


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tars_files_are_grouped_as_webdataset_does(form):
    long = "./v1.0/" + "é" * 90
    names = ["README", "./a.JPG", "./._a.jpg", "./a.seg.png", f"{long}.txt", "__meta__/x.json"]
    write_tar("a.tar", [*((name, name.encode()) for name in names), ("b.cls", b"")], format=form)
    assert list(read_shards("a.tar")) == [
        {"__key__": "./a", "jpg": b"./a.JPG", "seg.png": b"./a.seg.png"},
        {"__key__": long, "txt": f"{long}.txt".encode()},
        {"__key__": "b", "cls": b""},
    ]


@pytest.mark.parametrize(
    ("kind", "spoil"),
    [
        ("tar", lambda path: os.truncate(path, 2048 * 3)),  # between two samples
        ("tar", lambda path: os.truncate(path, 2048 * 3 + 520)),
        ("tar", lambda path: os.truncate(path, 0)),
        ("tar", lambda path: flip(path, 2048 * 3 + 2)),  # a header
        ("tar", lambda path: path.write_bytes(path.read_bytes() * 2)),
        ("parquet", lambda path: os.truncate(path, 900)),
        ("parquet", lambda path: os.truncate(path, 0)),
        ("parquet", lambda path: flip(path, -8)),
        ("parquet", lambda path: flip(path, 4)),  # a page's header
        ("parquet", lambda path: flip(path, 35)),  # a value
    ],
)
def test_a_damaged_shard_is_named(kind, spoil):
    write_tars("set") if kind == "tar" else write_parquet("set", write_page_checksum=True)
    spoil(Path(f"set/part-002.{kind}"))
    with pytest.raises(InputError, match=f"part-002.{kind} is damaged"):
        everything(read_shards("set"))


def read_with_each_byte_of_the_footer_spoilt():
    pq.write_table(pa.table({"x": [1, None, 3]}), "a.parquet", store_schema=False)
    length, named = pq.read_metadata("a.parquet").serialized_size, 0
    good = Path("a.parquet").read_bytes()
    for place, bits in itertools.product(range(-8 - length, -8), (0x15, 0x01)):
        Path("a.parquet").write_bytes(
            good[:place] + bytes([good[place] ^ bits]) + good[place + 1 :]
        )
        try:
            assert len(list(read_shards("a.parquet"))) == 3
        except InputError as error:
            named += "a.parquet is damaged" in str(error)
    assert named > length / 2


def test_no_damage_to_a_footer_aborts_the_process():
    Process(read_with_each_byte_of_the_footer_spoilt).wait()


def test_what_cannot_be_read_as_one_set_is_refused():
    write_parquet("set")
    write_tar("zipped/a.tar.xz", [("a.x", b"1")], "w:xz")
    write_tar("apart.tar", [("a.x", b"1"), ("b.x", b"1"), ("a.y", b"1")])
    pq.write_table(pa.table({"z": [1]}), "other.parquet")
    write_parquet("splits/train")
    write_parquet("splits/test")
    cases = {
        "compressed as a whole": "zipped",
        "not next to each other": "apart.tar",
        "also matches .*apart.tar": ["set", "apart.tar"],
        "other.parquet has the columns z": ["set", "other.parquet"],
        "more than once": ["set", "set/part-001.parquet"],
        "holds both train/part-000": "splits",
        "Use a path or s3://": "gs://bucket/set",
        "Check --data": None,
    }
    for message, pattern in cases.items():
        with pytest.raises(InputError, match=message):
            read_shards(pattern)


@formats
def test_a_shard_that_changes_or_goes_while_in_use_is_named(kind):
    WRITERS[kind]("set")
    dataset = read_shards("set")
    os.remove(f"set/part-000.{kind}")
    Path(f"set/part-006.{kind}").write_bytes(Path(f"set/part-004.{kind}").read_bytes())
    with pytest.raises(InputError, match=f"part-000.{kind} is missing"):
        dataset[0]
    with pytest.raises(InputError, match=f"part-006.{kind} changed"):
        dataset[-1]


@formats
def test_a_copy_is_the_same_data_and_one_changed_byte_is_not(kind):
    write_tars("set") if kind == "tar" else write_parquet("set", compression="none")
    before = fingerprint(read_shards("set"), 0)
    shutil.copytree("set", "copy", copy_function=shutil.copy)
    assert same_data(before, fingerprint(read_shards("copy"), 0))
    path = Path(f"copy/part-002.{kind}")
    flip(path, path.read_bytes().index(np.float64(rows()[60]["x"][1]).tobytes()))
    after = fingerprint(read_shards("copy"), 0)
    assert not same_data(before, after)
    assert changed_shards(before, after) == f" (shards changed: part-002.{kind})"


def test_a_large_shard_that_may_have_been_rewritten_is_other_data_unless_trusted(monkeypatch):
    monkeypatch.setattr(sets, "CHECKSUMMED_BYTES", 0)
    write_parquet("set")
    before = fingerprint(read_shards("set"), 0)
    shutil.copytree("set", "copy")  # which keeps the times
    assert same_data(before, fingerprint(read_shards("copy"), 0))
    os.utime("set/part-003.parquet", (5, 5))
    after = fingerprint(read_shards("set"), 0)
    assert not same_data(before, after)
    assert "part-003.parquet. If they are the same" in changed_shards(before, after)
    assert same_data(before, fingerprint(read_shards("set", trust_copies=True), 0))


def test_failed_reads_are_retried_until_the_timeout():
    write_tars("bucket")
    with serving(".") as server:
        server.faults = ["busy", "cut"]
        dataset = read_shards(server.address("bucket/part-003.tar"))
        assert not server.faults
        assert sum(size for *_, size in server.sent) == os.path.getsize("bucket/part-003.tar")
        server.faults, state = ["AccessDenied", "RequestTimeout"], random.getstate()
        assert as_row(dataset[0]) == rows()[128]
        assert random.getstate() == state  # a fetch ahead must not change a sample's draws
        settings.set_shard_settings(settings.ShardSettings(retry_seconds=0.2))
        server.faults = ["cut"] * 100
        with pytest.raises(StorageError, match=r"cannot read s3://bucket/part-003\.tar"):
            dataset[-1]


@formats
def test_a_spoilt_cache_is_made_again(kind):
    WRITERS[kind]("bucket", (9, 20))
    with serving(".") as server:
        in_use = read_shards(server.address("bucket"))
        for dataset in (lambda: read_shards(server.address("bucket")), lambda: in_use) * 2:
            assert everything(dataset()) == rows(29)
            for number, path in enumerate(Path("cache/shards").glob("*/*")):
                path.write_bytes(bytes(path.stat().st_size * (number % 2)))


def die_in_a_write():
    os.replace = Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    BlockCache(Path("blocks"), 1000).get("killed", lambda: bytes(500), mapped=False)


def test_the_cache_keeps_its_limit_and_what_is_mapped():
    Process(die_in_a_write).wait(-signal.SIGKILL)
    assert os.listdir("blocks") == ["killed.part"]
    cache = BlockCache(Path("blocks"), 1000)
    mapped = cache.get("mapped", lambda: b"m" * 300, mapped=True)
    for number in range(30):
        content = bytes([number]) * (100 if number % 7 else 800)
        assert cache.get(str(number), content.__bytes__, mapped=False) == content
        assert sum(path.stat().st_size for path in Path("blocks").iterdir()) <= 1000
    assert {"mapped", "29"} <= set(os.listdir("blocks")) and mapped == b"m" * 300
    assert not list(Path("blocks").glob("*.part"))
    assert cache.get("29", lambda: pytest.fail("fetched again"), mapped=False) == content


def write_llm_c(path, tokens, magic):
    header = np.array([magic, 1, len(tokens), *[0] * 253], np.int32)
    Path(path).write_bytes(header.tobytes() + tokens.tobytes())


def test_tokens_of_each_kind_of_file():
    short = np.random.default_rng(0).integers(50257, size=9001).astype(np.uint16)
    wide = short.astype(np.uint32) * 3
    short.tofile("nano.bin")
    (short % 7).tofile("few.bin")
    wide.tofile("wide.bin")
    (short % 65).astype(np.uint8).tofile("bytes.bin")
    (masked := np.where(short % 3, short.astype(np.int32), -100)).tofile("masked.bin")
    np.save("long.npy", wide.astype(">i8"))
    write_llm_c("gpt2.bin", short, 20240520)
    write_llm_c("llama.bin", wide, 20240801)
    cases = [
        (read_tokens(["nano.bin", "few.bin"], 100, dtype="uint16"), [short, short % 7]),
        (read_tokens("long.npy", 100), [wide]),
        (read_tokens("bytes.bin", 100, dtype="uint8"), [short % 65]),
        (read_tokens("masked.bin", 100, dtype="int32"), [masked]),
        (read_tokens("{gpt2,llama}.bin", 100), [short, wide]),
        (read_tokens("wide.bin", 100, dtype=np.uint32), [wide]),
    ]
    for dataset, files in cases:
        inputs, targets = map(torch.stack, zip(*dataset, strict=True))
        assert inputs.dtype == targets.dtype == torch.int64 and inputs.shape[1] == 100
        assert inputs.flatten().tolist() == np.concat([each[:-1] for each in files]).tolist()
        assert targets.flatten().tolist() == np.concat([each[1:] for each in files]).tolist()
    assert len(read_tokens("nano.bin", 9000, dtype="uint16")) == 1


def test_tokens_that_would_be_misread_are_refused():
    tokens = np.random.default_rng(0).integers(128_000, size=500)
    tokens.astype(np.uint16).tofile("wide.bin")
    with pytest.raises(InputError, match=r"wide\.bin has no header.*dtype='uint16'"):
        read_tokens("wide.bin", 8)
    Path("odd.bin").write_bytes(bytes(101))
    Path("lit.bin").write_bytes(b"LITPKDS" + bytes(17) + tokens.tobytes())
    safetensors.numpy.save_file({"tokens": tokens}, "a.safetensors")
    write_llm_c("eval.bin", tokens, 20240522)
    torch.save(torch.tensor(tokens), "saved.bin")
    np.save("rows.npy", tokens.reshape(5, -1))
    np.save("cut.npy", tokens)
    os.truncate("cut.npy", 1000)
    np.save("brief.npy", tokens[:8])
    cases = {
        "odd.bin": "101 bytes are not 12 tokens",
        "lit.bin": "header of lit-gpt",
        "a.safetensors": "header of safetensors",
        "eval.bin": "header of llm.c",
        "saved.bin": "archive",
        "rows.npy": "one dimension",
        "cut.npy": "damaged",
        "brief.npy": "takes 9 tokens",
    }
    for name, message in cases.items():
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            read_tokens(name, 8, dtype="int64")
    for context, dtype in ((0, None), (2.5, None), (8, "float32"), (8, torch.int32)):
        with pytest.raises(InputError, match=r"context|dtype must"):
            read_tokens("wide.bin", context, dtype=dtype)
