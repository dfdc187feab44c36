"""What a run on a GPU chooses by itself: kernels, layouts, where its data lives, its diagnosis."""

import dataclasses
import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ray_ddp
from ray_ddp import ArrayDataset, Callback
from ray_ddp.data.array_feed import ArrayFeed
from ray_ddp.engine.kernels import kernels_for
from ray_ddp.utils.checksum import checksums
from tests import runs
from tests.engine.workloads import awkward, points
from tests.gpu import machine
from tests.pictures import class_folders
from tests.processes import Process, run_as_main

pytestmark = [pytest.mark.gpu, machine.stand_in_only]


def switches():
    cudnn = torch.backends.cudnn
    return [torch.backends.cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark]


class Reports(Callback):
    def on_end(self, run):
        Path("switches.json").write_text(json.dumps(switches()))


def switches_of(name, recipe=awkward, **settings):
    before, recipe = switches(), dataclasses.replace(recipe, callbacks=[Reports()])
    ray_ddp.fit(recipe, launcher="inline", name=name, **{"use_gpu": True} | settings)
    assert switches() == before
    return json.loads(Path("switches.json").read_text())


def switches_in_prediction(name):
    saved, seen = ray_ddp.load_run(f"runs/{name}"), []
    saved.model.register_forward_hook(lambda *_: seen.append(switches()[:2]))
    saved.predict(torch.zeros(2, 5), f"{machine.TYPE}:0")
    return seen[-1]


