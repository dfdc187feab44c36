"""The operations that a sample needs, and how many of them the processor does a second.

Run under torchrun, so that both cores are busy as they are in training. Rank 0 prints a JSON line.
"""

import json
import os
import sys
import time

import plain_ddp
import real_work as work
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

SIDE, SECONDS = 1024, 2.0


def matmul_rate():
    one, other, out = torch.randn(3, SIDE, SIDE)
    best, end = 0.0, time.perf_counter() + SECONDS
    while (began := time.perf_counter()) < end:
        for _ in range(5):
            torch.mm(one, other, out=out)
        best = max(best, 5 * 2 * SIDE**3 / (time.perf_counter() - began))
    return best * int(os.environ["WORLD_SIZE"])


def operations(model, samples):
    """Of the matrix products and convolutions, forward and backward, without any padding."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for sample in samples:
            model(sample[None]).sum().backward()
    return counter.get_total_flops() / len(samples)


def needs(workload, data):
    if workload == "text":
        return operations(work.Text(), [tokens for tokens, _ in work.text_data(data)[0][::200]])
    if workload == "gpt":
        return operations(work.Gpt(), [torch.zeros(work.CONTEXT, dtype=torch.long)])
    shape = (3, 32, 32) if workload == "cifar10-vgg11" else (1, 28, 28)
    return operations(plain_ddp.WORKLOADS[workload][0]().eval(), [torch.zeros(shape)])


if __name__ == "__main__":
    rate = matmul_rate()
    if os.environ["RANK"] == "0":
        found = {name: needs(name, sys.argv[1]) for name in sys.argv[2:]}
        print(json.dumps({"rate": rate, "operations": found}))
