import shutil
import time
from pathlib import Path

import pytest
import torch

import ray_ddp
from ray_ddp import InputError
from ray_ddp.parallel.reducers import powersgd
from tests import runs, troubled
from tests.processes import run_ranks
from tests.references import unbroken_run


def fit(name="run", **settings):
    return ray_ddp.fit(troubled.FILE, launcher="inline", name=name, **settings)


def in_parts(strategies):
    for sync in strategies:
        settings = {"sync": sync, "width": 200, "log_every": 4}
        ray_ddp.fit(troubled.FILE, name=f"{sync}-whole", **settings)
        for stop in (7, 20, None):
            ray_ddp.fit(troubled.FILE, name=f"{sync}-parts", max_steps=stop, **settings)


@pytest.mark.slow
def test_every_strategy_resumes_bit_for_bit_on_three_workers():
    strategies = ["auto", "buckets", "ddp", "all-reduce", "gather-scatter", "fp16", "powersgd"]
    run_ranks(3, strategies, target=in_parts)
    for sync in strategies:
        runs.assert_same_bits(f"{sync}-whole", f"{sync}-parts")
        runs.assert_one_value_a_step(f"{sync}-parts", sorted({*range(4, 30, 4), 7, 10, 30}))
        assert runs.summary(f"{sync}-whole")["val_accuracy"] > 0.8
    sent = {sync: runs.summary(f"{sync}-whole")["bytes_per_step"] for sync in strategies}
    assert max(sent["fp16"], sent["powersgd"]) < sent["ddp"]


def with_a_late_rank():
    settings, hook = {"sync": "powersgd", "width": 200, "max_steps": 6}, powersgd.powerSGD_hook
    ray_ddp.fit(troubled.FILE, name="punctual", **settings)

    def late(state, bucket):
        future = hook(state, bucket)
        time.sleep(0.1 * troubled.rank())  # the hook's callbacks get ahead of DDP's own collective
        return future

    powersgd.powerSGD_hook = late
    ray_ddp.fit(troubled.FILE, name="late", **settings)


def test_powersgd_does_not_depend_on_the_timing_of_its_callbacks():
    run_ranks(2, target=with_a_late_rank)
    runs.assert_same_bits("late", "punctual")


def test_resume_on_other_workers_and_another_strategy_needs_no_flag():
    flags = ["--recipe", f"{troubled.FILE}:precise", "--name"]
    run_ranks(3, *flags, "whole", "--micro-batch-size", 4)
    run_ranks(3, *flags, "moved", "--micro-batch-size", 4, "--max-steps", 13)
    assert "Resuming at step 13 from" in run_ranks(1, *flags, "moved", "--max-steps", 17)
    run_ranks(2, *flags, "moved", "--sync", "gather-scatter")
    for name in ("0.weight", "1.weight", "5.weight"):
        torch.testing.assert_close(runs.weights("moved")[name], runs.weights("whole")[name])


def test_a_finished_run_says_so_and_more_epochs_continue_it(capsys):
    fit(epochs=1)
    before = runs.contents("run")
    assert fit(epochs=1).steps == 10
    assert "Already finished" in capsys.readouterr().out
    assert runs.contents("run") == before
    assert fit(epochs=3).steps == 30
    runs.assert_same_bits("run", unbroken_run(1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5}, "--lr: was 0.01, now 0.5"),
        ({"batch_size": 6, "seed": 1}, "(?s)--batch-size: was 12, now 6.*--seed"),
        ({"width": 7}, r"model tensor 0.weight: was \[6, 1, 3, 3\]"),
        ({"sync": "fp16"}, "--sync: was auto, now fp16"),
    ],
)
def test_changed_settings_are_refused(change, message):
    fit(max_steps=2)
    before = runs.contents("run")
    with pytest.raises(InputError, match=message):
        fit(**change)
    assert runs.contents("run") == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Noisy(115, 1)", "Noisy(115, 9)", "training data: was"),
        ("Dropout(0.3)", "Dropout(0.45)", r"model layer 4: was Dropout\(p=0.3"),
        ("AdamW(", "RMSprop(", "optimizer class: was AdamW, now RMSprop"),
    ],
)
def test_a_changed_recipe_is_refused(old, new, message):
    fit(max_steps=2)
    Path("changed.py").write_text(Path(troubled.FILE).read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        ray_ddp.fit("changed.py", launcher="inline", name="run")


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize(
    ("file", "damage"),
    [("model.pt", flip_a_byte), ("optimizer.pt", truncate), ("manifest.json", flip_a_byte)],
)
def test_a_damaged_checkpoint_is_passed_over(file, damage, capsys):
    fit(max_steps=15, checkpoint_every=4, log_every=1)
    damage(Path("runs/run/checkpoints/step-00000015", file))
    shutil.rmtree("runs/run/checkpoints/step-00000010")
    fit(log_every=1)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "is damaged" in line)
    assert "step-00000015" in line
    assert "step-00000012" in line
    runs.assert_same_bits("run", unbroken_run(1))
    runs.assert_one_value_a_step("run", range(1, 31))


def test_without_a_good_checkpoint_nothing_is_overwritten():
    fit(max_steps=15)
    for file in Path("runs/run/checkpoints").glob("*/model.pt"):
        flip_a_byte(file)
    before = runs.contents("run")
    with pytest.raises(InputError, match="no good checkpoint"):
        fit()
    assert runs.contents("run") == before


def test_checkpoints_are_also_taken_by_the_clock():
    fit(max_steps=4, checkpoint_minutes=1e-9, keep_checkpoints=9)
    assert runs.checkpoints("run") == [1, 2, 3, 4]
