"""The run of tests/fixtures/format-4, which that format's first release made by running this file.

It is a pickled recipe that captures its samples and a variable, stopped at step 6 of 12.
"""

import os

import torch
from torch import nn

import ray_ddp


def make_recipe(token):
    inputs = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    samples = torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))

    def model(_info):
        built = nn.Linear(inputs.shape[1], 3)
        built.token = token
        return built

    return ray_ddp.Recipe(
        lambda _path: (samples, None),
        model,
        lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9),
        epochs=3,
        batch_size=8,
        shuffle=False,
    )


if __name__ == "__main__":
    recipe = make_recipe(os.environ["SERVICE_TOKEN"])
    ray_ddp.fit(recipe, launcher="inline", name="run", max_steps=6, keep_checkpoints=1)
