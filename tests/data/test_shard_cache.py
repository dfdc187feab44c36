"""The node's cache is private, and leaves room on its disk."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from ray_ddp import read_shards
from ray_ddp.data.cache import cache_root, cached_images
from ray_ddp.data.shards import atomic
from ray_ddp.data.shards.cache import BlockCache
from tests.data.shard_files import write_tars
from tests.object_server import serving


def open_to_others(root):
    return [
        str(path) for path in (Path(root), *Path(root).rglob("*")) if path.stat().st_mode & 0o77
    ]


def test_the_cache_is_private_also_if_an_older_release_made_it():
    old = (
        f"images/{'a' * 20}/x.u8",
        f"recipes/{'b' * 16}/m.py",
        "shards/blocks/c",
        "shards/b.used",
    )
    for name in old:
        Path("cache", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cache", name).write_text("")
    assert len(open_to_others("cache")) > len(old)
    write_tars("bucket", [5])
    with serving(".") as server:
        read_shards(server.address("bucket"))[0]
    cached_images(Path("bucket"), [], (1, 1, 2, 2), lambda: [np.zeros((1, 2, 2), np.uint8)])
    assert open_to_others("cache") == []


def test_other_things_in_the_caches_folder_are_left_alone():
    for name in ("notes", "images/cats", "shards/index"):
        Path("cache", name).mkdir(parents=True)
    before = set(open_to_others("cache"))
    cache_root()
    assert before - set(open_to_others("cache")) == {"cache/shards/index"}


def test_the_cache_takes_no_more_of_its_disk_than_it_leaves(monkeypatch):
    def used():
        return sum(path.stat().st_size for path in Path("blocks").iterdir())

    usage, cache = shutil.disk_usage("."), BlockCache(Path("blocks"), 10**9)
    for room in (10_000, 3000):  # something else is filling the disk
        monkeypatch.setattr(shutil, "disk_usage", lambda _, n=room: usage._replace(free=n - used()))
        for number in range(40):
            assert cache.get(f"{room}-{number}", lambda: bytes(400), mapped=False) == bytes(400)
            assert 0 < used() <= room / 2


@pytest.mark.parametrize("failing", ["write", "open_private"])
def test_a_full_disk_only_keeps_a_block_out_of_the_cache(monkeypatch, failing):
    def fail(*_):
        with atomic.writing(Path("blocks")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(atomic, failing, fail)
    assert BlockCache(Path("blocks"), 1000).get("a", lambda: b"content", mapped=False) == b"content"
    assert os.listdir("blocks") == []
