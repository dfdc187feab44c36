"""Training on shards: against a plain loop, on other workers, resumed, and from S3."""

import collections
import dataclasses
import functools
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset, default_collate

import ray_ddp
from ray_ddp import InputError, Recipe, read_shards, read_tokens
from ray_ddp.data import retry, sampler
from ray_ddp.data.seeding import derive
from ray_ddp.data.shards import layout, settings
from ray_ddp.data.shards.order import BlockOrder
from tests import runs
from tests.data.shard_files import as_row, rows, write_parquet, write_tars
from tests.engine.workloads import awkward
from tests.object_server import serving
from tests.processes import Process, run_ranks, start_ranks

BATCH = 22


@pytest.fixture(autouse=True)
def own_settings(monkeypatch):
    monkeypatch.setattr(settings, "_current", settings.ShardSettings())


def pair(sample):
    row = as_row(sample)
    return torch.tensor(row["x"], dtype=torch.float64), row["y"]


def noisy(sample):
    inputs, label = pair(sample)
    sample.clear()  # which must not show in a later reading
    return inputs + torch.rand(5) + np.random.rand(), label


def linear(info):
    return nn.Linear(5, 3).double()


def sets(transform, path):
    return read_shards(path, transform, classes="abc"), read_shards(path, pair)


plain = Recipe(
    data=functools.partial(sets, pair),
    model=linear,
    optimizer=lambda params, lr: torch.optim.SGD(params, lr),
    epochs=2,
    batch_size=BATCH,
    lr=0.1,
)
augmented = dataclasses.replace(plain, data=functools.partial(sets, noisy))
train_only = dataclasses.replace(plain, data=lambda path: (read_shards(path, pair), None), epochs=1)
language = dataclasses.replace(
    plain,
    data=lambda path: (read_tokens("tokens.bin", 6, dtype="uint16"), None),
    model=lambda info: nn.Embedding(9, 9).double(),
    loss=lambda scores, targets: cross_entropy(scores.flatten(0, 1), targets.flatten()),
)


def fit(recipe, name, **more):
    return ray_ddp.fit(recipe, name=name, launcher="inline", **more)


def fit_each(cases):
    for name, (recipe, more) in cases.items():
        ray_ddp.fit(globals()[recipe], name=name, **more)


def plain_loop(recipe, samples, path):
    """Takes only the order from ray_ddp. The samples are those that were written."""
    blocks = recipe.data(path)[0].reader.layout
    torch.manual_seed(0)
    model = recipe.model(None)
    optimizer = torch.optim.SGD(model.parameters(), recipe.lr)
    for epoch in range(recipe.epochs):
        order = BlockOrder(blocks, derive(0, "order", epoch))[:].tolist()
        order = order if recipe.shuffle else sorted(order)
        assert sorted(order) == list(range(len(samples)))
        for batch in torch.utils.data.BatchSampler(order, BATCH, recipe.drop_last):
            inputs, targets = default_collate([samples[index] for index in batch])
            optimizer.zero_grad()
            (recipe.loss or cross_entropy)(model(inputs), targets).backward()
            optimizer.step()
    return model


def assert_gives(run, model):
    torch.testing.assert_close(runs.weights(run), model.state_dict(), rtol=0, atol=1e-9)


def test_a_run_is_a_plain_loops_on_any_workers_and_across_a_resume():
    write_parquet("parquet")
    write_tars("tar")
    tokens = torch.randint(9, (6 * 700 + 4,), generator=torch.Generator().manual_seed(0))
    tokens.numpy().astype(np.uint16).tofile("tokens.bin")
    exact = {"data": "tar", "reproducible": True}
    cases = {
        "parquet": ("plain", {"data": "parquet"}),
        "tar": ("plain", {"data": "tar"}),
        "tokens": ("language", {}),
        "bits": ("augmented", exact),
    }
    run_ranks(3, {n: (r, m | {"max_steps": 14}) for n, (r, m) in cases.items()}, target=fit_each)
    shutil.move(shutil.copytree("parquet", "copy", copy_function=shutil.copy), "moved")
    cases["parquet"] = "plain", {"data": "moved"}
    output = run_ranks(1, cases | {"whole": ("augmented", exact)}, target=fit_each)
    assert output.count("Resuming at step 14") == 4 and "Warning" not in output
    samples = [pair(row) for row in rows()]
    inputs, labels = default_collate(samples)
    for kind in ("parquet", "tar"):
        last = plain_loop(plain, samples, kind)
        loss = cross_entropy(last(inputs), labels).item()
        assert runs.metrics(kind)[-1]["val_loss"] == pytest.approx(loss, abs=1e-6)
    windows = [(run[:-1], run[1:]) for run in tokens.unfold(0, 7, 6)]
    assert_gives("tokens", plain_loop(language, windows, None))
    runs.assert_same_bits("bits", "whole")
    saved = ray_ddp.load_run("runs/tar")
    assert saved.info.classes == ("a", "b", "c")
    torch.testing.assert_close(saved.predict(read_shards("tar", pair)), saved.model(inputs))


