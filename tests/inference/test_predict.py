"""`predict` in one process: each kind of data, against a plain model, and its rows' keys."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import cloudpickle
import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import Subset, TensorDataset, default_collate

import ray_ddp
from ray_ddp import InputError, evaluate, predict
from ray_ddp.data.sampler import Batching, evaluation_rounds
from ray_ddp.inference import progress, spool
from ray_ddp.inference.pieces import micro_batches
from ray_ddp.inference.shared_sets import Carried, SharedSets, state_of
from ray_ddp.loop import function_metrics
from tests import pictures
from tests.inference import rows, scored

NEW = rows.table(130, 5, first=1000)
UNLABELLED = NEW.drop_columns("label")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return rows.fit(tmp_path_factory.mktemp("rows") / "data")


def predicted(run, *flags):
    predict.main([run, *map(str, flags), "--output", "out.parquet"])
    return pq.read_table("out.parquet")


def with_recipe(monkeypatch, **fields):
    """Returns the flags for the run's weights in a changed recipe."""
    monkeypatch.setattr(rows, "changed", dataclasses.replace(rows.recipe, **fields), False)
    return "--recipe", "tests.inference.rows:changed"


def listed(samples):
    return lambda _: (samples, None)


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 12))
def test_the_cut_is_that_of_validation_in_training(samples, batch, micro):
    cut = Batching(samples, batch, micro)
    found, wanted = (
        [(each.slot, each.indices.tolist()) for each in micros]
        for micros in (micro_batches(cut), evaluation_rounds(cut, 0, 1))
    )
    assert found == wanted


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "csv", "jsonl"])
def test_new_shards_need_no_labels_and_keep_their_keys(run, suffix):
    files = [rows.write(UNLABELLED[a:b], f"new/{a}.{suffix}") for a, b in ((0, 71), (71, 130))]
    found = predicted(run, "new", "--batch-size", 7, "--scores")
    assert found.column_names == ["file", "row", "id", "label", "confidence", "scores"]
    assert found["file"].to_pylist() == [files[0]] * 71 + [files[1]] * 59
    assert found["row"].to_pylist() == [*range(71), *range(59)]
    assert found["id"].to_pylist() == NEW["id"].to_pylist()
    rows.assert_classified(found, scores := rows.expected(run, NEW))
    np.testing.assert_allclose(found["scores"].to_pylist(), scores)


def test_a_tar_needs_no_labels():
    run = rows.fit("data", suffix="tar")
    found = predicted(run, rows.write(UNLABELLED, "new.tar"))
    assert found["__key__"].to_pylist() == NEW["id"].to_pylist()
    rows.assert_classified(found, rows.expected(run, NEW))
    shutil.rmtree("data")
    with pytest.raises(InputError, match="give their place as --data"):
        predicted(run, "new.tar")


def test_a_missing_feature_is_not_made_up(run):
    with pytest.raises(InputError, match="the files lack 'b'"):
        predicted(run, rows.write(UNLABELLED.drop_columns("b"), "new.parquet"))
    assert not Path("out.parquet").exists()


def test_any_column_is_a_key_and_text_stays_text(run, capsys):
    new = NEW[:2].append_column("note", pa.array(["=1+1", "a\x1b[2J"]))
    new = new.append_column("hash", pa.array([1, 2**64 - 1], pa.uint64()))
    flags = [rows.write(new, "new.parquet"), "--key", "note", "--key", "label", "--key", "hash"]
    predict.main([run, *flags])
    printed = rows.read_csv(capsys.readouterr().out)
    assert [row["note"] for row in printed] == ["'=1+1", "a\\x1b[2J"]
    assert [int(row["data_label"]) for row in printed] == new["label"].to_pylist()
    assert [int(row["hash"]) for row in printed] == [1, 2**64 - 1]
    predict.main([run, *flags, "--format", "jsonl"])
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["note"] for line in lines] == ["=1+1", "a\x1b[2J"]
    with pytest.raises(InputError, match=r"--key nite is no column.*Did you mean note"):
        predict.main([run, "new.parquet", "--key", "nite"])


