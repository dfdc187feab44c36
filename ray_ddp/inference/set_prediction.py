"""Predicts for a recipe's data sets: those that its `data` returns, and new shards."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from ray_ddp.checkpoint.run_config import read_config
from ray_ddp.data.images.sets import ImageSet
from ray_ddp.data.sampler import Batching
from ray_ddp.data.sets import title_of
from ray_ddp.data.streams.kinds import is_ray_data
from ray_ddp.data.streams.materialized import Materialized, pickled
from ray_ddp.data.streams.stream import Pass, Stream
from ray_ddp.errors import InputError
from ray_ddp.inference.classifiers import classifier_of
from ray_ddp.inference.keys import columns_of, key_names, keys_of, named_keys
from ray_ddp.inference.new_shards import has_shards, lacks, read_as_own, variants
from ray_ddp.inference.pieces import Piece, micro_batches, numbered
from ray_ddp.inference.predictor import Predictor, Wanted
from ray_ddp.inference.saved import SavedRun
from ray_ddp.inference.shared_sets import (
    PROBES,
    Carried,
    PieceLoader,
    SharedSets,
    has_stream,
    state_of,
)
from ray_ddp.inference.splits import Choice, call_data, check_pixel_range, request_of, select
from ray_ddp.inference.workers import Session, Workers
from ray_ddp.launch.ray.ray_data import NeedsRay, names_ray_data, with_ray_if_needed
from ray_ddp.recipe import Batch, MapDataset
from ray_ddp.startup.datasets import data_path
from ray_ddp.store.run import Document
from ray_ddp.utils.device import CPU

logger = logging.getLogger(__name__)


class _OpenStream(Carried):
    """A stream that is read once, as its pieces are needed. Its first samples serve for trials."""

    __slots__ = ("_rest",)  # so that undoing a trial does not touch the iterator

    def __init__(self, samples: Iterator[Batch], title: str) -> None:
        if not (first := list(itertools.islice(samples, PROBES))):
            raise InputError(f"the {title} is an empty stream. Check --data.")
        super().__init__(len(first), Materialized(map(pickled, first)))
        self._rest = itertools.chain(first, samples)

    def __reduce__(self) -> tuple[type[Carried], tuple[object, ...]]:
        return Carried, (len(self), self.probed())

    def pieces(self, size: int, names: Sequence[str]) -> Iterator[Piece]:
        for micro, samples in numbered(self._rest, size):
            keys = {"index": micro.indices.tolist()} | named_keys(samples, names)
            yield Piece(micro, list(map(pickled, samples)), keys)


def predict_sets(
    session: Session,
    run: SavedRun,
    files: Sequence[str],
    choice: Choice,
    keys: Sequence[str],
    with_scores: bool,
) -> Iterator[pa.Table]:
    """Yields the rows of new shards, or without `files` of the chosen sets, in order."""
    stored, begun, seed = read_config(run.folder) or {}, state_of(run), run.settings["seed"]
    found = with_ray_if_needed(lambda: _sets(files, stored, choice, run), session.stack)
    sets = [
        _OpenStream(_samples_of(each, seed, session.stack), title_of(part))
        if isinstance(each, Stream)
        else each
        for part, each in found.items()
    ]
    columns = list(map(columns_of, sets))
    names = key_names(keys, [name for name in columns[0] if all(name in each for each in columns)])
    load = functools.partial(call_data, stored, choice)
    if not has_stream(sets):
        load = functools.partial(_listed_sets, files, stored, choice)
    wanted = Wanted(names, classifier_of(run), with_scores)
    job = functools.partial(Predictor, SharedSets(run, sets, load, begun), wanted)
    sources = (each.source for each in found.values() if isinstance(each, Stream))
    workers = session.workers(
        run, job, names_ray_data(run.recipe) or any(map(is_ray_data, sources))
    )
    workers.sends_samples = workers.are_remote and has_stream(sets)
    for name, one, other in variants(sets[0]) if files else ():  # type: ignore[arg-type]
        if workers.call(functools.partial(Predictor.tells_apart, one=one, other=other)):
            raise lacks(name)
    for number, (part, dataset) in enumerate(zip(found, sets, strict=True)):
        for table in _tables(run, workers, number, dataset, names):
            yield table.add_column(0, "set", pa.repeat(part, len(table))) if sets[1:] else table


def _tables(
    run: SavedRun, workers: Workers[Predictor], number: int, dataset: MapDataset, names: list[str]
) -> Iterator[pa.Table]:
    size, work = (
        run.settings["micro_batch_size"],
        functools.partial(Predictor.predict, number=number),
    )
    if isinstance(dataset, _OpenStream):
        return workers.map(work, dataset.pieces(size, names), "Predicting", None)
    loader = PieceLoader(dataset, run.settings["seed"], CPU)

    def fill(piece: Piece) -> Piece:
        filled = loader.with_samples(piece)
        return filled._replace(keys=keys_of(dataset, piece.micro.indices, names))

    pieces = map(Piece, micro_batches(Batching(len(dataset), len(dataset), size)))
    return workers.map(work, pieces, "Predicting", len(dataset), fill)


def _sets(
    files: Sequence[str], stored: Document, choice: Choice, run: SavedRun
) -> dict[str, MapDataset | Stream]:
    """Returns the sets by their names. They are picked as `evaluate` picks them, but whole."""
    request = request_of(run, stored, choice)
    data = request.data or request.own
    if run.settings["recipe"] == "images":
        (chosen,) = select(run, stored, choice._replace(is_whole=True))
        logger.warning("Data: %s", chosen.description)
        return {"": chosen.dataset}
    try:
        sets = request.load(data)
    except InputError as error:
        if isinstance(error, NeedsRay) or not has_shards(stored):
            raise
        if not files:
            raise InputError(f"{error} To predict for shards, name them without --data.") from None
        raise InputError(
            "new shards are prepared as the recipe's data() prepares the run's own, and it fails: "
            f"{error} If they have moved, give their place as --data."
        ) from None
    if files:
        return {"": read_as_own(files, sets)}
    check_pixel_range(run, sets.train)
    path, train = data_path(data), sets.train
    is_missing = request.is_other and isinstance(path, Path) and not path.exists()
    if is_missing and not isinstance(train, Stream) and request.is_runs("train", train):
        raise InputError(f"--data {path} does not exist, and the recipe's data() ignores it.")
    parts, split = dict(sets.parts), choice.split or ("val" if sets.vals else "all")
    like = parts.get("val", sets.train)
    if (
        split == "test"
        and split not in parts
        and isinstance(like, ImageSet)
        and (test := like.test_set())
    ):
        parts["test"] = test
    parts = {p: each for p, each in parts.items() if split in ("all", p.partition(" ")[0])}
    if not parts:
        raise InputError(
            f"the recipe's data() returns no {title_of(split)}. Pick one of: "
            f"{', '.join(dict.fromkeys(f'--split {n.split()[0]}' for n in sets.parts))}."
        )
    # A set that is returned twice is predicted once.
    sources = {id(e.source if isinstance(e, Stream) else e): p for p, e in reversed(parts.items())}
    text = "all samples" if split == "all" else f"the {title_of(split)}"
    more = "; --split all takes its other samples too" * (len(parts) < len(sets.parts))
    logger.warning("Data: %s%s%s", text, f" of {path}" if path else "", more)
    return {part: each for part, each in parts.items() if part in sources.values()}


def _listed_sets(
    files: Sequence[str], stored: Document, choice: Choice, run: SavedRun
) -> list[MapDataset]:
    return list(_sets(files, stored, choice, run).values())  # type: ignore[arg-type]


def _samples_of(stream: Stream, seed: int, stack: contextlib.ExitStack) -> Iterator[Batch]:
    reading = stack.enter_context(contextlib.closing(Pass(stream.source, None, PROBES, seed)))
    while samples := reading.take().samples:
        yield from samples
