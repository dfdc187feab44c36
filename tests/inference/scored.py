"""A recipe with each kind of score that is no mean, and what scikit-learn makes of them."""

import dataclasses

import numpy as np
from sklearn import metrics
from torchmetrics.classification import MulticlassF1Score

from tests.inference import rows


def auroc(outputs, labels):
    return metrics.roc_auc_score(labels, outputs.softmax(1), multi_class="ovr")


def named_sets(path):
    train, val = rows.shards(path)
    return train, {"own": val, "seen": rows.shards(path)[0]}


recipe = dataclasses.replace(
    rows.recipe,
    data=named_sets,
    metrics={"auroc": auroc, "f1": MulticlassF1Score(3, average="macro")},
    score=lambda outputs, labels: {"median": outputs[:, 0].median(), "last": labels[-1]},
)


def assert_shown(output, run, table):
    scores, labels = rows.expected(run, table), np.array(table["label"])
    guesses = scores.argmax(1)
    found = {
        "loss": metrics.log_loss(labels, scores.softmax(1)),
        "auroc": auroc(scores, labels),
        "f1": metrics.f1_score(labels, guesses, average="macro"),
        "median": scores[:, 0].median(),
        "last": labels[-1],
    }
    report = output[output.index(f"\n{len(table):,} samples: ") :].partition("Confusion")[0]
    for name, value in found.items():
        assert f"{name} {value:.4f}" in report
    by_class = zip(
        rows.CLASSES, *metrics.precision_recall_fscore_support(labels, guesses), strict=True
    )
    for name, precision, recall, _, count in by_class:
        assert f"{name} {precision:.2%} {recall:.2%} {count:,}" in " ".join(report.split())