def test_a_split_is_keyed_by_its_place_in_the_whole(run, monkeypatch):
    whole = TensorDataset(rows.inputs_of(NEW))
    sets = Subset(whole, range(100)), {"a": Subset(whole, [129, 100]), "b": Subset(whole, [110])}
    flags = with_recipe(monkeypatch, data=lambda _: sets)
    found = predicted(run, *flags, "--split", "val")
    assert found["set"].to_pylist() == ["val a", "val a", "val b"]
    assert found["index"].to_pylist() == [129, 100, 110]
    rows.assert_classified(found, rows.expected(run, NEW)[[129, 100, 110]])
    assert len(predicted(run, *flags, "--split", "all")) == 103
    with pytest.raises(InputError, match="returns no test set"):
        predicted(run, *flags, "--split", "test")


def test_streams_and_hugging_faces_sets_give_their_ids(run, monkeypatch):
    table = datasets.Dataset.from_dict({"id": NEW["id"].to_pylist(), "x": rows.inputs_of(NEW)})
    table = table.with_format("torch", dtype=torch.float64)
    for samples in (table, rows.Lines(rows.write(NEW, "new.parquet"))):
        forward = lambda model, batch: (model(batch["x"]), None)  # noqa: E731
        flags = with_recipe(monkeypatch, data=listed(samples), forward=forward)
        found = predicted(run, *flags, "--split", "all")
        assert found["id"].to_pylist() == NEW["id"].to_pylist()
        assert found["index"].to_pylist() == list(range(130))
        rows.assert_classified(found, rows.expected(run, NEW))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda samples: sorted(samples, key=lambda sample: float(sample[0][0])),
        lambda samples: [each for each in samples if each[0][0] > -1],
        lambda samples: [each for each in samples if each[0][0] > rows.inputs_of(NEW)[:, 0].min()],
    ],
    ids=["sorts", "drops many", "drops one"],
)
def test_a_collate_that_sorts_or_drops_gives_no_sample_anothers_row(run, monkeypatch, arrange):
    samples = list(map(rows.pair, NEW.to_pylist()))
    collate = lambda own: default_collate(arrange(own))  # noqa: E731
    found = predicted(
        run, *with_recipe(monkeypatch, data=listed(samples), collate=collate), "--split", "all"
    )
    kept = [n for n, sample in enumerate(samples) if arrange([sample])]
    assert found["index"].to_pylist() == list(range(130))
    assert found.drop_null()["index"].to_pylist() == kept
    rows.assert_classified(found.drop_null(), rows.expected(run, NEW)[kept])


def test_outputs_of_any_form_become_columns(run, monkeypatch):
    def forward(model, batch):
        scores = model(batch[0])
        positive = [{"at": (row > 0).nonzero()[:, 0]} for row in scores]
        return {
            "one": scores[:, :1],
            "by_class": scores.T,
            "found": positive,
            "bias": model.bias,
        }, None

    samples, scores = TensorDataset(rows.inputs_of(NEW)), rows.expected(run, NEW)
    flags = *with_recipe(monkeypatch, data=listed(samples), forward=forward), "--split", "all"
    found = predicted(run, *flags).to_pydict()
    assert list(found) == ["index", "output_one", "output_by_class", "output_found"]
    np.testing.assert_allclose(found["output_one"], scores[:, 0])
    np.testing.assert_allclose(found["output_by_class"], scores)
    assert found["output_found"] == [{"at": np.flatnonzero(row > 0).tolist()} for row in scores]
    flat = lambda model, batch: (model(batch[0]).reshape(-1), None)  # noqa: E731
    with_recipe(monkeypatch, data=listed(samples), forward=flat)
    np.testing.assert_allclose(predicted(run, *flags)["output"].to_pylist(), scores)
    answer = lambda model, batch: [f"{row[0]:.3f}" for row in model(batch[0])]  # noqa: E731
    with_recipe(monkeypatch, data=listed(samples), generate=answer)
    assert predicted(run, *flags)["answer"].to_pylist() == [f"{row[0]:.3f}" for row in scores]