@pytest.mark.parametrize("fields", [{"shuffle": False}, {"drop_last": True}, {"length": len}])
def test_the_recipes_other_fields_apply(fields):
    write_parquet("set")
    recipe = dataclasses.replace(train_only, **fields)
    fit(recipe, "run", data="set", micro_batch_size=5)
    assert_gives("run", plain_loop(recipe, [pair(row) for row in rows()], "set"))


def test_a_resume_names_the_shards_that_differ():
    write_parquet("set")
    fit(train_only, "run", data="set", max_steps=2)
    os.remove("set/part-005.parquet")
    shutil.copy("set/part-001.parquet", "set/part-003.parquet")
    with pytest.raises(InputError, match=r"missing: part-005\.parquet; changed: part-003\.parquet"):
        fit(train_only, "run", data="set")


def cached_bytes():
    return sum(path.stat().st_size for path in Path("cache/shards").glob("*/*"))


def test_a_node_fetches_each_block_once_and_a_resume_only_what_is_left():
    write_tars("bucket", [400, 1200, 100, 700])
    total = sum(path.stat().st_size for path in Path("bucket").iterdir())
    with serving(".") as server:
        more = {"data": server.address("bucket"), "cache_limit": total / 5e9, "batch_size": 48}
        blocks = read_shards(more["data"]).reader.layout
        assert sum(size for *_, size in server.sent) == total  # for the index
        server.sent.clear()
        run_ranks(2, {"run": ("train_only", more | {"max_steps": 40})}, target=fit_each)
        assert max(collections.Counter(server.sent).values()) <= 2  # those that the dry run reads
        assert len(server.sent) < 1.05 * len(blocks)
        assert 0 < cached_bytes() <= total / 5
        shutil.rmtree("cache/shards/blocks")
        server.sent.clear()
        fit(train_only, "run", **more)
    left = set(blocks.blocks_of(BlockOrder(blocks, derive(0, "order", 0))[40 * 48 :]))
    assert len(left) <= len(server.sent) <= len(left) + 16 < len(blocks) / 2
    fit(train_only, "local", **more | {"data": "bucket"})
    torch.testing.assert_close(runs.weights("run"), runs.weights("local"))


def test_a_set_too_large_for_memory_is_mapped_from_a_cache_that_must_hold_it(monkeypatch, capsys):
    write_parquet("set", [40] * 60, row_group_size=None)
    monkeypatch.setattr(layout, "MEMORY_BYTES", 10_000)
    with pytest.raises(InputError, match=r"24 blocks side by side.*--cache-limit (\S+),") as error:
        fit(train_only, "run", data="set", cache_limit=1e-5)
    limit = float(str(error.value).split("--cache-limit ")[1].split(",")[0])
    recipe = dataclasses.replace(train_only, length=len)
    fit(recipe, "run", data="set", cache_limit=limit)
    assert 0 < cached_bytes() <= limit * 1e9 and list(Path("cache").rglob("*-decoded"))
    output = "".join(capsys.readouterr())
    assert "`length` is not used in training" in output and "Warning" not in output
    assert_gives("run", plain_loop(recipe, [pair(row) for row in rows(2400)], "set"))


def test_random_access_needs_a_set_that_fits_in_memory(monkeypatch):
    write_parquet("set")
    in_memory = [pair(row) for row in rows()]
    variants = {
        "Subset": lambda read: {"data": lambda path: (Subset(read(), range(0, 240, 2)), None)},
        "sample_weights": lambda read: {
            "data": lambda path: (read(), None),
            "sample_weights": lambda train: range(240),
        },
    }
    for name, fields in variants.items():
        recipe = dataclasses.replace(train_only, **fields(lambda: read_shards("set", pair)))
        fit(recipe, name)
        fit(dataclasses.replace(train_only, **fields(lambda: in_memory)), f"{name}-listed")
        runs.assert_same_bits(name, f"{name}-listed")
        with monkeypatch.context() as patch, pytest.raises(InputError, match=f"{name}.*at random"):
            patch.setattr(layout, "MEMORY_BYTES", 100)
            fit(recipe, "refused")


