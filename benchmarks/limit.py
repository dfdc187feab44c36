"""The operations that a sample needs, and how many of them the best library does a second.

Run under torchrun, so that both cores are busy as they are in training. Rank 0 prints a JSON line.
"""

import json
import os
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

SIDE, SECONDS, SAMPLES = 1024, 1.5, 50
LIBRARIES = {
    "torch": torch.nn.functional.linear,
    "oneDNN": lambda a, b: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""),
    "numpy": lambda a, b: a.numpy() @ b.numpy().T,
}


def rate_of(product):
    one, other = torch.randn(2, SIDE, SIDE)
    best, end = 0.0, time.perf_counter() + SECONDS
    while (began := time.perf_counter()) < end:
        for _ in range(5):
            product(one, other)
        best = max(best, 5 * 2 * SIDE**3 / (time.perf_counter() - began))
    return best * int(os.environ["WORLD_SIZE"])


def operations(work):
    """Counts a sample's matrix products and convolutions, forward and backward, with no padding."""
    data, model = work.data()[0], work.model().eval()
    inputs = [data[n][0][None] for n in range(0, len(data), len(data) // SAMPLES)]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for each in inputs:
            model(each).sum().backward()
    return counter.get_total_flops() / len(inputs)


if __name__ == "__main__":
    rates = {name: rate_of(product) for name, product in LIBRARIES.items()}
    if os.environ["RANK"] == "0":
        print(json.dumps(rates))
