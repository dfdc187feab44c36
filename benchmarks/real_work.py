"""A small GPT and a text classifier, as plain pieces that any trainer can use.

gpt   nanoGPT's published CPU setting on Tiny Shakespeare: 4 layers, 4 heads, width 128, context 64,
      batch 12.
text  all-MiniLM-L6-v2 (23 million parameters) fine-tuned on Banking77, batch 64, padded by batch.
"""

import csv
import math
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

CONTEXT, WIDTH, HEADS, LAYERS, SYMBOLS = 64, 128, 4, 4, 65
SCORED_EVERY = 20  # of the test questions, since scoring is not what is timed
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        self.attend = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, 4 * WIDTH, bias=False),
            nn.GELU(), nn.Linear(4 * WIDTH, WIDTH, bias=False),
        )  # fmt: skip

    def forward(self, x):
        q, k, v = self.attend(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.symbols, self.places = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                residual = name.endswith(("mix.weight", "feed.3.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * LAYERS if residual else 1))

    def forward(self, tokens):
        x = self.blocks(self.symbols(tokens) + self.places.weight)
        return self.norm(x) @ self.symbols.weight.T


def gpt_data(root):
    text = Path(root, "tinyshakespeare/input.txt").read_bytes()
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).unique(return_inverse=True)[1]
    cut = len(tokens) * 9 // 10
    windows = (part.unfold(0, CONTEXT + 1, CONTEXT) for part in (tokens[:cut], tokens[cut:]))
    return tuple(TensorDataset(each[:, :-1], each[:, 1:]) for each in windows)


def gpt_loss(scores, targets):
    return nn.functional.cross_entropy(scores.flatten(0, 1), targets.flatten())


def gpt_optimizer(parameters, lr, **more):
    parameters = list(parameters)
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.99), **more)


def text_data(root):
    from transformers import AutoTokenizer

    tokenizer, parts = AutoTokenizer.from_pretrained(ENCODER), []
    for split in "train", "test":
        with Path(root, f"banking77/{split}.csv").open(encoding="utf-8", newline="") as file:
            parts.append(list(csv.DictReader(file)))
    parts[1] = parts[1][::SCORED_EVERY]
    names = sorted({row["category"] for row in parts[0]})
    return tuple(
        [
            (torch.tensor(tokenizer(row["text"]).input_ids), names.index(row["category"]))
            for row in rows
        ]
        for rows in parts
    )


def text_collate(samples):
    tokens, labels = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.tensor(labels)


class Text(nn.Module):
    def __init__(self, dropout=0.1):
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.encoder = AutoModelForSequenceClassification.from_pretrained(
            ENCODER,
            num_labels=77,
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=dropout,
        ).train()

    def forward(self, tokens):
        return self.encoder(input_ids=tokens, attention_mask=tokens != 0).logits
