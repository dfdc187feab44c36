"""Has a saved causal language model answer files of prompts."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ray_ddp.data.chats.cache import naming
from ray_ddp.data.chats.encoding import Encoder
from ray_ddp.data.chats.examples import COLUMNS, BadRow, Chat, prompt_of
from ray_ddp.data.chats.files import SUFFIXES, Row, find_splits, read_rows
from ray_ddp.data.progress import with_progress
from ray_ddp.data.shards.patterns import QUERY, has_suffix
from ray_ddp.engine.kernels import kernels_for
from ray_ddp.engine.objective import Objective
from ray_ddp.errors import InputError
from ray_ddp.inference.saved import SavedRun
from ray_ddp.inference.tokenizers import text_tokenizer
from ray_ddp.integrations.causal.answers import answer, context_of
from ray_ddp.integrations.causal.tokens import causal_model


class Prompt(NamedTuple):
    text: str  # of a chat, its last message
    tokens: torch.Tensor
    opening: str  # of the answer, which the text has already


@torch.no_grad()
def answer_files(
    run: SavedRun, names: Sequence[str], device: torch.device, most: int, shows_progress: bool
) -> list[tuple[str, str]]:
    """Returns each row's prompt with the likeliest answer, of up to `most` tokens."""
    pretrained = causal_model(run.model)
    assert pretrained is not None
    tokenizer, context = text_tokenizer(run, pretrained), context_of(pretrained.config)
    encoder = Encoder(tokenizer, context)
    prompts = [
        _prompt(row, encoder, bool(run.info.chat_template)) for name in names for row in _rows(name)
    ]
    if not prompts:
        raise InputError(f"there is no prompt in {', '.join(names)}.")
    order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number].tokens))
    size, precision = run.settings["micro_batch_size"], run.settings["precision"]
    batches, answers = [order[n : n + size] for n in range(0, len(order), size)], dict[int, str]()
    run.model.to(device)
    with kernels_for(device, precision), Objective(precision, device).autocast():
        for own in with_progress(batches, len(batches), "Batches") if shows_progress else batches:
            found = answer(run.model, tokenizer, [prompts[n].tokens for n in own], most)
            answers.update(zip(own, found, strict=True))
    return [(each.text, answers[n].removeprefix(each.opening)) for n, each in enumerate(prompts)]


def _rows(name: str) -> Iterator[Row]:
    if os.path.isdir(path := Path(name).expanduser()):
        raise InputError(f"{name} is a folder. Name the files with the prompts.")
    if has_suffix(QUERY.sub("", name), SUFFIXES):
        yield from read_rows(find_splits(name)["train"][0], COLUMNS)
        return
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"cannot read {name} as UTF-8 text, with a prompt a line: {error}"
        ) from None
    yield from (Row(f"{name}, line {n:,}", line) for n, line in enumerate(lines, 1) if line.strip())


def _prompt(row: Row, encoder: Encoder, as_chat: bool) -> Prompt:
    with naming(row.place):
        example = prompt_of(row.value, as_chat)
        if not 0 < len(tokens := encoder.prompt(example)) < encoder.most:
            raise BadRow(
                f"it has {len(tokens):,} tokens. The model takes 1 to {encoder.most - 1:,}."
            )
    text = example.messages[-1]["content"] if isinstance(example, Chat) else example.prompt
    return Prompt(str(text), torch.tensor(tokens), encoder.opening(example))
