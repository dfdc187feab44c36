"""A small recipe and the same as a script, whose hyperparameters a plain loop can change too."""

import argparse

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

import ray_ddp

BATCH, STEPS_AN_EPOCH = 8, 4


def data(path=None):
    inputs = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
    targets = inputs @ torch.tensor([[1.0], [-2.0], [0.5], [3.0]])
    return TensorDataset(inputs[:32], targets[:32]), TensorDataset(inputs[32:], targets[32:])


def model(info=None, width=8):
    if width == 13:
        raise ValueError("an unlucky width")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))


def optimizer(params, lr, decay):
    return torch.optim.SGD(params, lr, momentum=0.5, weight_decay=decay)


recipe = ray_ddp.Recipe(
    data=data,
    model=model,
    loss=mse_loss,
    optimizer=optimizer,
    scheduler=lambda optimizer, total: StepLR(optimizer, 1, 0.9),
    scheduler_interval="epoch",
    options={"decay": 0.0, "width": 8},
    shuffle=False,
    epochs=4,
    batch_size=BATCH,
    lr=0.01,
)


def plain(*epochs):
    """Returns the weights of a plain loop that has, in each epoch, that first rate and decay."""
    net = model()
    sgd = optimizer(net.parameters(), 1.0, 0.0)
    for epoch, (lr, decay) in enumerate(epochs):
        sgd.param_groups[0].update(lr=lr * 0.9**epoch, weight_decay=decay)
        for inputs, targets in DataLoader(data()[0], BATCH):
            sgd.zero_grad()
            mse_loss(net(inputs), targets).backward()
            sgd.step()
    return net.state_dict()


def own_loop(lr=0.01, decay=0.0, epochs=4):
    net, (train, val) = model(), data()
    sgd = optimizer(net.parameters(), lr, decay)
    scheduler, loader = StepLR(sgd, 1, 0.9), DataLoader(train, BATCH)
    run = ray_ddp.start(model=net, optimizer=sgd, scheduler=scheduler)
    for _ in run.epochs(epochs):
        for inputs, targets in run.batches(loader):
            sgd.zero_grad()
            mse_loss(net(inputs), targets).backward()
            sgd.step()
        scheduler.step()
        with torch.no_grad():
            run.log("val_loss", mse_loss(net(val.tensors[0]), val.tensors[1]))
    torch.save(net.state_dict(), "last.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--decay", type=float, default=0.0)
    parser.add_argument("--epochs", type=int, default=4)
    own_loop(**vars(parser.parse_args()))
