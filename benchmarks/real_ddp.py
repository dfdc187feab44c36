"""The yardstick for real_work.py, for torchrun. Rank 0 prints one JSON line.

--tuned is the script an expert writes: a fused optimizer, and DDP's bucket views and static graph.
--accelerate has Accelerate prepare the model, the optimizer and the loader.
"""

import argparse
import functools
import itertools
import json

import real_work as work
import torch
import torch.distributed as dist
from stopwatch import Stopwatch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler


def pieces(args):
    """The model, data, collate, loss, optimizer, global batch and learning rate."""
    if args.workload == "gpt":
        return work.Gpt, work.gpt_data, None, work.gpt_loss, work.gpt_optimizer, 12, 1e-3
    model = functools.partial(work.Text, args.dropout)
    return model, work.text_data, work.text_collate, cross_entropy, torch.optim.AdamW, 64, 2e-4


def train(args):
    make_model, make_data, collate, loss, make_optimizer, batch, lr = pieces(args)
    data, val = make_data(args.data)
    torch.manual_seed(0)
    model = bare = make_model()
    optimizer = make_optimizer(model.parameters(), lr, fused=args.tuned or None)
    each, stopwatch, backward = batch // dist.get_world_size(), Stopwatch(), torch.Tensor.backward
    if args.accelerate:
        from accelerate import Accelerator

        accelerator, loader = (
            Accelerator(cpu=True),
            DataLoader(data, each, True, collate_fn=collate),
        )
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        assert isinstance(model, nn.parallel.DistributedDataParallel)
        backward = accelerator.backward
    else:
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=args.tuned, static_graph=args.tuned
        )
        loader = DataLoader(data, each, sampler=DistributedSampler(data), collate_fn=collate)
    for x, y in itertools.islice(loader, args.steps):
        optimizer.zero_grad()
        backward(loss(model(x), y))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=args.tuned or None)
        optimizer.step()
        stopwatch.tick()
    if dist.get_rank() == 0:
        bare, batches = bare.eval(), DataLoader(val, 64, collate_fn=collate)
        with torch.no_grad():
            total = sum(loss(bare(x), y).item() * len(y) for x, y in batches)
        print(json.dumps(stopwatch.figures(batch) | {"val_loss": total / len(val)}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["gpt", "text"])
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--accelerate", action="store_true")
    dist.init_process_group("gloo")
    train(parser.parse_args())
    dist.destroy_process_group()
