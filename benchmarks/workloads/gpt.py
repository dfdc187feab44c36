"""A GPT with tied embeddings: on Tiny Shakespeare, or of any size on made-up tokens."""

import functools
import json
import math
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.workloads.base import Workload

# nanoGPT's published setting for CPUs, with its batch of 12.
SMALL = {"symbols": 65, "context": 64, "width": 128, "heads": 4, "layers": 4}
CONFIG = "gpt.json"


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width, bias=False)
        self.attend = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.feed = nn.Sequential(
            nn.LayerNorm(width, bias=False), nn.Linear(width, 4 * width, bias=False),
            nn.GELU(), nn.Linear(4 * width, width, bias=False),
        )  # fmt: skip

    def forward(self, x):
        q, k, v = self.attend(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Gpt(nn.Module):
    def __init__(self, symbols, context, width, heads, layers):
        super().__init__()
        self.symbols, self.places = nn.Embedding(symbols, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                residual = name.endswith(("mix.weight", "feed.3.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers if residual else 1))

    def forward(self, tokens):
        x = self.blocks(self.symbols(tokens) + self.places.weight)
        return self.norm(x) @ self.symbols.weight.T


def windows(context, *parts):
    cut = (part.unfold(0, context + 1, context) for part in parts)
    return tuple(TensorDataset(each[:, :-1], each[:, 1:]) for each in cut)


def loss(scores, targets):
    return nn.functional.cross_entropy(scores.flatten(0, 1), targets.flatten())


def optimizer(parameters, lr, **more):
    parameters = list(parameters)
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.99), **more)


def shakespeare(root):
    def data():
        text = Path(root, "tinyshakespeare/input.txt").read_bytes()
        tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).unique(return_inverse=True)[1]
        return windows(SMALL["context"], *tokens.tensor_split([len(tokens) * 9 // 10]))

    return Workload(data, functools.partial(Gpt, **SMALL), optimizer, 1e-3, 12, loss, clip=1.0)


def write_config(root, samples, **sizes):
    """Writes what `from_config` reads. `samples` has the sizes of the two sets."""
    Path(root, CONFIG).write_text(json.dumps([samples, sizes]))


def from_config(root):
    samples, sizes = json.loads(Path(root, CONFIG).read_text())

    def data():
        draw = functools.partial(torch.randint, generator=torch.Generator().manual_seed(0))
        context = sizes["context"]
        return windows(context, *(draw(sizes["symbols"], (n * context + 1,)) for n in samples))

    return Workload(data, functools.partial(Gpt, **sizes), optimizer, 1e-4, 8, loss, clip=1.0)