def padded(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    return {"x": inputs, "target": labels, "padding": torch.zeros(int(inputs[0, 0].abs() * 1000))}


def check_switches():
    assert switches_of("default") == [False, True, True]
    assert switches_of("exact", precision="fp32", deterministic=True) == [False, False, False]
    assert switches_of("reproducible", reproducible=True) == [False, True, False]
    assert switches_of("half", precision="bf16") == [False, True, True]
    forward = lambda model, batch: (model(batch["x"]), batch["target"])  # noqa: E731
    varying = dataclasses.replace(awkward, collate=padded, forward=forward, epochs=4)
    assert switches_of("varying", varying) == [False, True, False]
    for precision, is_tf32 in (("fp32", False), ("tf32", True)):
        switches_of(precision, precision=precision, max_steps=2)
        assert switches_of(precision, max_steps=4) == [is_tf32, is_tf32, True]
        assert switches_in_prediction(precision) == [is_tf32, is_tf32]
    assert switches_of("tf32", precision="auto") == [False, True, True]

    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = True, False
    switches_of("moved", use_gpu=False, max_steps=2)
    assert switches_in_prediction("moved") == [True, False]
    assert switches_of("moved") == [True, False, True]
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = False, True

    torch.backends.fp32_precision = "tf32"  # the newer of torch's two ways
    with kernels_for(torch.device(machine.TYPE, 0), "fp32"):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert torch.get_float32_matmul_precision() == "highest"


def test_kernels_follow_the_script_the_flags_the_batches_and_the_stored_run():
    shown = machine.start(check_switches).wait()
    assert shown.count("--precision is now") == 1 and "is now auto, not tf32" in shown


class Tuned(nn.Linear):
    """Takes a workspace as cuDNN does: 4 MB to try each new shape, and 40 kB from then on."""

    def __init__(self):
        super().__init__(5, 3)
        self.tried = set()

    def forward(self, inputs):
        is_trial = torch.backends.cudnn.benchmark and len(inputs) not in self.tried
        if torch.backends.cudnn.benchmark:
            self.tried.add(len(inputs))
            inputs.new_empty(1_000_000 if is_trial else 10_000)
        return super().forward(inputs)


def fit_tuned():
    recipe = dataclasses.replace(awkward, model=lambda info: Tuned())
    ray_ddp.fit(recipe, launcher="inline", use_gpu=True, name="run", log_every=1)


def test_the_peak_memory_leaves_out_cudnns_trials_of_every_shape():
    """The first step, an epoch's short last one and the validation each have a new shape."""
    machine.start(fit_tuned).wait()
    peaks = [row["peak_memory_gb"] * 1e9 for row in runs.metrics("run")]
    assert peaks[0] < 40_000 and peaks[1:] == pytest.approx([40_000] * 7)


def check_residence():
    gpu, feeds, begin = machine.plug_in(), [], ArrayFeed.__init__
    ArrayFeed.__init__ = lambda self, *given: feeds.append(self) or begin(self, *given)
    inputs, masks = np.zeros((20, 1, 4, 4), np.float32), np.zeros((20, 4, 4), np.int32)
    size = inputs.nbytes + 2 * masks.nbytes  # which are widened
    recipe = ray_ddp.Recipe(
        lambda path: [ArrayDataset(inputs, masks)] * 2, lambda info: nn.Conv2d(1, 2, 1), epochs=1
    )
    for room, resident in [(size - 1, []), (2 * size - 1, [0]), (2 * size, [0, 1])]:
        gpu.memory = 4 * room
        feeds.clear()
        gpu.pins.clear()
        ray_ddp.fit(recipe, launcher="inline", use_gpu=True)
        assert [n for n, feed in enumerate(feeds) if feed._resident] == resident
        assert any(thread.startswith("prefetch") for thread in gpu.pins) == (len(resident) < 2)


def test_both_sets_and_their_targets_share_one_budget_and_the_rest_is_read_ahead():
    machine.start(check_residence).wait()


class Slow(list):
    def __getitem__(self, index):
        time.sleep(self.seconds)
        return super().__getitem__(index)


def diagnose(name, op_seconds, sample_seconds):
    class Slows(Callback):
        def on_start(self, run):
            machine.plug_in().op_seconds, Slow.seconds = op_seconds, sample_seconds

    Slow.seconds = machine.plug_in().op_seconds = 0
    recipe = dataclasses.replace(
        awkward,
        data=lambda path: (Slow(points(16)), None),
        model=lambda info: nn.Linear(5, 3),
        callbacks=[Slows()],
    )
    ray_ddp.fit(recipe, launcher="inline", use_gpu=True, name=name, steps=13, eval_every=13)


def diagnose_both():
    diagnose("busy", op_seconds=0.15, sample_seconds=0.008)
    diagnose("starved", op_seconds=0.005, sample_seconds=0.008)


def test_loading_counts_only_where_it_keeps_the_gpu_waiting():
    """The stand-in's queue is as slow as it is told, and the margins are wide."""
    machine.start(diagnose_both).wait()
    assert runs.summary("busy")["diagnosis"] is None
    assert runs.summary("busy")["compute_ms"] >= 0.8 * 2 * 150
    assert runs.summary("starved")["diagnosis"].startswith("waiting on data")


def check_checksums():
    device = torch.device(machine.TYPE, 0)
    weights = torch.randn(3, 1000)
    swapped, nudged = weights.flip(0), weights.clone()
    nudged.view(torch.int32)[0, :2] += torch.tensor([1, -1], dtype=torch.int32)
    odd = torch.arange(7, dtype=torch.uint8)
    tensors = [weights, weights.T.contiguous().T, swapped, nudged, odd, odd[1:5], odd.flip(0)]
    same, *others = checksums(tensor.to(device) for tensor in tensors)
    assert same == others[0] and len(set(others)) == len(others)


def test_a_checksum_on_the_gpu_sees_order_and_changes_that_cancel():
    machine.start(check_checksums).wait()


IMAGES = ["--recipe", "images", "--data", "photos", "--launcher", "inline"]
IMAGES += ["--model", "squeezenet1_1", "--image-size", 32, "--epochs", 2, "--batch-size", 6]


def resume_images():
    from ray_ddp.loop.trainer import Trainer

    fit = Trainer.fit

    def checked(trainer):
        states = trainer.run.optimizer.state
        assert sum(not parameter.is_contiguous() for parameter in states) > 5
        assert all(state["exp_avg"].stride() == p.stride() for p, state in states.items())
        fit(trainer)

    Trainer.fit = checked
    run_as_main("ray_ddp.train", *IMAGES, "--name", "run", "--use-gpu")


def use_the_run(*flags):
    for command in (["ray_ddp.evaluate", "runs/run"], ["ray_ddp.predict", "runs/run", "photos"]):
        try:
            run_as_main(*command, *flags)
        except SystemExit as ended:
            assert not ended.code
    device = f"{machine.TYPE}:0" if flags else "cpu"
    inputs = torch.randn(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    saved = ray_ddp.load_run("runs/run")
    print(saved.predict(inputs, device).round(decimals=3), next(saved.model.parameters()).device)


def test_images_move_from_a_cpu_to_channels_last_and_are_scored_and_predicted_alike():
    class_folders(Path("photos"))
    Process("ray_ddp.train", *IMAGES, "--name", "run", "--max-steps", 2).wait()
    machine.start(resume_images).wait()
    assert all(tensor.is_contiguous() for tensor in runs.weights("run").values())
    on_cpu = Process(use_the_run).wait()
    assert "accuracy" in on_cpu and machine.start(use_the_run, "--use-gpu").wait() == on_cpu
