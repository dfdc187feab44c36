"""Puts a set's scores together from the workers' passes, as the run's own validation does."""

import collections
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ray_ddp.checkpoint.run_config import read_config
from ray_ddp.checkpoint.weights import saved_parts
from ray_ddp.data.classes import class_conflict
from ray_ddp.data.transfer import to_device
from ray_ddp.engine.method import Rung
from ray_ddp.engine.metrics import Entry, added, joined, means
from ray_ddp.errors import InputError
from ray_ddp.inference.pieces import Piece, micro_batches
from ray_ddp.inference.saved import SavedRun
from ray_ddp.inference.scorer import Scorer, ScoringPlan, as_trained
from ray_ddp.inference.shared_sets import PieceLoader, SharedSets, has_stream, state_of
from ray_ddp.inference.splits import Choice, Selection, call_data, select
from ray_ddp.inference.workers import Session, Workers
from ray_ddp.launch.ray.ray_data import names_ray_data
from ray_ddp.loop.function_metrics import FunctionMetrics
from ray_ddp.loop.generation import Answer, answer_micro_batches, answer_scores
from ray_ddp.loop.whole_set import WholeSet
from ray_ddp.parallel.world import World
from ray_ddp.recipe import MapDataset, with_options
from ray_ddp.report.pictures import Confusion
from ray_ddp.startup.notes import uses_class_scores
from ray_ddp.store.run import Document
from ray_ddp.utils.device import CPU

logger = logging.getLogger(__name__)


@dataclass
class Evaluation:
    scores: dict[str, float]  # val_loss, val_accuracy, ..., val_samples
    confusion: Confusion  # empty unless the model is a classifier


@dataclass
class ClassScore:
    number: int
    precision: float | None  # None when the class was never predicted
    recall: float | None  # None when it has no samples
    samples: int


def evaluations(
    session: Session, run: SavedRun, choice: Choice
) -> tuple[list[Selection], Iterator[Evaluation]]:
    """Returns the chosen sets, and their scores. Workers start when the first is asked for."""
    session.begin(run)
    stored, begun = read_config(run.folder) or {}, state_of(run)
    chosen = select(run, stored, choice)
    sets = [each.dataset for each in chosen]

    def scored() -> Iterator[Evaluation]:
        load = functools.partial(call_data if has_stream(sets) else _chosen_sets, stored, choice)
        shared, parts = (
            SharedSets(run, sets, load, begun),
            saved_parts(run.folder, run.weights_file),
        )
        job = functools.partial(Scorer, shared, parts)
        workers = session.workers(run, job, names_ray_data(run.recipe))
        if workers.are_remote:  # the metrics run here, and may share state with the loss
            as_trained(run, parts, World.single(CPU))
            workers.sends_samples = has_stream(sets)
        yield from (_score(run, workers, *each) for each in enumerate(sets))

    return chosen, scored()


def _chosen_sets(stored: Document, choice: Choice, run: SavedRun) -> list[MapDataset]:
    return [each.dataset for each in select(run, stored, choice)]


def _score(run: SavedRun, workers: Workers[Scorer], number: int, dataset: MapDataset) -> Evaluation:
    """Scores the set that has that number among the workers' sets."""
    conflict = class_conflict(run.info.classes, dataset, "scored")
    try:
        evaluation = _Scoring(run, workers, number, dataset).evaluation()
    except Exception as error:  # as the loss raises for a label beyond the model's classes
        if conflict:
            raise InputError(conflict) from error
        raise
    if conflict and uses_class_scores(run.recipe, evaluation.scores):
        raise InputError(conflict)
    if conflict:
        logger.warning("Note: %s", conflict)
    return evaluation


class _Scoring:
    """The outputs come here in the set's order, so no score depends on who computed them."""

    def __init__(
        self, run: SavedRun, workers: Workers[Scorer], number: int, dataset: MapDataset
    ) -> None:
        self._run, self._workers, self._number, self._samples = run, workers, number, len(dataset)
        self._loader = PieceLoader(dataset, run.settings["seed"], CPU)
        self._whole_set = WholeSet(run.recipe, run.options, workers.device)
        self._plan = self._planned(Rung.ACCUMULATE)
        own = run.recipe.metrics
        metrics = {name: with_options(own[name], run.options) for name in self._plan.metrics}  # type: ignore[arg-type]
        alone, allows_inexact = World.single(workers.device), run.settings["allow_inexact"]
        self._functions = FunctionMetrics(metrics, alone, allows_inexact) if metrics else None

    def evaluation(self) -> Evaluation:
        with torch.no_grad():
            while (found := self._take_all()) is None:
                pass
            scores = found.scores | self._of_answers()
        return Evaluation({f"val_{name}": each for name, each in scores.items()}, found.confusion)

    def _planned(self, lowest: Rung) -> ScoringPlan:
        return self._workers.call(
            functools.partial(Scorer.plan, number=self._number, lowest=lowest)
        )

    def _take_all(self) -> Evaluation | None:
        """Goes through the set. Returns None if it has found that it must do so in another way."""
        plan, functions, whole_set = self._plan, self._functions, self._whole_set
        entries, confusion, fits = list[Entry](), collections.Counter[tuple[int, int]](), True
        whole_set.reset()
        if functions:
            functions.reset()
        take = functools.partial(Scorer.take, number=self._number, method=plan.method)
        pieces, fill = map(Piece, micro_batches(plan.cut)), self._loader.with_samples
        for scored in self._workers.map(take, pieces, "Scoring", self._samples, fill):
            entries, fits = joined([entries, scored.taken.entries]), fits and scored.taken.fits
            confusion.update(scored.confusion)
            for part in scored.taken.parts:
                if functions:
                    functions.add(part._replace(pair=to_device(part.pair, self._workers.device)))
                if plan.has_whole_set:
                    whole_set.add(part, plan.layout)
        if not fits and plan.method.rung is not Rung.SPLIT:
            self._plan = self._planned(Rung.SPLIT)
            return None
        of_whole_set = whole_set.result(plan.layout) if plan.has_whole_set else {}
        if (of_functions := functions.result(plan.layout) if functions else {}) is None:
            return None
        scores = means(added({}, entries)) | of_functions | of_whole_set
        return Evaluation(scores | {"samples": self._samples}, confusion)

    def _of_answers(self) -> dict[str, float]:
        if not self._plan.generates:
            return {}
        settings, answers = self._run.settings, list[Answer]()
        most, size = settings["generate_samples"], settings["micro_batch_size"]
        pieces = list(map(Piece, answer_micro_batches(self._samples, most, size)))
        generate = functools.partial(Scorer.generate, number=self._number)
        total, fill = sum(len(each.micro.indices) for each in pieces), self._loader.with_samples
        for each in self._workers.map(generate, pieces, "Generating", total, fill):
            answers += each.answers
        return answer_scores(self._whole_set, answers)


def per_class(confusion: Confusion, classes: int) -> list[ClassScore]:
    actual: collections.Counter[int] = collections.Counter()
    predicted: collections.Counter[int] = collections.Counter()
    for (true, guess), count in confusion.items():
        actual[true] += count
        predicted[guess] += count
    scores = []
    for number in sorted({*range(classes), *actual, *predicted}):
        right = confusion.get((number, number), 0)
        precision = right / predicted[number] if predicted[number] else None
        recall = right / actual[number] if actual[number] else None
        scores.append(ClassScore(number, precision, recall, actual[number]))
    return scores