def test_a_regression_of_several_values_gets_no_label():
    samples = TensorDataset(rows.inputs_of(NEW), rows.inputs_of(NEW))
    recipe = dataclasses.replace(rows.recipe, data=listed(samples), loss=nn.MSELoss())
    run = ray_ddp.fit(recipe, launcher="inline", name="run").path
    found = predicted(run, "--split", "train")
    np.testing.assert_allclose(found["output"].to_pylist(), rows.expected(run, NEW))


def test_scores_that_are_no_mean_are_the_whole_sets_at_any_batch_size(run, capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    flags = [run, "--recipe", "tests.inference.scored:recipe", "--split", "train"]
    evaluate.main([*flags, "--batch-size", "5"])
    shown = capsys.readouterr()
    scored.assert_shown(shown.out, run, rows.table(64))
    assert "Scoring: 5 of 64 samples" in shown.err and "Scoring: 64 of 64" in shown.err


def test_a_metric_that_is_no_mean_gets_large_outputs_in_a_second_pass(run, capsys, monkeypatch):
    monkeypatch.setattr(function_metrics, "KEPT_BYTES", 0)
    evaluate.main([run, "--recipe", "tests.inference.scored:recipe", "--split", "train"])
    scored.assert_shown(capsys.readouterr().out, run, rows.table(64))


def test_a_worker_with_other_data_is_sent_samples_unless_data_sets_what_it_needs(run):
    saved, vocabulary = ray_ddp.load_run(run), {}
    saved.recipe = dataclasses.replace(saved.recipe, collate=lambda samples: vocabulary)
    own, other = (TensorDataset(torch.arange(9) + n) for n in (0, 1))
    begun = state_of(saved)

    def on_worker(found):
        shared = SharedSets(saved, [own], lambda _: [found], begun)
        return cloudpickle.loads(cloudpickle.dumps(shared)).open(saved)[0]

    assert isinstance(on_worker(own), TensorDataset) and isinstance(on_worker(other), Carried)
    vocabulary["a"] = 1
    assert isinstance(on_worker(own), TensorDataset)
    with pytest.raises(InputError, match=r"data\(\) sets .*vocabulary.*finds other samples"):
        on_worker(other)


def test_an_endless_stream_is_refused_before_it_fills_the_disk(monkeypatch):
    monkeypatch.setattr(spool, "DISK_SHARE", 1e5 / shutil.disk_usage(".").free)
    assert list(spool.Spool(iter(["a", [2]]), "set")) == ["a", [2]]
    with pytest.raises(InputError, match=r"the set takes more than half.*\.take\(n\)"):
        spool.Spool(iter(int, 1), "set")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "name the files"),
        (["a.png", "--split", "val"], "files are taken whole"),
        (["--split", "val", "--num-workers", "0"], "--num-workers: must be a whole number"),
        (["--split", "val", "--format", "parquet"], "cannot be printed"),
        (["--split", "val", "--format", "csv", "--output", "a.parquet"], "Change one"),
        (["--split", "val", "--output", "absent/a.csv"], "no folder that you can write to"),
        (["--split", "val", "--output", "session_latest/out"], "Ray's temporary files"),
    ],
)
def test_bad_flags_are_named(run, flags, message):
    with pytest.raises(InputError, match=message):
        predict.main([run, *flags])


def test_load_run_gives_outputs_in_order_although_collate_sorts():
    def by_first_value(samples):
        return torch.utils.data.default_collate(sorted(samples, key=lambda each: each[0][0]))

    inputs = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
    samples = torch.utils.data.TensorDataset(inputs, torch.arange(20) % 2)
    recipe = ray_ddp.Recipe(
        lambda path: (samples, samples), lambda info: torch.nn.Linear(3, 2), collate=by_first_value
    )
    saved = ray_ddp.load_run(ray_ddp.fit(recipe, launcher="inline", max_steps=1))
    torch.testing.assert_close(saved.predict(samples), saved.model(inputs))


