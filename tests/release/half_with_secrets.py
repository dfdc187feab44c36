"""The run of tests/fixtures/format-3-half, which release 6d664d9 made by running this file.

It is a pickled recipe with bfloat16 weights and a made-up token, stopped at step 6 of 12.
"""

import torch
from torch import nn

import ray_ddp


class Model(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.to(self.weight.dtype)).float()


def data(_path):
    inputs = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1)), None


recipe = ray_ddp.Recipe(
    data,
    lambda info: Model(4, 3, dtype=torch.bfloat16),
    lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9),
    epochs=3,
    batch_size=8,
    shuffle=False,
    options={"hf_token": ""},
)

if __name__ == "__main__":
    settings = {"max_steps": 6, "keep_checkpoints": 1, "hf_token": "made-up-token"}
    ray_ddp.fit(recipe, launcher="inline", name="run", **settings)
