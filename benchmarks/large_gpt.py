"""A GPT of 151M parameters with tied embeddings and AdamW, on random tokens."""

import torch
from torch import nn

from benchmarks.large_model import note_peak  # noqa: F401
from ray_ddp import Recipe

VOCABULARY, CONTEXT, WIDTH, LAYERS = 24_000, 64, 1024, 10


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens):
        features = self.tokens(tokens) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        for block in self.blocks:
            features = block(features, mask, is_causal=True)
        return self.head(self.norm(features))


def samples(count):
    tokens = torch.randint(VOCABULARY, (count, CONTEXT + 1))
    return torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:])


recipe = Recipe(
    data=lambda _: (samples(64), samples(8)),
    model=lambda _: Gpt(),
    loss=lambda logits, targets: nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten()
    ),
    optimizer=lambda parameters, lr: torch.optim.AdamW(parameters, lr),
    batch_size=8,
    lr=1e-4,
)
