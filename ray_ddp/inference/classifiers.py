"""Tells whether a run's outputs are the scores of classes, of which a sample has one."""

from torch.nn import functional

from ray_ddp.engine.denominators import ELEMENTWISE_LOSSES
from ray_ddp.inference.saved import SavedRun
from ray_ddp.integrations.huggingface import is_pretrained
from ray_ddp.startup.notes import uses_class_scores
from ray_ddp.startup.objectives import ELEMENTWISE
from ray_ddp.store.run import METRICS

WITHOUT_CLASSES = tuple(ELEMENTWISE_LOSSES - {functional.kl_div})


def is_classifier(run: SavedRun) -> bool:
    """Goes by the run's loss, or else by its having an accuracy."""
    if uses_class_scores(run.recipe, {}) and not is_pretrained(run.model):
        return True
    loss, has_accuracy = run.recipe.loss, b'_accuracy"' in (run.folder.read(METRICS) or b"")
    return has_accuracy and not (isinstance(loss, ELEMENTWISE) or loss in WITHOUT_CLASSES)
