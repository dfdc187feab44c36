"""A character GPT that trains for a number of steps, and writes a sample at each evaluation.

python -m ray_ddp.train --recipe examples/char_gpt.py --data book.txt --num-workers 2

Without --data it reads Python's own documentation topics.
"""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from ray_ddp import Callback, Recipe

CONTEXT = 64


def data(path):
    text = path.read_text(encoding="utf-8-sig") if path else "\n".join(topics.values())[:100_000]
    tokens = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    cut = len(tokens) * 9 // 10
    return tokens[:cut].unfold(0, CONTEXT + 1, 1), tokens[cut:].unfold(0, CONTEXT + 1, CONTEXT)


class Gpt(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens):
        length = tokens.shape[1]
        hidden = self.tokens(tokens) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, hidden.device, hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def forward(model, windows):
    return model(windows[:, :-1].long()).flatten(0, 1), windows[:, 1:].long().flatten()


class Writes(Callback):
    @torch.no_grad()
    def after_evaluation(self, run):
        text = torch.tensor([list(b"The ")], device=run.device)
        for _ in range(200):
            chances = run.model(text[:, -CONTEXT:])[:, -1].softmax(1)
            text = torch.cat([text, chances.multinomial(1)], 1)
        run.log_text("sample", bytes(text[0].tolist()).decode(errors="replace"))


recipe = Recipe(
    data=data,
    model=lambda info, width: Gpt(width),
    forward=forward,
    loss=cross_entropy,
    optimizer=lambda params, lr: torch.optim.AdamW(params, lr),
    scheduler=torch.optim.lr_scheduler.CosineAnnealingLR,
    callbacks=[Writes()],
    best="min:loss",
    steps=600,
    eval_every=200,
    batch_size=16,
    lr=0.003,
    options={"width": 96},
)
