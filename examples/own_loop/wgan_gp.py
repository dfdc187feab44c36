"""A Wasserstein GAN with a gradient penalty, on the 8 x 8 digits. The changed lines are marked.

python -m ray_ddp.train --script examples/own_loop/wgan_gp.py --num-workers 2
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import ray_ddp  # new

NOISE, CRITIC_STEPS = 16, 5
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=200)
args = parser.parse_args()

torch.manual_seed(0)
loader = DataLoader(torch.Tensor(load_digits().data.tolist()) / 8 - 1, batch_size=128, shuffle=True)
maker = nn.Sequential(
    nn.Linear(NOISE, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 64), nn.Tanh()
)
critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1, bias=False))
of_maker = torch.optim.Adam(maker.parameters(), lr=1e-3, betas=(0.5, 0.9))
of_critic = torch.optim.Adam(critic.parameters(), lr=1e-3, betas=(0.5, 0.9))

run = ray_ddp.start(model=maker, critic=critic, of_maker=of_maker, of_critic=of_critic)  # new
for epoch in run.epochs(args.epochs):  # was range(args.epochs)
    for number, real in enumerate(run.batches(loader)):  # was loader
        fake = maker(torch.randn(len(real), NOISE)).detach()
        between = real.lerp(fake, torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        distance = critic(real).mean() - critic(fake).mean()
        of_critic.zero_grad()
        (10 * (slope.norm(dim=1) - 1).square().mean() - distance).backward()
        of_critic.step()

        if number % CRITIC_STEPS == 0:
            of_maker.zero_grad()
            (-critic(maker(torch.randn(len(real), NOISE))).mean()).backward()
            of_maker.step()
    print(f"epoch {epoch + 1}: distance {distance.item():.3f}")
