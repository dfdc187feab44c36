"""Tells whether a run's outputs are the scores of classes, of which a sample has one."""

import re
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from ray_ddp.engine.denominators import ELEMENTWISE_LOSSES
from ray_ddp.inference.columns import Outputs
from ray_ddp.inference.saved import SavedRun
from ray_ddp.integrations.huggingface import is_pretrained
from ray_ddp.startup.notes import uses_class_scores
from ray_ddp.startup.objectives import ELEMENTWISE
from ray_ddp.store.run import METRICS

OTHER_MODULES = (*ELEMENTWISE, nn.MultiLabelSoftMarginLoss, nn.MultiLabelMarginLoss)
OTHER_FUNCTIONS = tuple(ELEMENTWISE_LOSSES - {functional.kl_div})
ACCURACY = re.compile(rb'"(train|val)_accuracy"')


class Classifier(NamedTuple):
    is_certain: bool
    classes: int = 0  # if it is not certain: the number of outputs that would settle it

    def has_scores(self, outputs: Outputs) -> bool:
        scores = outputs.get("output")
        if not (isinstance(scores, Tensor) and scores.ndim == 2 and scores.shape[1] > 1):
            return False
        return self.is_certain or scores.shape[1] == self.classes


def classifier_of(run: SavedRun) -> Classifier:
    """Goes by the run's loss, or else by its accuracy, or else by its data's classes."""
    recipe = run.recipe
    if uses_class_scores(recipe, {}) and not is_pretrained(run.model):
        return Classifier(True)
    if isinstance(recipe.loss, OTHER_MODULES) or recipe.loss in OTHER_FUNCTIONS:
        return Classifier(False)
    is_users = "accuracy" in recipe.metrics  # which may mean anything, unlike the built-in one
    is_certain = not is_users and bool(ACCURACY.search(run.folder.read(METRICS) or b""))
    return Classifier(is_certain, run.info.num_classes if is_users or recipe.step else 0)
