"""The yardsticks' scripts as a user first ports them, and the text one with `length`."""

import dataclasses

import plain_ddp
import real_work as work
import torch

from ray_ddp import Recipe

gpt = Recipe(
    data=work.gpt_data,
    model=lambda info: work.Gpt(),
    loss=work.gpt_loss,
    optimizer=work.gpt_optimizer,
    batch_size=12,
    lr=1e-3,
)
text = Recipe(
    data=work.text_data,
    model=lambda info, dropout: work.Text(dropout),
    collate=work.text_collate,
    optimizer=lambda parameters, lr: torch.optim.AdamW(parameters, lr),
    batch_size=64,
    lr=2e-4,
    options={"dropout": 0.1},
)
text_by_length = dataclasses.replace(text, length=lambda sample: len(sample[0]))
convnet = Recipe(
    data=lambda path: (plain_ddp.mnist(path, True), plain_ddp.mnist(path, False)),
    model=lambda info: plain_ddp.convnet(),
    optimizer=lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.5),
    batch_size=64,
    lr=0.01,
)
