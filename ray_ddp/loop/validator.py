"""Scores a model on each of a run's validation sets."""

import functools
from collections.abc import Callable, Mapping

from torch import nn

from ray_ddp.data.sampler import MicroBatch
from ray_ddp.engine.metrics import added, means
from ray_ddp.engine.objective import StepOutput
from ray_ddp.events import StopReason
from ray_ddp.loop.evaluator import Evaluator


class Validator:
    """Holds an evaluator for each set's name. A lone set has the name ""."""

    def __init__(self, evaluators: Mapping[str, Evaluator]) -> None:
        self._evaluators = evaluators

    def evaluate(
        self, model: nn.Module, observe: Callable[[str, MicroBatch, StepOutput], None]
    ) -> dict[str, float] | StopReason:
        """Is `Evaluator.evaluate`, with each named set's scores as in `val_news_loss`.

        The loss and the other means that the passes give are also taken over all the sets.
        """
        named, samples = dict[str, float](), 0.0
        for name, evaluator in self._evaluators.items():
            scores = evaluator.evaluate(model, functools.partial(observe, name))
            if isinstance(scores, StopReason) or not name:
                return scores
            samples += scores.pop("val_samples")
            named |= {key.replace("val", f"val_{name}", 1): value for key, value in scores.items()}
        entries = [entry for each in self._evaluators.values() for entry in each.entries]
        return means(added({}, entries), "val_") | named | {"val_samples": int(samples)}

    def generated_texts(self) -> dict[str, str]:
        """Returns a few of the last evaluation's answers, by their tag in TensorBoard."""
        shown = {name: each.shown for name, each in self._evaluators.items() if each.shown.strip()}
        return {f"val/{name and name + '_'}generated": text for name, text in shown.items()}

    def close(self) -> None:
        for evaluator in self._evaluators.values():
            evaluator.close()
