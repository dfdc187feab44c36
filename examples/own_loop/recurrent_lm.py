"""An LSTM language model that carries its hidden state along a text. The changed lines are marked.

python -m ray_ddp.train --script examples/own_loop/recurrent_lm.py --num-workers 2 -- book.txt
"""

import argparse
import math
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import ray_ddp  # new

COLUMNS, LENGTH, LAYERS = 32, 50, 2
parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--width", type=int, default=256)
args = parser.parse_args()


class LanguageModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.lstm = nn.LSTM(width, width, LAYERS)

    def forward(self, tokens, hidden):
        outputs, hidden = self.lstm(self.embed(tokens), hidden)
        return self.head(outputs), hidden


torch.manual_seed(0)
tokens = torch.tensor(list(args.text.read_bytes()))
columns = tokens[: len(tokens) // COLUMNS * COLUMNS].view(COLUMNS, -1).T  # time runs down
inputs, targets = columns[:-1].split(LENGTH), columns[1:].split(LENGTH)
batches = list(zip(inputs, targets, strict=True))
model = LanguageModel(args.width)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

run = ray_ddp.start(model=model, optimizer=optimizer)  # new
for epoch in run.epochs(args.epochs):  # was range(args.epochs)
    hidden, total = tuple(torch.zeros(2, LAYERS, COLUMNS, args.width)), 0.0
    for x, y in run.batches(batches):  # was batches
        scores, hidden = model(x, tuple(each.detach() for each in hidden))
        loss = functional.cross_entropy(scores.flatten(0, 1), y.flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch + 1}: perplexity {math.exp(total / len(batches)):.3f}")
