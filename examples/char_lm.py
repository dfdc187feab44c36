"""A small character language model on the lines of a text file.

python -m ray_ddp.train --recipe examples/char_lm.py --data book.txt --num-workers 2

Without --data it reads Python's own documentation topics. Lines differ in length, so it shows
dict batches, a collate function, a loss that is a mean over tokens, tied weights and a schedule.
"""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from ray_ddp import Recipe

PADDING = -100


def data(path, context):
    text = path.read_text(encoding="utf-8-sig") if path else "\n".join(topics.values())[:150_000]
    lines = [line.strip().encode()[: context + 1] for line in text.splitlines()]
    lines = [torch.tensor(list(line)) for line in lines if len(line) > 1]
    cut = len(lines) * 9 // 10
    return lines[:cut], lines[cut:]


def collate(lines):
    return {
        "tokens": pad_sequence([line[:-1] for line in lines], batch_first=True),
        "next": pad_sequence([line[1:] for line in lines], batch_first=True, padding_value=PADDING),
    }


class CharModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.recurrent = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 256)
        self.embedding.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.recurrent(self.embedding(tokens))[0])


def step(model, batch):
    real = batch["next"] != PADDING
    logits, targets = model(batch["tokens"])[real], batch["next"][real]
    accuracy = (logits.argmax(1) == targets).float().mean()
    # The weight is the number of tokens, so the run is exact however the lines are dealt out.
    return nn.functional.cross_entropy(logits, targets), len(targets), {"accuracy": accuracy}


recipe = Recipe(
    data=data,
    model=lambda info, width: CharModel(width),
    optimizer=lambda params, lr: torch.optim.AdamW(params, lr),
    collate=collate,
    step=step,
    schedule=lambda step, total: min(1.0, 3 * (1 - step / total)),
    best="min:loss",
    epochs=5,
    batch_size=32,
    lr=0.01,
    options={"width": 96, "context": 64},
)
