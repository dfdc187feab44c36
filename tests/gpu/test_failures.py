"""A machine that is set up wrongly, or a run that does not fit, gets a message with the fix."""

import dataclasses
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ray_ddp
from ray_ddp.engine.advice import advice_for
from ray_ddp.launch import gpu as checks
from ray_ddp.launch.control.client import report_of
from ray_ddp.launch.control.messages import Bug, LostContact
from tests import runs
from tests.engine.test_exactness import sparse
from tests.engine.workloads import awkward, points
from tests.gpu import machine
from tests.processes import run_as_main

pytestmark = [pytest.mark.gpu, machine.stand_in_only]

# In the form that torch gives NCCL's errors.
NCCL = "NCCL error in: NCCLUtils.cpp:94, {}, NCCL version 2.28.9\n{}\nLast error:\n{}"
NO_SHARED_MEMORY = NCCL.format(
    "unhandled system error (run with NCCL_DEBUG=INFO for details)",
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed.",
    "Error while creating shared memory segment /dev/shm/nccl-Ab3 (size 9637888)",
)
NO_ROUTE = NCCL.format(
    "remote process exited or there was a network error",
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting.",
    "socketStartConnect: Connect to 172.17.0.1<40231> failed : No route to host",
)
OLD_DRIVER = NCCL.format(
    "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
    "ncclUnhandledCudaError: Call to CUDA function failed.",
    "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'",
)


def with_a_bad_link(fault, free_shared=1 << 40):
    all_reduce = dist.all_reduce

    def broken(tensor, *rest, **options):
        if fault == "hang" or (fault == NO_SHARED_MEMORY and dist.get_rank() == 0):
            time.sleep(600)
        if fault != "corrupt":
            raise dist.DistBackendError(fault)
        all_reduce(tensor, *rest, **options)
        tensor[-1] = 0

    dist.all_reduce, checks.CHECK_SECONDS = broken, 3
    usage = shutil.disk_usage("/")._replace(free=free_shared)
    shutil.disk_usage = lambda path: usage
    run_as_main("ray_ddp.train", "--use-gpu", "--name", "run")


@pytest.mark.parametrize(
    ("fault", "free_shared", "said", "fix"),
    [
        (NO_SHARED_MEMORY, 1 << 40, NO_SHARED_MEMORY, "--shm-size"),
        (NO_ROUTE, 1 << 40, NO_ROUTE, "NCCL_SOCKET_IFNAME"),
        (OLD_DRIVER, 1 << 40, OLD_DRIVER, "likely cause is the driver"),
        ("corrupt", 1 << 40, "1 of 1,048,576 sums came out wrong", "NCCL_P2P_DISABLE=1"),
        ("hang", 1 << 40, "no answer in", "NCCL_P2P_DISABLE=1"),
        ("hang", 64 << 20, "no answer in", "--shm-size"),
    ],
    ids=["shared memory", "interface", "driver", "corrupt", "hang", "hang in a container"],
)
def test_a_bad_link_ends_every_rank_before_step_1(fault, free_shared, said, fix):
    shown = machine.run_ranks(2, with_a_bad_link, fault, free_shared, expected=2)
    assert said in shown and fix in shown
    assert not Path("runs/run/metrics.jsonl").exists()


def with_a_bad_gpu(fault, *arguments):
    def select(device):
        if fault == "hang":
            time.sleep(600)
        raise RuntimeError(fault)

    machine.plug_in().select, checks.CHECK_SECONDS = select, 1
    run_as_main(*arguments, "--use-gpu")


@pytest.mark.parametrize(
    ("fault", "command"),
    [
        ("CUDA error: no kernel image is available", ["ray_ddp.train", "--launcher", "inline"]),
        ("hang", ["ray_ddp.train", "--launcher", "inline"]),
        ("The NVIDIA driver on your system is too old", ["ray_ddp.evaluate", "run"]),
    ],
)
def test_a_gpu_that_runs_no_kernel_is_named_with_the_build(fault, command):
    shown = machine.start(with_a_bad_gpu, fault, *command).wait(2)
    assert fault.replace("hang", "no answer in 1 s") in shown
    assert "the driver" in shown and "built for the stand-in" in shown


