"""Writes Arrow tables of predictions one after another, as CSV, JSON Lines or Parquet."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from ray_ddp.errors import InputError
from ray_ddp.store.run import json_line
from ray_ddp.utils.wording import printable

FORMULA_STARTS = ("=", "+", "-", "@")
GROUP_ROWS, GROUP_BYTES = 65_536, 16 << 20  # of a row group of Parquet
TEXT_ROWS = 1024  # that are Python's values at a time


def csv_text(
    tables: Iterable[pa.Table], shown: Callable[[str], str] = printable, end: str = "\r\n"
) -> Iterator[str]:
    """Yields the header and the rows, a few at a time. `shown` spells a text out."""

    def lines(rows: Iterable[Iterable[str]]) -> str:
        csv.writer(text := io.StringIO(), lineterminator=end).writerows(rows)
        return text.getvalue()

    for number, table in enumerate(tables):
        if not number:
            yield lines([[as_text_cell(shown(name)) for name in table.column_names]])
        for batch in table.to_batches(TEXT_ROWS):
            columns = zip(batch.column_names, batch.columns, strict=True)
            yield lines(zip(*(_cells(*each, shown) for each in columns), strict=True))


def _cells(name: str, column: pa.Array, shown: Callable[[str], str]) -> list[str]:
    kind = column.type
    if name == "confidence":
        return ["" if value is None else f"{value:.4f}" for value in column.to_pylist()]
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return column.cast(pa.string()).fill_null("").to_pylist()  # the fewest digits that tell it
    text = _json if pa.types.is_nested(kind) else str
    return ["" if each is None else as_text_cell(shown(text(each))) for each in column.to_pylist()]


def as_text_cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    risky = text.lstrip().startswith(FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky else text


def json_text(tables: Iterable[pa.Table]) -> Iterator[str]:
    for batch in (batch for table in tables for batch in table.to_batches(TEXT_ROWS)):
        yield "".join(f"{_json(row)}\n" for row in batch.to_pylist())


def _json(value: object) -> str:
    try:
        return json.dumps(value, default=str, allow_nan=False)
    except ValueError:  # JSON has no NaN
        finite = json_line({"": json.loads(json.dumps(value, default=str))})
        return json.dumps(json.loads(finite)[""])


class TableWriter:
    """Writes files of one format. Those of Parquet all get the types of the first."""

    def __init__(self, format: str) -> None:
        self.format, self._schema = format, None

    def write(self, tables: Iterable[pa.Table], file: IO[bytes]) -> None:
        """There must be at least one table."""
        if self.format != "parquet":
            for text in (csv_text if self.format == "csv" else json_text)(tables):
                file.write(text.encode())
            return
        groups = self._row_groups(tables)
        with pq.ParquetWriter(file, (first := next(groups)).schema) as writer:
            writer.write_table(first)
            for group in groups:
                writer.write_table(group)

    def _row_groups(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        for group in bundles(tables, GROUP_ROWS, GROUP_BYTES):
            held = list(group)
            try:
                whole = pa.concat_tables(held, promote_options="permissive")
                self._schema = self._schema or whole.schema
                whole = whole.cast(self._schema)
            except (pa.ArrowException, ValueError) as error:
                raise InputError(
                    f"a column changes its type from row to row, which Parquet cannot hold "
                    f"({error}). Use --format jsonl."
                ) from None
            yield whole


def bundles(
    tables: Iterable[pa.Table], rows: int, size: int, is_due: Callable[[], bool] = lambda: False
) -> Iterator[Iterator[pa.Table]]:
    """Yields runs of tables, each until it has so many rows or bytes. Use up each in turn."""

    def bundle(table: pa.Table | None) -> Iterator[pa.Table]:
        held_rows = held_size = 0
        while table is not None:
            yield table
            held_rows, held_size = held_rows + len(table), held_size + table.nbytes
            is_full = held_rows >= rows or held_size >= size or is_due()
            table = None if is_full else next(rest, None)

    return map(bundle, rest := iter(tables))
