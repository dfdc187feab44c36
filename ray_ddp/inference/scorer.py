"""A worker's part of `evaluate`: passes over pieces of a set, by the run's own `Evaluator`."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ray_ddp.check.ladder import Ladder, Wishes
from ray_ddp.check.trial import Subject
from ray_ddp.checkpoint.formats.v1 import States
from ray_ddp.checkpoint.migrations import migrate_attributes, migrate_buffers
from ray_ddp.data import nested
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import Batching
from ray_ddp.engine.extra_state import ExtraState
from ray_ddp.engine.method import Method, Rung
from ray_ddp.engine.objective import Supervised
from ray_ddp.inference.forward import dry_run_of
from ray_ddp.inference.pieces import Piece
from ray_ddp.inference.saved import SavedRun
from ray_ddp.inference.shared_sets import PieceLoader, SharedSets
from ray_ddp.loop.callbacks.classification import Predictions
from ray_ddp.loop.evaluator import Evaluator, Taken, Validation
from ray_ddp.loop.generation import Answer
from ray_ddp.parallel.buffers import Buffers
from ray_ddp.parallel.trained import Extras, TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.recipe import collate_of
from ray_ddp.report.pictures import Confusion
from ray_ddp.startup.adapting import adapted
from ray_ddp.startup.optimizer import build_optimizers


class ScoringPlan(NamedTuple):
    """How a set is scored. One worker finds it, and all follow it."""

    method: Method
    cut: Batching
    layout: nested.Layout
    metrics: list[str]  # the recipe's functions that get the outputs
    has_whole_set: bool  # whether `score` or a metric object gets them
    generates: bool


class Scored(NamedTuple):
    taken: Taken
    confusion: Confusion

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for part in self.taken.parts for _, t in nested.tensors(part.pair))


class Answered(NamedTuple):
    answers: list[Answer]
    nbytes: int = 0  # the driver keeps them all anyway


class _Prepared(NamedTuple):
    validation: Validation
    ladder: Ladder
    evaluator: Evaluator
    loader: PieceLoader
    metrics: list[str]


class Scorer:
    """Holds the model and the sets. `parts` is the rest of the weights' checkpoint."""

    def __init__(self, sets: SharedSets, parts: States, run: SavedRun, on: torch.device) -> None:
        self._run, self._world, self._sets = run, World.single(on), sets.open(run)
        self._trained = as_trained(run, parts, self._world)
        self._prepared = functools.lru_cache(1)(self._prepare)

    def plan(self, number: int, lowest: Rung) -> ScoringPlan:
        validation, ladder, evaluator, _, metrics = self._prepared(number)
        ladder.check(0, lowest)
        needs_outputs = metrics or validation.whole_set
        return ScoringPlan(
            ladder.method,
            evaluator.cut(ladder.method),
            validation.layout(operator.call) if needs_outputs else {},
            metrics,
            validation.whole_set is not None,
            validation.generation is not None,
        )

    def take(self, pieces: Sequence[Piece], number: int, method: Method) -> Scored:
        prepared, predictions = self._prepared(number), Predictions()
        batches = prepared.loader.batches(pieces)
        taken = prepared.evaluator.take(self._run.model, method, batches, predictions.add)
        return Scored(taken, predictions.summarize()[0])

    def generate(self, pieces: Sequence[Piece], number: int) -> Answered:
        prepared, model = self._prepared(number), self._run.model
        generation, batches = prepared.validation.generation, prepared.loader.batches(pieces)
        assert generation
        found = (generation.answers(model, batch) for _, batch in batches if batch is not None)
        return Answered([answer for answers in found for answer in answers])

    def _prepare(self, number: int) -> _Prepared:
        run, world, dataset = self._run, self._world, self._sets[number]
        settings, device = run.settings, world.device
        dry = dry_run_of(self._trained, run.recipe, run.options, settings, device)
        dry.recipe = recipe = adapted(dry, dataset, dataset, validation=True)
        validation, samples = dry.validation(dataset), dry.samples(dataset, True)
        sizes = settings["micro_batch_size"], settings["batch_size"]
        subject = Subject(self._trained, dry.holders, samples, world, *sizes, trains=False)
        wishes = Wishes(recipe.whole_batch_loss)
        ladder = Ladder(validation.objectives, subject, wishes, is_cut=True)
        validation = dataclasses.replace(validation, ladder=ladder)
        given = settings["seed"], device, collate_of(recipe, run.options, validation=True)
        evaluator = Evaluator(validation, lambda micros: Loader(dataset, micros, *given), world)
        metrics: list[str] = []
        for each in validation.objectives.values():
            if isinstance(each, Supervised):  # a metric may fail on the few samples of a trial
                metrics, each.metrics = list(each.metrics), {}
        return _Prepared(validation, ladder, evaluator, PieceLoader(dataset, *given), metrics)


def as_trained(run: SavedRun, parts: States, alone: World) -> TrainedModules:
    """Gives the loss and the model what the checkpoint has of them besides model.pt."""
    device = alone.device
    trained = TrainedModules(run.model, run.recipe.loss).to(device)
    if extras := parts.get("extras"):
        optimizers = build_optimizers(run.recipe, run.options, run.settings["lr"], trained)
        trained.adopt(optimizers.parameters(), device)
        Extras(trained).load_state_dict(extras)
    migrate_attributes(parts)
    if extra := parts.get("extra_state"):
        roots = {name: getattr(run.recipe, name) for name in ("loss", "step", "forward")}
        state = ExtraState({"model": run.model} | roots, [], [trained], device)
        state.load_state_dict(extra)
    migrate_buffers(parts)
    Buffers(trained, alone).load_state_dict(parts.get("buffers", {}))
    return trained.eval()