def test_nccl_needs_a_gpu_for_each_rank():
    shown = machine.run_ranks(2, "ray_ddp.train", "--use-gpu", expected=2, **machine.one_gpu())
    assert "2 in all, and this machine has 1 with CUDA_VISIBLE_DEVICES='0'" in shown


@pytest.mark.parametrize(
    "words",
    [
        "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",  # NCCL 2.28
        "Multiple Ranks are using the same GPU/Partition.",  # 2.30
    ],
)
def test_two_ranks_on_one_gpu_are_named_in_either_of_nccls_wordings(words):
    error = NCCL.format("invalid usage", "ncclInvalidUsage: This usually reflects", words)
    assert "likely cause is two ranks on one GPU" in checks._link_failure(error, one_host=True)


def test_a_device_side_assert_is_a_bug_with_a_fix():
    error = torch.AcceleratorError("CUDA error: device-side assert triggered")
    assert isinstance(report_of(error), Bug)
    assert "label" in advice_for(error, 8) and "CUDA_LAUNCH_BLOCKING=1" in advice_for(error, 8)


def test_in_training_only_a_remote_nccl_error_is_a_lost_peer_and_none_is_cut_short():
    assert report_of(dist.DistBackendError(NO_ROUTE)) == LostContact(NO_ROUTE)
    for own in (NO_SHARED_MEMORY, OLD_DRIVER):
        report = report_of(dist.DistBackendError(own))
        assert isinstance(report, Bug) and own in report.traceback


def print_failures(cases):
    for name, (recipe, settings) in cases().items():
        try:
            ray_ddp.fit(recipe, use_gpu=True, name=name, **settings)
        except ray_ddp.RayDDPError as error:
            print(f"<{name}: {type(error).__name__}: {error} />")


def failure(shown, name):
    return shown.partition(f"<{name}: ")[2].partition(" />")[0]


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, outputs, labels):
        return nn.functional.cross_entropy(outputs * self.scale, labels)


class Grows(ray_ddp.Callback):
    def before_step(self, run):
        if run.step == 2:
            machine.plug_in().largest_tensor = 16 * 4000 * 4 - 1


class Scales(ray_ddp.Callback):
    def after_step(self, run):
        run.model.output.bias.data.mul_(torch.ones(3))


class Reweighs(ray_ddp.Callback):
    def __init__(self, weights):
        self.weights = weights

    def after_step(self, run):
        self.weights[0] += 1


class Spoils(ray_ddp.Callback):
    term = 0.0

    def before_step(self, run):
        Spoils.term = torch.nan if 5 <= run.step < 30 else 0.0


def spoilt(outputs, labels):
    return nn.functional.cross_entropy(outputs, labels) + Spoils.term


def by_position(model, batch):
    """Its index is out of range in any batch of fewer than three samples."""
    outputs = model(batch[0])
    return outputs - outputs[torch.tensor([2], device=outputs.device)], batch[1]


def whole_batches(path):
    return points(32), points(16)


class Mislabels(ray_ddp.Callback):
    def before_step(self, run):
        run.model.shift = 3 * (run.step == 1)


def mislabelled(model, batch):
    return model(batch[0]), batch[1] + getattr(model, "shift", 0)


