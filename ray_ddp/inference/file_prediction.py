"""Predicts for files that each are one sample, for tables that list such files, and for .npz."""

import functools
import itertools
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from ray_ddp.data import nested
from ray_ddp.data.cpu_fallback import helped_on
from ray_ddp.data.images.folders import images_under
from ray_ddp.data.images.npz import UnlabelledArchive
from ray_ddp.data.images.scale import parse_range, settle_range
from ray_ddp.data.images.table import list_paths
from ray_ddp.data.streams.materialized import pickled
from ray_ddp.engine.advice import is_out_of_memory
from ray_ddp.errors import InputError, users_traceback
from ray_ddp.inference.classifiers import Classifier, classifier_of
from ray_ddp.inference.columns import (
    Columns,
    by_sample,
    class_columns,
    joined_tables,
    output_columns,
    table_of,
)
from ray_ddp.inference.keys import key_names, named_keys
from ray_ddp.inference.pieces import Absent, Piece, numbered
from ray_ddp.inference.saved import SavedRun
from ray_ddp.inference.workers import Session
from ray_ddp.integrations.huggingface import logits_of
from ray_ddp.recipe import Batch
from ray_ddp.startup.objectives import forward_of
from ray_ddp.utils.wording import printable

TABLES = (".csv", ".tsv")


class _File(NamedTuple):
    path: str
    shown: str  # as the user wrote it
    columns: dict[str, str] | None = None  # of its row in a table


class Predicted(NamedTuple):
    table: pa.Table
    unreadable: dict[Path, str]  # with the reason

    @property
    def nbytes(self) -> int:
        return self.table.nbytes


class FilePredictor:
    """A worker's part."""

    def __init__(
        self, classifier: Classifier, with_scores: bool, run: SavedRun, device: torch.device
    ) -> None:
        self._classifier, self._with_scores = classifier, with_scores
        self._run, self._device = run, device
        run.model.to(device)

    def predict(self, pieces: Sequence[Piece]) -> Predicted:
        """Raises Absent unless it has the samples, or the very files that the driver has."""
        files = [each for piece in pieces if piece.samples is None for each in piece.files]
        if any(_version(path) != version for path, version in files):
            raise Absent
        read = self._run.read_files([path for path, _ in files])
        tables, unreadable = [], dict[Path, str]()
        for piece in pieces:
            keys, count = piece.keys or {}, len(piece.micro.indices)
            own = map(pickle.loads, piece.samples) if piece.samples else read
            inputs: list[Batch] = list(itertools.islice(own, count))
            good = [n for n, each in enumerate(inputs) if not isinstance(each, str)]
            bad = (n for n, each in enumerate(inputs) if isinstance(each, str))
            unreadable |= {Path(str(keys["path"][n])): str(inputs[n]) for n in bad}
            if good:
                kept = {name: [column[n] for n in good] for name, column in keys.items()}
                tables.append(table_of(kept, self._columns([inputs[n] for n in good])))
        none = pa.table({name: pa.nulls(0) for name in ("path", "label", "confidence")})
        return Predicted(joined_tables(tables or [none]), unreadable)

    def _columns(self, inputs: list[Tensor]) -> Columns:
        batch = torch.stack(inputs).to(self._device)
        outputs = by_sample(nested.to_cpu(helped_on(self._device, self._outputs)(batch)), {})
        if not outputs or any(len(each) != len(inputs) for each in outputs.values()):
            raise InputError(
                "the model's outputs have no row for each file. Use load_run(RUN).predict."
            )
        if self._classifier.has_scores(outputs):
            return class_columns(outputs["output"], self._run.info.classes, self._with_scores)  # type: ignore[arg-type]
        return output_columns(outputs)

    def _outputs(self, inputs: Tensor) -> Batch:
        run = self._run
        if run.recipe.forward is None:
            return logits_of(run.model(inputs))
        labels = torch.zeros(len(inputs), dtype=torch.long, device=inputs.device)
        try:
            return forward_of(run.recipe, run.options)(run.model, [inputs, labels])[0]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"the recipe's forward fails on a batch of (inputs, labels):\n"
                f"{users_traceback(error)}\nFor other batches, give the samples as --data."
            ) from None