def test_a_very_large_set_gets_the_lazy_shuffle_and_resumes(monkeypatch):
    fit(awkward, "listed")
    monkeypatch.setattr(sampler, "MAX_LISTED_SAMPLES", 10)
    for name, max_steps in (("lazy", None), ("new", 2), ("new", None)):
        fit(awkward, name, max_steps=max_steps)
    runs.assert_same_bits("new", "lazy")
    assert runs.figures("lazy") != runs.figures("listed")


@pytest.mark.slow
def test_loader_processes_and_evaluate_read_from_s3():
    write_parquet("bucket")
    with serving(".") as server:
        recipe = dataclasses.replace(augmented, data=lambda path: (read_shards(path, noisy), None))
        fit(recipe, "loaders", data=server.address("bucket"), loader_workers=1, cache_limit=2e-5)
        assert 0 < sum(p.stat().st_size for p in Path("cache/shards/blocks").iterdir()) <= 2e4
        fit(recipe, "own", data="bucket")
        runs.assert_same_bits("loaders", "own")
        fit(plain, "run", data=server.address("bucket"))
        output = Process("ray_ddp.evaluate", "runs/run").wait()
    best = min(row["val_loss"] for row in runs.metrics("run") if "val_loss" in row)
    assert f"{best:.4f}"[:4] in output and "changed" not in output


def fit_own_copy():
    ray_ddp.fit(train_only, name="run", data=f"copy-{os.environ['RANK']}")


@pytest.mark.slow
def test_a_shard_that_differs_between_ranks_is_named():
    write_parquet("copy-0")
    write_parquet("copy-1")
    os.remove("copy-1/part-003.parquet")
    output = run_ranks(2, target=fit_own_copy, expected=1)
    assert "(shards missing: part-003.parquet)" in output


@pytest.mark.slow
def test_a_shard_that_is_lost_in_mid_run_is_named_and_costs_no_step():
    write_parquet("set", [300] * 8)
    shutil.copytree("set", "kept")

    class Loses(ray_ddp.Callback):
        def after_step(self, run):
            if run.step == 5:
                os.remove("set/part-004.parquet")

    with pytest.raises(InputError, match=r"part-004\.parquet is missing"):
        fit(dataclasses.replace(train_only, callbacks=[Loses()]), "run", data="set")
    assert runs.checkpoints("run")[-1] >= 5
    fit(dataclasses.replace(train_only, callbacks=[Loses()]), "run", data="kept")
    assert_gives("run", plain_loop(train_only, [pair(row) for row in rows(2400)], "kept"))


class Outage(ray_ddp.Callback):
    def after_step(self, run):
        Path("step").write_text(str(run.step))
        if run.step == 3:
            Path("outage").touch()


def test_an_outage_of_the_datas_server_costs_no_step(monkeypatch):
    monkeypatch.setattr(retry, "QUICK_SECONDS", 0)
    write_parquet("bucket", [800])
    with serving(".") as server:
        recipe = dataclasses.replace(train_only, callbacks=[Outage()])
        with pytest.raises(ray_ddp.StorageError, match=r"cannot read s3://bucket/part-000"):
            fit(recipe, "run", data=server.address("bucket"), storage_timeout=0.1)
    assert runs.checkpoints("run") == [int(Path("step").read_text())]


def fit_through_a_stall(address):
    more = {"timeout": 1, "storage_timeout": 30, "max_steps": 25}
    ray_ddp.fit(dataclasses.replace(train_only, callbacks=[Outage()]), data=address, **more)


@pytest.mark.slow
def test_a_wait_for_a_block_is_not_taken_for_being_stuck():
    write_parquet("bucket", [800])
    with serving(".") as server:
        ranks = start_ranks(2, server.address("bucket"), target=fit_through_a_stall)
        ranks[0].wait_for(Path("outage").exists)
        time.sleep(4)
        assert int(Path("step").read_text()) < 25
        Path("outage").unlink()
        assert all("stuck" not in rank.wait() for rank in ranks)


def test_a_row_without_a_label_is_named_before_step_1():
    write_parquet("set", [800])
    pq.write_table(pa.Table.from_pylist([*rows(), rows()[0] | {"y": None}]), "set/z.parquet")
    with pytest.raises(InputError, match=r"z\.parquet has no value for y"):
        fit(dataclasses.replace(train_only, callbacks=[Outage()]), "run", data="set")
    assert not Path("step").exists()
