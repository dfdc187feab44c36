"""Finds out what `predict` was given, and yields the rows for it."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from ray_ddp.checkpoint.run_config import read_config
from ray_ddp.data.images.decode import EXTENSIONS
from ray_ddp.data.shards.files import S3
from ray_ddp.data.shards.formats import SUFFIXES
from ray_ddp.data.shards.patterns import QUERY, has_suffix
from ray_ddp.data.shards.sets import TOKENS
from ray_ddp.errors import InputError
from ray_ddp.inference.answering import answer_files, files_of_split
from ray_ddp.inference.file_prediction import predict_files
from ray_ddp.inference.new_shards import has_shards
from ray_ddp.inference.saved import SavedRun
from ray_ddp.inference.set_prediction import predict_sets
from ray_ddp.inference.splits import Choice, request_of
from ray_ddp.inference.workers import Session
from ray_ddp.integrations.causal.tokens import causal_model
from ray_ddp.recipes.language import is_language_recipe

BINARY_SHARDS = SUFFIXES["parquet"] + SUFFIXES["tar"] + SUFFIXES["arrow"]


@dataclass
class Prediction:
    """One command's request. `rows` and `unreadable` fill as its tables are read."""

    files: Sequence[str]
    choice: Choice
    keys: Sequence[str]
    with_scores: bool
    max_new_tokens: int
    rows: int = 0
    unreadable: dict[Path, str] = field(default_factory=dict)  # with the reason

    def tables(
        self, session: Session, run: SavedRun, is_keyed: bool
    ) -> Generator[pa.Table, None, None]:
        """Yields at least one table, all with the same columns. Only a lone one can be empty."""
        names = None
        for table in self._tables(session, run, is_keyed):
            if len(table):
                if table.column_names != (names := names or table.column_names):
                    raise InputError(
                        f"some rows have the columns {', '.join(names)}, and others "
                        f"{', '.join(table.column_names)}. Predict for one --split at a time."
                    )
                self.rows += len(table)
                yield table
        if not self.rows:
            yield table

    def _tables(self, session: Session, run: SavedRun, is_keyed: bool) -> Iterator[pa.Table]:
        files, choice, stored = self.files, self.choice, read_config(run.folder) or {}
        session.begin(run)
        if run.settings["recipe"] == "images" and choice.data and not (files or choice.split):
            files, choice = [choice.data], Choice()  # which need no labels
        is_causal = causal_model(run.model) is not None and not run.recipe.read_file
        if (
            files
            and has_shards(stored)
            and all(_are_shards(name, run, is_causal) for name in files)
        ):
            return predict_sets(session, run, files, choice, self.keys, self.with_scores)
        if files and choice.data:
            raise InputError("give the samples either as files or as --data.")
        if is_causal and (files or is_language_recipe(run.recipe)):
            data = choice.data or request_of(run, stored, choice).own or ""
            prompts = files or files_of_split(data, choice.split)
            return answer_files(session, run, prompts, self.max_new_tokens, self.keys, is_keyed)
        if files:
            return predict_files(session, run, files, self.keys, self.with_scores, self.unreadable)
        return predict_sets(session, run, (), choice, self.keys, self.with_scores)


def _are_shards(name: str, run: SavedRun, is_causal: bool) -> bool:
    """Tells new shards from what else a run that trained on shards may be given."""
    path = Path(name).expanduser()
    if is_causal:  # whose files of text are prompts
        return has_suffix(QUERY.sub("", name), TOKENS)
    if path.is_dir():
        return not any(each.suffix.lower() in EXTENSIONS for each in path.rglob("*"))
    if run.recipe.read_file:
        return name.startswith(S3) or has_suffix(name, BINARY_SHARDS)
    return path.suffix.lower() not in EXTENSIONS