def predict_files(
    session: Session,
    run: SavedRun,
    names: Sequence[str],
    keys: Sequence[str],
    with_scores: bool,
    unreadable: dict[Path, str],
) -> Iterator[pa.Table]:
    """Yields the rows in order. Files that cannot be read go into `unreadable`, with the reason."""
    paths, size = [Path(name).expanduser() for name in names], run.settings["micro_batch_size"]
    for name in (name for name, path in zip(names, paths, strict=True) if not path.exists()):
        raise InputError(
            f"{name} is no file on a disk. This run reads s3:// only through --data."
            if "://" in name
            else f"{name} does not exist."
        )
    list(run.read_files([]))  # which refuses a run that reads no files
    is_archive = [path.suffix.lower() == ".npz" and not run.recipe.read_file for path in paths]
    if any(is_archive):
        if not all(is_archive):
            raise InputError(
                "the images of an .npz have no paths. Give it in a command of its own."
            )
        key_names(keys, ())
        archives = list(map(UnlabelledArchive, paths))
        total = sum(sum(each.counts.values()) for each in archives)
        pieces = _pieces_of_archives(run, archives, size)
    else:
        if not (files := [each for path in paths for each in _files_of(path, run)]):
            raise InputError("there are no images in the given folders.")
        named = key_names(keys, next((each.columns for each in files if each.columns), {}))
        total, pieces = len(files), _pieces_of_files(files, named, size)
    workers = session.workers(
        run, functools.partial(FilePredictor, classifier_of(run), with_scores)
    )
    fill = functools.partial(_with_samples, run)
    for each in workers.map(FilePredictor.predict, pieces, "Predicting", total, fill):
        unreadable |= each.unreadable
        yield each.table


def _files_of(path: Path, run: SavedRun) -> Iterable[_File]:
    """A folder stands for the images in it, and a table for those that it lists."""
    if path.is_dir():
        return (_File(each, each) for each in map(str, images_under(path)))
    if path.suffix.lower() not in TABLES or run.recipe.read_file:
        return [_File(str(path), str(path))]
    found, columns, names = list_paths(path)
    return (
        _File(str(found[row]), name, {header: cells[row] for header, cells in columns.items()})
        for row, name in enumerate(names)
    )


def _pieces_of_files(files: Sequence[_File], names: Sequence[str], size: int) -> Iterator[Piece]:
    for micro, own in numbered(files, size):
        keys = named_keys([each.columns for each in own], names)
        paths = [Path(each.path).absolute() for each in own]
        yield Piece(
            micro,
            keys={"path": [printable(each.shown) for each in own], **keys},
            files=[(path, _version(path)) for path in paths],
        )


def _pieces_of_archives(
    run: SavedRun, archives: Sequence[UnlabelledArchive], size: int
) -> Iterator[Piece]:
    """An .npz can be read only from its start, so the driver reads it."""

    def images() -> Iterator[tuple[str, str, int, bytes]]:
        normalize, given = run.normalize, parse_range(run.info.pixel_range)
        assert normalize
        for archive in archives:
            deep = {archive.path / str(n): each for n, each in enumerate(archive.measure()) if each}
            decoded = archive.decode(run.info.input_shape, settle_range(deep, given))
            places = ((name, n) for name, count in archive.counts.items() for n in range(count))
            for place, pixels in zip(places, decoded, strict=True):
                yield printable(archive.path), *place, pickled(normalize(torch.tensor(pixels)))

    for micro, own in numbered(images(), size):
        paths, arrays, indices, samples = map(list, zip(*own, strict=True))
        yield Piece(micro, samples, {"path": paths, "array": arrays, "index": indices})


def _with_samples(run: SavedRun, piece: Piece) -> Piece:
    read = run.read_files([path for path, _ in piece.files])
    return piece._replace(samples=piece.samples or list(map(pickled, read)))


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns
