"""The yardstick's way of timing, for the contenders that bring their own loop."""

import argparse
import json
import time

import torch
from plain_ddp import WARM_UP, WORKLOADS


def parse_args():
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument(
        "--use-gpu", dest="device", action="store_const", const="cuda", default="cpu"
    )
    return parser.parse_args()


class Stopwatch:
    def __init__(self):
        self.steps, self.first, self.last = 0, 0.0, 0.0

    def tick(self):
        self.steps += 1
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.last = time.perf_counter()
        if self.steps == WARM_UP:
            self.first = self.last

    def figures(self, samples_a_step):
        rate = (self.steps - WARM_UP) * samples_a_step / (self.last - self.first)
        return {"steps": self.steps, "samples_per_second": rate}

    def report(self, samples_a_step):
        print("\n" + json.dumps(self.figures(samples_a_step)), flush=True)
