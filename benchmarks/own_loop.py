"""The GPT and the convnet as one-process scripts with the changed lines, for --script.

It takes the batches that the yardsticks' DistributedSampler gives, and prints one JSON line.
"""

import argparse
import json

import plain_ddp
import real_work as work
import torch
from stopwatch import Stopwatch
from torch import nn
from torch.utils.data import DataLoader

import ray_ddp


def pieces(workload, root):
    """The model, optimizer, loss, training and validation sets, and the global batch."""
    sets = work.gpt_data(root) if workload == "gpt" else [plain_ddp.mnist(root, t) for t in (1, 0)]
    torch.manual_seed(0)
    if workload == "gpt":
        return (
            (model := work.Gpt()),
            work.gpt_optimizer(model.parameters(), 1e-3),
            work.gpt_loss,
            *sets,
            12,
        )
    optimizer = torch.optim.SGD((model := plain_ddp.convnet()).parameters(), 0.01, 0.5)
    return model, optimizer, nn.functional.cross_entropy, *sets, 64


def train(args):
    model, optimizer, loss, data, val, size = pieces(args.workload, args.data)
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0)).tolist()
    loader, stopwatch = DataLoader(data, size, sampler=order[: size * args.steps]), Stopwatch()
    run = ray_ddp.start(model=model, optimizer=optimizer)
    for x, y in run.batches(loader):
        optimizer.zero_grad()
        if args.backward:
            run.backward(lambda batch: loss(model(batch[0]), batch[1]), (x, y))
        else:
            loss(model(x), y).backward()
        if args.workload == "gpt":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        stopwatch.tick()
    model.eval()
    with torch.no_grad():
        total = sum(loss(model(x), y).item() * len(y) for x, y in run.batches(DataLoader(val, 64)))
    print(json.dumps(stopwatch.figures(size) | {"val_loss": total / len(val)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["gpt", "mnist-cnn"])
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--backward", action="store_true", help="use run.backward")
    train(parser.parse_args())
