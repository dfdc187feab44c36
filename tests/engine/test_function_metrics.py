"""A plain function gives the whole validation set's value, and a mean keeps no outputs."""

import pytest
import torch
from sklearn.metrics import recall_score, roc_auc_score
from torch.nn import functional as F

import ray_ddp
from ray_ddp.loop import function_metrics
from tests import runs
from tests.engine import coupled, parts
from tests.engine.plain import Plain
from tests.processes import run_ranks

METRICS = {
    "recall": lambda o, y: recall_score(y, o.argmax(1), average="macro", zero_division=0),
    "auroc": lambda o, y: roc_auc_score(y, o.softmax(1), multi_class="ovr"),
    "rmse": lambda o, y: (o[:, 0] - y).square().mean().sqrt(),
    "top": lambda o, y: o.max(),
    "mean": lambda o, y: o.mean(),
}


def recipe():
    """Its validation set is sorted by class, and `step` keeps the metrics out of training."""
    return parts.recipe(
        step=parts.weighted_step, forward=lambda m, b: (m(b[0]), b[1]), metrics=METRICS
    )


def train_with_small_and_large_outputs():
    for name, kept in (("small", 1 << 20), ("large", 0)):
        function_metrics.KEPT_BYTES = kept
        ray_ddp.fit(recipe(), name=name, micro_batch_size=3)


def test_any_function_gives_the_whole_sets_value_on_two_workers():
    run_ranks(2, target=train_with_small_and_large_outputs)
    expected = Plain(recipe()).fit().scores
    for name in ("small", "large"):
        assert {key: runs.summary(name)[key] for key in expected} == pytest.approx(expected)


def test_of_large_outputs_a_mean_over_tokens_keeps_none(monkeypatch):
    def surprise(logits, labels):
        return F.cross_entropy(logits.mT, labels, ignore_index=0)

    monkeypatch.setattr(function_metrics, "KEPT_BYTES", 0)
    monkeypatch.setattr(function_metrics.FunctionMetrics, "_of_whole", None)
    given = coupled.tokens(coupled.distilled, metrics={"surprise": surprise})
    summary = ray_ddp.fit(given, launcher="inline", micro_batch_size=2).summary
    assert summary["val_surprise"] == pytest.approx(Plain(given).fit().scores["val_surprise"])


def test_outputs_that_hide_their_tensors_are_refused_before_the_first_step():
    given = parts.recipe(
        forward=lambda model, batch: (
            torch.distributions.Categorical(logits=model(batch[0])),
            batch[1],
        ),
        loss=lambda outputs, labels: -outputs.log_prob(labels).mean(),
        metrics={"entropy": lambda outputs, _: outputs.entropy().mean()},
    )
    with pytest.raises(ray_ddp.InputError, match="hold a Categorical"):
        ray_ddp.fit(given, launcher="inline", name="run")
    summary = ray_ddp.fit(given, launcher="inline", name="run", allow_inexact=True).summary
    assert summary["val_entropy"] == pytest.approx(Plain(given).fit().scores["val_entropy"])
