"""Has a saved causal language model answer files of prompts."""

import functools
import os
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from ray_ddp.data.chats.cache import naming
from ray_ddp.data.chats.encoding import Encoder
from ray_ddp.data.chats.examples import COLUMNS, BadRow, Chat, prompt_of
from ray_ddp.data.chats.files import SUFFIXES, Row, find_splits, read_rows
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.shards.files import ShardFile
from ray_ddp.data.shards.patterns import QUERY, has_suffix
from ray_ddp.engine.objective import Objective
from ray_ddp.errors import InputError
from ray_ddp.inference.columns import table_of
from ray_ddp.inference.keys import columns_in, key_names, named_keys
from ray_ddp.inference.pieces import Piece
from ray_ddp.inference.saved import SavedRun
from ray_ddp.inference.spool import Spool
from ray_ddp.inference.tokenizers import text_tokenizer
from ray_ddp.inference.workers import Session
from ray_ddp.integrations.causal.answers import answer, context_of
from ray_ddp.integrations.causal.tokens import causal_model
from ray_ddp.utils.wording import printable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SORTED_BATCHES = 32  # whose prompts are grouped by length, so that they pad less
SPLITS = {"train": "train", "val": "validation", "test": "test"}


class Prompt(NamedTuple):
    text: str  # of a chat, its last message
    tokens: list[int]
    opening: str  # of the answer, which the text has already
    file: str
    row: int
    keys: dict[str, object]


class Answers(NamedTuple):
    texts: dict[int, str]  # by the prompt's number
    nbytes: int = 0


class Answerer:
    """A worker's part."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", most: int, run: SavedRun, device: torch.device
    ) -> None:
        self._tokenizer, self._most, self._model = tokenizer, most, run.model.to(device)
        self._autocast = Objective(run.settings["precision"], device).autocast

    def answer(self, pieces: Sequence[Piece]) -> Answers:
        texts: dict[int, str] = {}
        for piece in pieces:
            prompts = [torch.tensor(pickle.loads(each)) for each in piece.samples or ()]
            with self._autocast():
                found = answer(self._model, self._tokenizer, prompts, self._most)
            texts.update(zip(piece.micro.indices.tolist(), found, strict=True))
        return Answers(texts)


def files_of_split(data: str, split: str | None) -> list[ShardFile]:
    """Returns the files of --data, as `sft` finds them: those for validation, or else all."""
    found = {name: files for name, files in find_splits(data).items() if name}
    split = split or ("val" if "validation" in found else "all")
    if split == "all":
        return [file for files in found.values() for file in files]
    if SPLITS[split] not in found:
        raise InputError(f"{data} has no {SPLITS[split]} files. Name the files with the prompts.")
    return found[SPLITS[split]]


def answer_files(
    session: Session,
    run: SavedRun,
    files: Sequence[str | ShardFile],
    most: int,
    keys: Sequence[str],
    is_keyed: bool,
) -> Iterator[pa.Table]:
    """Yields each row's prompt with the likeliest answer, of up to `most` tokens, in order.

    All rows are checked first, so that a bad one costs no answers.
    """
    pretrained = causal_model(run.model)
    assert pretrained is not None
    tokenizer = text_tokenizer(run, pretrained)
    encoder, names = Encoder(tokenizer, context_of(pretrained.config)), list[str]()

    def read() -> Iterator[Prompt]:
        rows = ((file, *each) for file in files for each in enumerate(_rows(file)))
        for number, (file, place, row) in enumerate(rows):
            if not number:
                names.extend(key_names(keys, columns_in(row.value)))
            own = {name: each for name, (each,) in named_keys([row.value], names).items()}
            path = printable(file.path if isinstance(file, ShardFile) else QUERY.sub("", file))
            yield Prompt(*_prompt(row, encoder, bool(run.info.chat_template)), path, place, own)

    if not len(prompts := Spool(read(), "list of prompts")):
        raise InputError(f"there is no prompt in {', '.join(map(str, files))}.")
    workers = session.workers(run, functools.partial(Answerer, tokenizer, most))
    pieces, waiting, done = _pieces(prompts, run.settings["micro_batch_size"]), dict[int, str](), 0
    for found in workers.map(Answerer.answer, pieces, "Answering", len(prompts)):
        waiting, ready = waiting | found.texts, []
        while done in waiting:
            ready.append((prompts[done], waiting.pop(done)))
            done += 1
        if ready:
            yield _table(ready, is_keyed or bool(keys))


def _pieces(prompts: Spool, size: int) -> Iterator[Piece]:
    for start in range(0, len(prompts), SORTED_BATCHES * size):
        numbers = range(start, min(start + SORTED_BATCHES * size, len(prompts)))
        tokens = {number: prompts[number].tokens for number in numbers}
        order = sorted(tokens, key=lambda number: -len(tokens[number]))
        for own in (order[first : first + size] for first in range(0, len(order), size)):
            samples = [pickle.dumps(tokens[number]) for number in own]
            yield Piece(MicroBatch.in_evaluation(np.array(own)), samples)


def _table(pairs: Sequence[tuple[Prompt, str]], is_keyed: bool) -> pa.Table:
    prompts = [prompt for prompt, _ in pairs]
    places = [{"file": each.file, "row": each.row} | each.keys for each in prompts]
    keys = {name: [each[name] for each in places] for name in places[0] if is_keyed}
    answers = [text.removeprefix(prompt.opening) for prompt, text in pairs]
    texts = {"prompt": pa.array(each.text for each in prompts), "answer": pa.array(answers)}
    return table_of(keys, texts)


def _rows(name: str | ShardFile) -> Iterator[Row]:
    if isinstance(name, ShardFile):
        yield from read_rows(name, COLUMNS)
        return
    if os.path.isdir(path := Path(name).expanduser()):
        raise InputError(f"{name} is a folder. Name the files with the prompts, or use --data.")
    if has_suffix(QUERY.sub("", name), SUFFIXES):
        yield from read_rows(find_splits(name)["train"][0], COLUMNS)
        return
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield Row(f"{name}, line {number:,}", line.removesuffix("\n"))
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"cannot read {name} as UTF-8 text, with a prompt a line: {error}"
        ) from None


def _prompt(row: Row, encoder: Encoder, as_chat: bool) -> tuple[str, list[int], str]:
    with naming(row.place):
        example = prompt_of(row.value, as_chat)
        if not 0 < len(tokens := encoder.prompt(example)) < encoder.most:
            raise BadRow(
                f"it has {len(tokens):,} tokens. The model takes 1 to {encoder.most - 1:,}."
            )
    text = example.messages[-1]["content"] if isinstance(example, Chat) else example.prompt
    return str(text), list(tokens), encoder.opening(example)
