"""--shard takes the unsharded run's steps, and any checkpoint resumes in any mode.

test_combinations.py checks both modes against a plain loop too.
"""

import contextlib
import io
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from schedulefree import AdamWScheduleFree

import ray_ddp
from tests import runs
from tests.engine import parts
from tests.engine import sharded_models as models
from tests.engine.plain import Plain
from tests.processes import ROOT, run_ranks, start_ranks
from tests.release import cases as released
from tests.store import backbone

pytestmark = pytest.mark.slow

FIXTURES = ROOT / "tests/fixtures"
MODES = ("optimizer", "full")


def overflowing(logits, targets):
    return 30 * torch.nn.functional.cross_entropy(logits, targets)


def hooked(parameters, lr):
    optimizer = parts.sgd(parameters, lr)
    optimizer.register_step_pre_hook(lambda *_: None)
    return optimizer


def muon(parameters, lr):
    matrices, others = ([p for p in parameters if (p.ndim == 2) is each] for each in (True, False))
    return {"muon": torch.optim.Muon(matrices, lr), "adamw": models.adamw(others, lr)}


class GlobalNorm(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


def in_float32(**fields):
    """With SGD, since Adam blows a gradient that is only rounding up to a whole step."""
    return models.gpt(torch.float32, optimizer=parts.sgd, **fields)


def large():
    return parts.recipe(model=lambda info: models.Large(), optimizer=models.adamw, lr=1e-3, ema=0.8)


def speech():
    """Its encoder skips layers at random, unless it believes that FSDP cannot take that."""
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    config = Wav2Vec2Config(
        vocab_size=5, hidden_size=8, num_hidden_layers=2, num_attention_heads=1, layerdrop=0.5,
        intermediate_size=8, conv_dim=[4], conv_stride=[8], conv_kernel=[8], mask_time_prob=0,
        num_conv_pos_embeddings=2, num_conv_pos_embedding_groups=1, ctc_loss_reduction="mean",
    )  # fmt: skip
    waves = torch.arange(24 * 64, dtype=torch.float64).sin().view(24, 64)
    clips = [{"input_values": wave, "labels": torch.tensor([1, 3])} for wave in waves]
    model = lambda info: Wav2Vec2ForCTC(config).double()  # noqa: E731
    return ray_ddp.Recipe(lambda path: (clips, None), model, epochs=2, batch_size=12, lr=1e-3)


SAME = {
    "gpt": lambda: (models.gpt(ema=0.7, callbacks=[models.Sampling()]), {"clip_grad_norm": 0.3}),
    "bf16": lambda: (in_float32(), {"precision": "bf16"}),
    "fp16": lambda: (in_float32(loss=overflowing, lr=0.001), {"precision": "fp16"}),
    "convnet": lambda: (models.convnet(), {}),
    "experts": lambda: (models.experts(), {}),
    "layerdrop": lambda: (speech(), {}),
    "schedule-free": lambda: (parts.recipe(optimizer=AdamWScheduleFree), {}),
    "aliased": lambda: (parts.recipe(model=lambda info: models.Aliased()), {}),
    "gan": lambda: (models.gan(), {}),
    "adagrad": lambda: (parts.recipe(optimizer=lambda p, lr: torch.optim.Adagrad(p, lr)), {}),
}
REFUSED = {
    "lbfgs": (parts.OPTIMIZERS["lbfgs"], "optimizer", "cannot split LBFGS"),
    "global norm": (lambda p, lr: GlobalNorm(p, lr), "optimizer", "several parameters together"),
    "hooked": (hooked, "full", "a hook on its step"),
    "muon": (muon, "full", "Use --shard optimizer"),
}
# Each launch's workers, mode and last step.
CHAIN = [(3, "none", 1), (3, "full", 3), (2, "full", 4), (2, "optimizer", 5), (3, "optimizer", 6)]
CHAIN += [(3, "full", 7), (1, "none", None)]


def fit(recipe, name, **settings):
    shown = io.StringIO()
    with contextlib.redirect_stdout(shown), contextlib.redirect_stderr(shown):
        try:
            ray_ddp.fit(recipe, name=name, **{"micro_batch_size": 4, "log_every": 1} | settings)
        except ray_ddp.RayDDPError as error:
            print(error)
    with Path(f"{name}.log").open("a") as log:
        log.write(shown.getvalue())


def go_on(links):
    for _, mode, last in links:
        fit(large(), "chain", shard=mode, max_steps=last, keep_checkpoints=9)


def first_launches():
    go_on(CHAIN[:2])
    for name, case in SAME.items():
        for mode in MODES:
            recipe, settings = case()
            fit(recipe, f"{name}-{mode}", shard=mode, **settings)
    for mode in MODES:
        for last in (3, None):
            recipe, settings = SAME["gpt"]()
            fit(recipe, f"resumed-{mode}", shard=mode, max_steps=last, **settings)
    fit(parts.recipe(optimizer=muon), "muon-optimizer", shard="optimizer")


def second_launches():
    go_on(CHAIN[2:4])
    for name, (optimizer, mode, _) in REFUSED.items():
        fit(parts.recipe(optimizer=optimizer), name, shard=mode)
    for mode in MODES:
        released.fit("seeded", storage_path=mode, shard=mode)
    fit(large(), "started", shard="full", init_from="runs/chain/checkpoints/step-00000004/model.pt")
    fit(models.gpt(callbacks=[models.Sampling([0])]), "alone", shard="full")
    skipping = {"model": lambda info: models.Skipping(), "callbacks": [models.StartSkipping()]}
    fit(parts.recipe(**skipping), "skipping", shard="full")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with contextlib.chdir(path := tmp_path_factory.mktemp("sharding")):
        for mode in MODES:
            shutil.copytree(FIXTURES / "format-1-stopped/seeded", f"{mode}/seeded")
        run_ranks(3, target=first_launches)
        run_ranks(2, target=second_launches)
        run_ranks(3, CHAIN[4:6], target=go_on)
        fit(large(), "chain", launcher="inline", keep_checkpoints=9)
    return path


def finished(folder, name):
    run = folder / "runs" / name
    assert (run / "model.pt").exists(), (folder / f"{name}.log").read_text()
    return run


@pytest.mark.parametrize("name", SAME)
def test_both_modes_take_the_unsharded_steps(trained, name):
    recipe, settings = SAME[name]()
    fit(recipe, "whole", launcher="inline", **settings)
    # In half precision, the last bit of a weight can decide how it is rounded for a pass.
    tolerance = 2e-2 if settings.get("precision") else 1e-8
    for run in (finished(trained, f"{name}-{mode}") for mode in MODES):
        expected = runs.weights("whole")
        torch.testing.assert_close(runs.weights(run), expected, rtol=0, atol=tolerance / 10)
        for row, expected in zip(runs.figures(run), runs.figures("whole"), strict=True):
            row, expected = ({k: v for k, v in r.items() if v is not None} for r in (row, expected))
            assert row == pytest.approx(expected, rel=tolerance)
        for key, each in runs.summary("whole")["parameters"].items():
            assert runs.summary(run)["parameters"][key]["shape"] == each["shape"]
            mean = runs.summary(run)["parameters"][key]["mean"]
            assert mean == pytest.approx(each["mean"], abs=tolerance)
    if name == "fp16":
        assert None in [row["grad_norm"] for row in runs.metrics("whole")]


def test_an_optimizer_that_needs_whole_matrices_can_be_sharded_by_parameter(trained):
    plain = Plain(parts.recipe(optimizer=muon)).fit().model.state_dict()
    torch.testing.assert_close(runs.weights(finished(trained, "muon-optimizer")), plain)


@pytest.mark.parametrize("mode", MODES)
def test_a_resume_on_the_same_workers_gives_the_same_bits(trained, mode):
    runs.assert_same_bits(finished(trained, f"resumed-{mode}"), finished(trained, f"gpt-{mode}"))


def test_a_run_goes_through_every_mode_and_worker_count(trained):
    plain = Plain(large()).fit()
    torch.testing.assert_close(runs.weights(finished(trained, "chain")), plain.model.state_dict())
    assert [row["train_loss"] for row in runs.metrics(trained / "runs/chain")] == pytest.approx(
        plain.losses
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_run_of_format_1_goes_on_sharded(trained, mode):
    end = torch.load(FIXTURES / "format-1-stopped/seeded.end.pt", weights_only=True)["changed"]
    end = {name: each for name, each in end.items() if name.endswith(("weight", "bias"))}
    weights = runs.weights(trained / mode / "seeded")
    torch.testing.assert_close({name: weights[name] for name in end}, end, rtol=1e-4, atol=1e-4)


def test_the_first_run_of_format_3_resumes():
    shutil.copytree(FIXTURES / "format-3", "runs/run")
    for name in ("run", "whole"):
        fit(backbone.recipe, name, launcher="inline")
    assert "Resuming at step 5" in Path("run.log").read_text()
    torch.testing.assert_close(runs.weights("run"), runs.weights("whole"), rtol=1e-4, atol=1e-4)


def test_a_crash_costs_the_steps_since_the_last_checkpoint():
    flags = ["--recipe", backbone.FILE, "--name", "run", "--shard", "full"]
    first, second = start_ranks(2, *flags, "--micro-batch-size", 4, DIE_AT=6)
    first.wait(-signal.SIGKILL)
    second.wait(1)
    for name in ("run", "whole"):
        fit(backbone.recipe, name, launcher="inline", micro_batch_size=4)
    assert "Resuming at step 4" in Path("run.log").read_text()
    torch.testing.assert_close(runs.weights("run"), runs.weights("whole"))


def test_running_out_of_memory_names_the_flags():
    with pytest.raises(ray_ddp.TrainingError, match=r"--shard optimizer .* --shard full"):
        ray_ddp.fit(
            parts.recipe(model=lambda info: torch.nn.Linear(1 << 28, 1 << 28)), launcher="inline"
        )


def test_each_rank_stores_its_own_rows_and_no_frozen_ones(trained):
    step = trained / "runs/chain/checkpoints/step-00000003"
    assert json.loads((step / "manifest.json").read_text())["format_version"] == 4
    files = [torch.load(file, weights_only=True) for file in sorted(step.glob("rank-*.pt"))]
    rows = [{tuple(each["path"]): len(each["value"]) for each in file} for file in files]
    assert [each["model", "1.weight"] for each in rows] == [134, 134, 133]
    assert [each["optimizer", "state", 2, "exp_avg"] for each in rows] == [134, 134, 133]
    assert ("model", "3.weight") not in rows[0]
    with pytest.raises(RuntimeError, match=r"1\.weight"):
        models.Large().load_state_dict(torch.load(step / "model.pt"), strict=False)


def test_the_results_of_a_split_run_are_plain_ones(trained):
    run = finished(trained, "gpt-full")
    weights, recipe = runs.weights(run), SAME["gpt"]()[0]
    assert weights["head.weight"].data_ptr() == weights["tokens.weight"].data_ptr()
    loaded = ray_ddp.load_model(run, "last", recipe)
    torch.testing.assert_close(loaded.state_dict(), weights, rtol=0, atol=0)
    with torch.no_grad():
        sample = loaded(torch.arange(6)[None]).mean().item()
    assert runs.summary(run)["val_sample"] == pytest.approx(sample)


def test_init_from_takes_a_split_checkpoint(trained):
    first = trained / "runs/chain/checkpoints/step-00000004/model.pt"
    fit(large(), "whole", launcher="inline", init_from=first)
    torch.testing.assert_close(runs.weights(finished(trained, "started")), runs.weights("whole"))


def test_a_damaged_share_costs_only_its_checkpoint(trained):
    shutil.copytree(trained / "runs/resumed-full", "runs/run")
    Path("runs/run/model.pt").unlink()
    share = max(Path("runs/run/checkpoints/step-00000008").glob("rank-*.pt"))
    share.write_bytes(share.read_bytes()[:-1])
    recipe, settings = SAME["gpt"]()
    fit(recipe, "run", launcher="inline", **settings)
    assert f"{share.name} fails its checksum" in Path("run.log").read_text()
    torch.testing.assert_close(runs.weights("run"), runs.weights(trained / "runs/gpt-full"))
    assert not share.exists()


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_sharded_is_refused_before_a_step_counts(trained, name):
    assert REFUSED[name][2] in (trained / f"{name}.log").read_text()
    assert not runs.checkpoints(trained / "runs" / name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("alone", "rank 1 does not run the model"), ("skipping", "runs 1.1")],
)
def test_ranks_that_run_other_layers_stop_the_run(trained, name, message):
    assert message in (trained / f"{name}.log").read_text()
    assert runs.summary(trained / "runs" / name)["status"] == "failed"
