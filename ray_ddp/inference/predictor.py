"""A worker's part of `predict` on a data set: a row for each sample, which is never another's."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from ray_ddp.data import nested
from ray_ddp.data.cpu_fallback import helped_on
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.shards.dataset import probed_part
from ray_ddp.data.streams.materialized import Materialized
from ray_ddp.engine.advice import is_out_of_memory
from ray_ddp.errors import InputError, RayDDPError, users_traceback
from ray_ddp.inference.classifiers import Classifier
from ray_ddp.inference.columns import (
    Columns,
    Outputs,
    by_sample,
    class_columns,
    joined_tables,
    output_columns,
    table_of,
)
from ray_ddp.inference.forward import passes_for
from ray_ddp.inference.keys import keys_of
from ray_ddp.inference.order import are_reversed, distance, has_rows, tried
from ray_ddp.inference.pieces import Keys, Piece
from ray_ddp.inference.saved import SavedRun
from ray_ddp.inference.shared_sets import PieceLoader, SharedSets
from ray_ddp.loop.generation import answers_of
from ray_ddp.recipe import Batch, MapDataset, with_options


class Wanted(NamedTuple):
    """The columns of the output."""

    keys: Sequence[str]  # of the data's
    classifier: Classifier
    with_scores: bool


class Predictor:
    def __init__(self, sets: SharedSets, wanted: Wanted, run: SavedRun, on: torch.device) -> None:
        opened = sets.open(run)
        run.model.to(on)
        self._of = functools.lru_cache(1)(lambda n: _SetPredictor(opened[n], wanted, run, on))

    def predict(self, pieces: Sequence[Piece], number: int) -> pa.Table:
        return self._of(number).predict(pieces)

    def tells_apart(self, one: list[bytes], other: list[bytes]) -> bool:
        """Tells whether two lists of pickled samples get other predictions."""
        first, again, second = (self._of(0).outputs_for(each) for each in (one, one, other))
        return distance(first, second) > 10 * distance(first, again)


class _SetPredictor:
    """Takes one sample at a time where a batch's outputs cannot be traced to its samples."""

    def __init__(
        self, dataset: MapDataset, wanted: Wanted, run: SavedRun, on: torch.device
    ) -> None:
        self._dataset, self._wanted, self._run, self._device = dataset, wanted, run, on
        self._passes = passes_for(run.model, dataset, run.recipe, run.options, run.settings, on)
        self._loader = self._loader_of(dataset)
        self._keeps_order = self._has_more_rows = False
        self._blank: Columns = {}  # for a sample that `collate` drops
        try:
            self._try()
        except Exception as error:
            if isinstance(error, RayDDPError) or is_out_of_memory(error):
                raise
            raise InputError(
                f"the recipe fails on these samples:\n{users_traceback(error)}\nIf its collate or "
                "forward needs labels, give the samples any, such as 0."
            ) from None

    def predict(self, pieces: Sequence[Piece]) -> pa.Table:
        tables: list[pa.Table | None] = [None] * len(pieces)
        for number, (keys, outputs) in enumerate(self._taken(pieces if self._keeps_order else [])):
            if has_rows(outputs, len(pieces[number].micro.indices)):
                tables[number] = table_of(keys, self._columns(outputs))
        found = (self._singly(p) if t is None else t for p, t in zip(pieces, tables, strict=True))
        return joined_tables(list(found))

    def outputs_for(self, samples: list[bytes]) -> Outputs:
        loader = self._loader_of(Materialized(samples))
        return self._outputs(next(loader.batches([_piece_of(np.arange(len(samples)))]))[1])

    def _try(self) -> None:
        """Finds out whether the outputs follow the samples. A `collate` may sort them by length."""
        probes = probed_part(self._dataset)
        indices, loader = (
            tried(probes, self._run.settings["micro_batch_size"]),
            self._loader_of(probes),
        )
        pieces, count = [_piece_of(indices), _piece_of(indices[::-1].copy())], len(indices)
        forth, back = (self._outputs(batch) for _, batch in loader.batches(pieces))
        self._has_more_rows = any(len(each) > count for each in forth.values())
        if has_rows(forth, count) and has_rows(back, count) and not self._passes.joins_samples:
            self._keeps_order = are_reversed(forth, back, count)
        singles = loader.batches([_piece_of(np.array([n])) for n in range(min(len(probes), 64))])
        found = (outputs for _, batch in singles if (outputs := self._outputs(batch)))
        if not (outputs := forth or next(found, Outputs())):
            raise InputError(
                "the recipe gives no outputs for these samples: its collate drops them, or its "
                "forward returns no tensor with a row for each."
            )
        columns = self._columns(_as_one(outputs) if self._has_more_rows else outputs)
        self._blank = {name: pa.nulls(1, each.type) for name, each in columns.items()}

    def _singly(self, piece: Piece) -> pa.Table:
        singles = [
            Piece(
                piece.micro._replace(indices=piece.micro.indices[n : n + 1]),
                piece.samples and piece.samples[n : n + 1],
                piece.keys and {name: column[n : n + 1] for name, column in piece.keys.items()},
            )
            for n in range(len(piece.micro.indices))
        ]
        tables = []
        for keys, outputs in self._taken(singles):
            is_dropped = not any(map(len, outputs.values())) and not self._has_more_rows
            outputs = _as_one(outputs) if self._has_more_rows else outputs
            if outputs and not (is_dropped or has_rows(outputs, 1)):
                raise InputError(
                    "the outputs have one row for some samples, and several for others. Give the "
                    "recipe a forward that returns a list with an item for each sample."
                )
            has_row = outputs and not is_dropped
            tables.append(table_of(keys, self._columns(outputs) if has_row else self._blank))
        return joined_tables(tables)

    def _taken(self, pieces: Sequence[Piece]) -> Iterator[tuple[Keys, Outputs]]:
        for piece, (micro, batch) in zip(pieces, self._loader.batches(pieces), strict=True):
            outputs = self._outputs(batch)
            yield piece.keys or keys_of(self._dataset, micro.indices, self._wanted.keys), outputs

    def _outputs(self, batch: Batch) -> Outputs:
        run, objective = self._run, self._passes.objective
        if batch is None:
            return {}
        if run.recipe.generate:
            generate = helped_on(self._device, with_options(run.recipe.generate, run.options))
            with objective.autocast():
                answers = answers_of(generate(run.model, batch), batch)
            return {"answer": [each.answer for each in answers]}
        outputs = objective.outputs(run.model, batch)[0]
        return by_sample(nested.to_cpu(outputs), self._passes.layout)

    def _columns(self, outputs: Outputs) -> Columns:
        if self._wanted.classifier.has_scores(outputs):
            classes = self._run.info.classes
            return class_columns(outputs["output"], classes, self._wanted.with_scores)  # type: ignore[arg-type]
        return output_columns(outputs)

    def _loader_of(self, dataset: MapDataset) -> PieceLoader:
        return PieceLoader(dataset, self._run.settings["seed"], self._device, self._passes.collate)


def _piece_of(indices: np.ndarray) -> Piece:
    return Piece(MicroBatch.in_evaluation(indices))


def _as_one(outputs: Outputs) -> Outputs:
    """Takes all rows as one sample's, as are those of its tokens."""
    return {name: [each] for name, each in outputs.items()}
