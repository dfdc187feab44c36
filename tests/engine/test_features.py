import dataclasses
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import ray_ddp
from ray_ddp import Diverged, InputError, Recipe
from tests import runs, troubled
from tests.engine.workloads import awkward, plain_loop, points
from tests.processes import run_ranks, train


def fit(recipe, **settings):
    return ray_ddp.fit(recipe, launcher="inline", **settings)


def test_digits_reaches_97_percent():
    assert fit("digits").val_accuracy >= 0.97


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_near_full_precision(precision):
    result = fit(awkward, precision=precision, deterministic=True)
    ours, expected = runs.weights(result.path), plain_loop(awkward).state_dict()
    torch.testing.assert_close(ours, expected, rtol=0, atol=0.05)
    assert not torch.equal(ours["output.weight"], expected["output.weight"])


def test_the_loss_scaler_skips_overflows_and_is_resumed():
    overflowing = dataclasses.replace(
        awkward,
        model=lambda info: nn.Linear(5, 3),
        optimizer=lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9, fused=True),
        loss=lambda *pair: 40 * nn.functional.cross_entropy(*pair),
        lr=0.001,
    )
    fit(overflowing, precision="fp16", name="whole")
    fit(overflowing, precision="fp16", name="parts", max_steps=3)
    fit(overflowing, precision="fp16", name="parts")
    runs.assert_same_bits("whole", "parts")
    saved = torch.load("runs/whole/checkpoints/step-00000008/optimizer.pt", weights_only=True)
    assert saved["scaler"]["scale"] < 2**16


def test_regression_on_dict_samples_with_metrics_and_options():
    def samples(count):
        return [{"x": x, "target": x.sum(0, keepdim=True)} for x, _ in points(count)]

    recipe = Recipe(
        data=lambda path: (samples(64), samples(9)),
        model=lambda info, bias: nn.Linear(*info.input_shape, 1, bias=bias),
        loss=nn.MSELoss(),
        metrics={"mae": nn.functional.l1_loss},
        best="min:mae",
        options={"bias": True},
    )
    result = fit(recipe, no_bias=True, lr=0.1)
    model, inputs = ray_ddp.load_model(result), points(9).tensors[0]
    assert model.bias is None
    assert result.val_accuracy is None
    error = (model(inputs) - inputs.sum(1, keepdim=True)).abs().mean().item()
    assert result.summary["val_mae"] == pytest.approx(error, rel=1e-4)


def contrary(_path):
    inputs, labels = points(60).tensors
    return points(60), torch.utils.data.TensorDataset(inputs, (labels + 1) % 3)


def test_early_stopping_keeps_the_best_and_survives_a_resume():
    recipe = dataclasses.replace(awkward, data=contrary, epochs=20, best="min:loss")
    fit(recipe, name="run", early_stop_patience=5, keep_checkpoints=2, max_steps=10)
    result = fit(recipe, name="run", early_stop_patience=5, keep_checkpoints=2)
    losses = {row["step"]: row["val_loss"] for row in runs.metrics("run") if row["step"] % 4 == 0}
    best = min(losses, key=losses.get)
    assert result.summary["stopped_early"]
    assert result.steps == best + 5 * 4
    assert runs.checkpoints("run") == [best, result.steps - 4, result.steps]
    inputs, labels = contrary(None)[1].tensors
    loss = nn.functional.cross_entropy(ray_ddp.load_model(result)(inputs), labels)
    assert loss.item() == pytest.approx(losses[best], rel=1e-5)


def test_init_from_a_run_or_a_file(capsys):
    first = fit(awkward)
    best = ray_ddp.load_model(first).state_dict()
    wrapped = {f"module.{name}": value for name, value in best.items()}
    torch.save({"model": wrapped | {"module.output.bias": torch.zeros(9)}}, "other.pt")
    for origin in (first.path, "other.pt"):
        result = fit(awkward, init_from=origin, seed=5, lr=1e-12, max_steps=1)
        torch.testing.assert_close(
            runs.weights(result.path)["hidden.weight"], best["hidden.weight"]
        )
    assert "except for output.bias" in capsys.readouterr().out
    with pytest.raises(InputError, match="is of another model"):
        fit("digits", init_from="other.pt")
    torch.save(nn.Linear(1, 1), "whole.pt")
    with pytest.raises(InputError, match="not a plain state_dict"):
        fit("digits", init_from="whole.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": lambda path: (iter(points(9)), None)}, "or an IterableDataset"),
        ({"data": lambda path: points(9)}, r"must return \(train_set, val_set\)"),
        ({"data": lambda path: (torch.utils.data.DataLoader(points(9)), None)}, "DataLoader"),
        ({"data": lambda path: ([], None)}, "training set is empty"),
        ({"data": lambda path: Path("absent.csv").read_text()}, "absent.csv"),
        ({"model": lambda info: nn.ReLU()}, "no trainable parameters"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "must be one number"),
        ({"step": lambda model, batch: 3}, "step must return"),
        ({"best": "max:f1"}, "names none of"),
    ],
)
def test_a_recipe_that_breaks_the_contract_is_told_how(change, message):
    with pytest.raises(InputError, match=message):
        fit(dataclasses.replace(awkward, **change))


def test_a_loss_without_a_gradient_is_refused():
    detached = dataclasses.replace(awkward, loss=lambda outputs, _: outputs.detach().mean())
    with pytest.raises(ray_ddp.InputError, match="no parameter a gradient"):
        fit(detached, log_every=2)


def test_a_nan_loss_names_the_step_and_spares_the_checkpoints():
    troubled.order("nan-0-13", "nan-1-13")
    flags = troubled.flags("run", "--checkpoint-every", 1, "--keep-checkpoints", 1)
    assert "non-finite since step 14" in run_ranks(2, *flags, expected=1)
    assert runs.checkpoints("run") == [10, 13]
    assert runs.summary("run")["status"] == "failed"
    assert all(p.isfinite().all() for p in ray_ddp.load_model("runs/run", "last").parameters())


def test_an_exploding_run_fails():
    with pytest.raises(Diverged, match=r"finite (since|after) step \d"):
        fit(awkward, lr=1e30)


def test_loader_processes_do_not_change_the_run():
    train(*troubled.flags("plain", "--launcher", "inline")).wait()
    long_tmpdir = Path("long" * 30).absolute()  # too long for a Unix socket
    long_tmpdir.mkdir()
    flags = troubled.flags("loaders", "--launcher", "inline", "--loader-workers", 1)
    train(*flags, TMPDIR=long_tmpdir).wait()
    runs.assert_same_bits("plain", "loaders")


def test_profile_writes_a_trace_for_each_rank():
    run_ranks(2, *troubled.flags("run", "--profile", "--epochs", 1))
    for rank in (0, 1):
        trace = json.loads(Path(f"runs/run/profile/rank-{rank}.json").read_text())
        assert any(event.get("name") == "aten::conv2d" for event in trace["traceEvents"])
