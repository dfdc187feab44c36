"""Makes the training, validation and test sets of `sft` and `dpo` out of --data."""

import itertools
import math
import os

import numpy as np

from ray_ddp.data.chats.cache import Tokens, tokenize
from ray_ddp.data.chats.encoding import Encoder
from ray_ddp.data.chats.files import find_splits
from ray_ddp.data.chats.tokenized import Sample, TokenizedSet
from ray_ddp.data.labels import NO_LABEL
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import count, escaped, some_of

MOST_HELD_OUT = 1000
SHOWN_CHARACTERS = 300  # at each end of a stretch of the sample that is shown


def read_sets(
    data: str | os.PathLike[str], encoder: Encoder, pairs: bool, as_chat: bool, val_fraction: float
) -> list[TokenizedSet | None]:
    """Returns the three sets. Without validation files, that share of the rows is held out."""
    files = find_splits(data)
    ignored = some_of(each.path for each in files.pop("", ()))
    splits = {name: tokenize(own, encoder, pairs, as_chat) for name, own in files.items()}
    for name, tokens in splits.items():
        if not len(tokens.edges):
            cause = "no rows" if not tokens.rows else "no row with a token that counts in the loss"
            fix = "Raise --max-length." if tokens.cut else "Add rows with an assistant's answer."
            raise InputError(f"{some_of(each.path for each in files[name])} has {cause}. {fix}")
    sets = {name: _set_of(tokens, slice(None)) for name, tokens in splits.items()}
    train = splits["train"]
    lines = [_shown(sets["train"][0], train.first_place, encoder)]
    lines += [_losses(name, tokens, encoder.most) for name, tokens in sorted(splits.items())]
    if "validation" not in sets and (held := _held_out(train, val_fraction)).any():
        sets |= {"train": _set_of(train, ~held), "validation": _set_of(train, held)}
        lines.append(f"Held out for validation: {count(int(held.sum()), 'sample')}.")
    if ignored:
        lines.append(f"Note: these files name no split, and are not used: {ignored}.")
    sets["train"].chat_template = encoder.tokenizer.get_chat_template() if train.is_chat else ""
    sets["train"].summary = "\n".join(lines)
    return [sets.get(name) for name in ("train", "validation", "test")]


def _set_of(tokens: Tokens, chosen: slice | np.ndarray) -> TokenizedSet:
    return TokenizedSet(tokens.file, tokens.edges[chosen], tokens.checksums[chosen])


def _held_out(tokens: Tokens, share: float) -> np.ndarray:
    """Picks samples by their prompt, so that none is on both sides, or else by their whole text."""
    samples = len(tokens.edges)
    wanted = min(math.floor(share * samples + 0.5), MOST_HELD_OUT)
    for hashes in (tokens.prompts, tokens.wholes):
        kinds, sizes = np.unique(hashes, return_counts=True)
        kinds, sizes = kinds[sizes <= wanted], sizes[sizes <= wanted]
        if 2 * sizes.sum() >= samples > wanted:
            return np.isin(hashes, kinds[np.cumsum(sizes) <= wanted])
    return np.zeros(samples, bool)


def _losses(split: str, tokens: Tokens, most: int) -> str:
    return (
        f"Of {count(tokens.rows, f'{split} row')}, {tokens.cut:,} are cut at --max-length "
        f"{most:,}, and {tokens.rows - len(tokens.edges):,} are left out since nothing counts."
    )


def _shown(sample: Sample, place: str, encoder: Encoder) -> str:
    lines = [f"The sample of {place}. The loss counts what is in [[ ]]:"]
    titles = ["chosen: ", "rejected: "] if len(sample["labels"]) > 1 else [""]
    for title, ids, labels in zip(titles, sample["input_ids"], sample["labels"], strict=True):
        tokens = zip(ids.tolist(), (labels != NO_LABEL).tolist(), strict=True)
        stretches = []
        for counts, own in itertools.groupby(tokens, lambda pair: pair[1]):
            text = str(encoder.tokenizer.decode([token for token, _ in own]))
            if len(text) > 2 * SHOWN_CHARACTERS:
                text = f"{text[:SHOWN_CHARACTERS]} ... {text[-SHOWN_CHARACTERS:]}"
            stretches.append(f"[[{escaped(text)}]]" if counts else escaped(text))
        lines.append(f"  {title}{''.join(stretches)}")
    return "\n".join(lines)
