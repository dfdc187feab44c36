"""The workloads on Accelerate, with the model, optimizer and loader prepared. For torchrun."""

import itertools

import torch
from accelerate import Accelerator
from plain_ddp import WORKLOADS
from stopwatch import Stopwatch, parse_args
from torch.utils.data import DataLoader

if __name__ == "__main__":
    args = parse_args()
    make_model, make_data, batch, sgd = WORKLOADS[args.workload]
    accelerator, model, stopwatch = Accelerator(cpu=args.device == "cpu"), make_model(), Stopwatch()
    assert accelerator.num_processes == 2
    model, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.SGD(model.parameters(), **sgd),
        DataLoader(make_data(args.data, True), batch, shuffle=True),
    )
    for inputs, labels in itertools.islice(loader, args.steps):
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.cross_entropy(model(inputs), labels))
        optimizer.step()
        stopwatch.tick()
    if accelerator.is_main_process:
        stopwatch.report(batch * accelerator.num_processes)
    accelerator.end_training()
