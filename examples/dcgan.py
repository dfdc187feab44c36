"""A DCGAN that draws 8 x 8 digits. TensorBoard's Images tab has its samples.

python -m ray_ddp.train --recipe examples/dcgan.py --num-workers 2
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus

from ray_ddp import Callback, Recipe

LATENT = 16


def data(path):
    return torch.Tensor(load_digits().images[:1792, None] / 8 - 1), None


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(
            nn.ConvTranspose2d(LATENT, 64, 4, bias=False), nn.BatchNorm2d(64), nn.ReLU(),
            nn.ConvTranspose2d(64, 1, 4, 2, 1), nn.Tanh(),
        )  # fmt: skip
        self.discriminator = nn.Sequential(
            nn.Conv2d(1, 64, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(64, 1, 4)
        )


def noise_for(real):
    return torch.randn(len(real), LATENT, 1, 1, device=real.device)


def discriminator_loss(gan, real):
    fake = gan.generator(noise_for(real)).detach()
    return softplus(-gan.discriminator(real)).mean() + softplus(gan.discriminator(fake)).mean()


def generator_loss(gan, real):
    return softplus(-gan.discriminator(gan.generator(noise_for(real)))).mean()


def optimizers(params, lr, model):
    parts = model.named_children()
    return {name: torch.optim.Adam(part.parameters(), lr, (0.5, 0.999)) for name, part in parts}


class Samples(Callback):
    def after_evaluation(self, run):
        fixed = torch.randn(64, LATENT, 1, 1, generator=torch.Generator().manual_seed(0))
        run.log_image("samples", (run.model.generator(fixed.to(run.device)) + 1) / 2)


recipe = Recipe(
    data=data,
    model=lambda info: Gan(),
    step={"discriminator": discriminator_loss, "generator": generator_loss},
    optimizer=optimizers,
    callbacks=[Samples()],
    epochs=40,
    lr=1e-3,
)