def test_predict_keeps_the_validation_images_that_the_run_has_trained_on(capsys):
    for split in ("train", "val"):
        pictures.class_folders(Path("photos", split), first_seed=100 * (split == "val"))
    ray_ddp.fit("images", data="photos", image_size=32, max_steps=1, launcher="inline", name="a")
    pictures.class_folders(Path("other/train"), first_seed=200)
    shutil.copytree("photos/train", "other/val")
    predict.main(["runs/a", "--data", "other", "--split", "val", "--output", "all.csv"])
    with open("all.csv", encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == len(list(Path("other/val").rglob("*.*")))


def test_new_rows_get_the_types_of_the_runs_own_columns(capsys):
    def pair(row):
        inputs = [row["a"], float(row["code"] == "10"), float(row["b"] is None)]
        assert type(row["a"]) is float
        return torch.tensor(inputs), row["label"]

    Path("own.csv").write_text("id,a,b,code,label\n" + "x,0.5,1.5,B2,0\n" * 7 + "y,1.5,,10,1\n")
    recipe = ray_ddp.Recipe(
        lambda path: [ray_ddp.read_shards("own.csv", pair, column_types={"code": "string"})] * 2,
        lambda info: nn.Linear(3, 2),
    )
    untyped = dataclasses.replace(
        recipe, data=lambda path: [ray_ddp.read_shards("own.csv", pair, classes="ab")] * 2
    )
    Path("new.csv").write_text("id,a,b,code,label,more\n1.10,2,,10,,+44\n1.1,2,,10,,1e3\n")
    for each in (recipe, untyped):
        run = ray_ddp.fit(each, launcher="inline", max_steps=1)
        keys = "--key", "id", "--key", "more", "--scores"
        predict.main([run.path, "new.csv", *keys, "--output", f"{run.name}.parquet"])
        found = pq.read_table(f"{run.name}.parquet").to_pydict()
        assert (found["id"], found["more"]) == (["1.10", "1.1"], ["+44", "1e3"])
        scores = torch.tensor(found.get("scores") or found["output"])[0]
        torch.testing.assert_close(scores, ray_ddp.load_model(run)(torch.tensor([2.0, 1.0, 1.0])))
    pq.write_table(pa.table({"a": [2.0], "b": [1.0], "code": [10]}), "digits.parquet")
    with pytest.raises(InputError, match="'code', or have it empty or of another type"):
        predict.main([run.path, "digits.parquet"])
    with pytest.raises(InputError, match=r"ends in \.json"):
        predict.main([run.path, "new.csv", "--output", "out.json"])


@pytest.mark.parametrize(
    "loss", [nn.BCEWithLogitsLoss(), nn.functional.mse_loss, lambda o, t: (o - t).abs().mean()]
)
def test_files_get_no_label_from_a_run_that_is_no_classifier(loss):
    inputs = rows.inputs_of(NEW)
    recipe = dataclasses.replace(
        rows.recipe,
        data=listed(TensorDataset(inputs, (inputs > 0).to(inputs.dtype))),
        loss=loss,
        metrics={"accuracy": lambda outputs, targets: ((outputs > 0) == targets).double().mean()},
        read_file=lambda path: torch.load(path),
    )
    run = ray_ddp.fit(recipe, launcher="inline", name="run").path
    torch.save(inputs[0].clone(), "sample.pt")
    found = predicted(run, "sample.pt")
    assert found.column_names == ["path", "output"]
    np.testing.assert_allclose(found["output"].to_pylist(), rows.expected(run, NEW)[:1])


def test_files_get_a_label_from_a_step_that_has_an_output_for_each_class():
    inputs = rows.inputs_of(NEW)
    recipe = dataclasses.replace(
        rows.recipe,
        data=listed(TensorDataset(inputs, inputs.argmax(1))),
        step=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        read_file=lambda path: torch.load(path),
    )
    run = ray_ddp.fit(recipe, launcher="inline", name="run").path
    torch.save(inputs[0].clone(), "sample.pt")
    expected = str(int(rows.expected(run, NEW)[0].argmax()))
    assert predicted(run, "sample.pt")["label"].to_pylist() == [expected]