def mistakes():
    def changed(**fields):
        return dataclasses.replace(awkward, **fields)

    def broad(info):
        machine.plug_in().largest_tensor = limit
        return nn.Sequential(nn.Linear(5, 4000), nn.Linear(4000, 3))

    limit, shared = 1 << 20, torch.ones(3)
    large = changed(model=broad, data=lambda path: (points(100), None), batch_size=100, epochs=1)
    return {
        "histogram": (
            changed(metrics={"fullest": lambda o, y: o.histc().max()}),
            {"deterministic": True},
        ),
        "in-a-callback": (changed(callbacks=[Scales()]), {}),
        "left-behind": (
            changed(loss=nn.CrossEntropyLoss(shared), callbacks=[Reweighs(shared)]),
            {},
        ),
        "half": (changed(loss=Tempered().half()), {"precision": "fp16"}),
        "nan-for-a-while": (
            changed(loss=spoilt, callbacks=[Spoils()], steps=40, eval_every=40),
            {"log_every": 40},
        ),
        "by-position": (changed(forward=by_position, data=whole_batches), {"micro_batch_size": 4}),
        "memory": (large, {"allow_inexact": True}),
        "memory-mended": (large, {"micro_batch_size": 50}),
        "memory-later": (changed(model=broad, callbacks=[Grows()]), {"allow_inexact": True}),
        "bad-label": (changed(callbacks=[Mislabels()], forward=mislabelled), {}),
        "after-that": (awkward, {}),
    }


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("mistakes"))
        return machine.run_ranks(1, print_failures, mistakes)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("histogram", "--deterministic and --reproducible allow only"),
        ("in-a-callback", ".to(run.device)"),
        ("left-behind", "InputError: the tensor that loss.weight was made from has changed"),
        ("half", "Drop .half()"),
        ("nan-for-a-while", "Diverged: the loss has been non-finite since step 6"),
        ("memory", "at 100 samples a pass. Add --micro-batch-size 50"),
        ("memory-later", "Add --micro-batch-size 8"),
        ("memory-later", "step, 2, is saved"),
    ],
)
def test_a_failure_names_its_fix(shown, name, words):
    assert words in failure(shown, name)


def test_the_check_provokes_no_error_that_ends_the_device_but_a_bad_label_does(shown):
    assert "runs/by-position" in shown and not failure(shown, "by-position")
    assert "a value out of range" in failure(shown, "bad-label")
    assert "device-side assert" in failure(shown, "after-that")


def test_the_suggested_size_fits(shown):
    assert "runs/memory-mended" in shown and not failure(shown, "memory-mended")


def sparse_cases():
    from ray_ddp.parallel.reducers import choice

    def refuse(model, world):
        raise ray_ddp.InputError(f"DDP over {dist.get_backend()}")

    choice.Ddp = refuse  # which the stand-in cannot run
    return {"chosen": (sparse, {}), "forced": (sparse, {"backend": "nccl"})}


def test_sparse_gradients_never_reach_nccl():
    shown = machine.run_ranks(2, print_failures, sparse_cases)
    assert "this run uses gloo" in shown and failure(shown, "chosen").endswith("DDP over gloo")
    assert "Use --backend gloo" in failure(shown, "forced")


def unfreezing_on(ranks):
    def forward(model, batch):
        if started and int(os.environ.get("RANK", 0)) in ranks:
            model[0].requires_grad_(True)
        return model(batch[0]), batch[1]

    class Starts(ray_ddp.Callback):
        def before_step(self, run):
            started[:] = [True] * (run.step >= 2)

    def model(info):
        return nn.Sequential(nn.Linear(5, 4).requires_grad_(False), nn.Linear(4, 3))

    started = []
    return dataclasses.replace(awkward, model=model, forward=forward, callbacks=[Starts()]), {}


def unfreezing():
    return {"all": unfreezing_on((0, 1)), "some": unfreezing_on((1,))}


def test_forward_may_unfreeze_on_all_ranks_and_is_told_so_if_on_some():
    shown = machine.run_ranks(2, print_failures, unfreezing)
    assert "on some workers and not on others" in failure(shown, "some")
    recipe = unfreezing_on(())[0]
    ray_ddp.fit(recipe, launcher="inline", name="frozen")
    assert not runs.weights("all")["0.weight"].equal(runs.weights("frozen")["0.weight"])


def test_without_a_gpu_the_flag_is_refused():
    with pytest.raises(ray_ddp.InputError, match=r"this machine has 0|built for CUDA"):
        ray_ddp.fit(awkward, launcher="inline", use_gpu=True, name="run")
    assert not runs.checkpoints("run")
