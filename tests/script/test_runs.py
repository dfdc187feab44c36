"""An own loop is an ordinary run, under each launcher."""

import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ray_ddp
from tests import ray_clusters, runs
from tests.processes import Process, free_port, run_ranks, start_ranks, train
from tests.script import loops, plain, sharded

SCRIPT = """
import argparse, os, sys, time, torch, ray_ddp
from torch.utils.data import DataLoader, TensorDataset
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--api-token")
args = parser.parse_args()
def trouble(step):
    time.sleep(float(os.environ.get("PACE", 0)))
    if os.environ.get("PAUSE") and step == 5:
        print("pausing", flush=True)
        time.sleep(1)
    if os.environ.get("FAIL") and step == 5:
        raise KeyError("the script's own")
    if os.environ.get("KILL") and step == 6 and run.rank == 1 and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), 9)
if __name__ == "__main__":
    from parts import model_for
    if not os.environ.get("UNSEEDED"):
        torch.manual_seed(4)
    data = TensorDataset(torch.randn(40, 4) + 1234, torch.randn(40, 1))
    loader, model = DataLoader(data, 10, True), model_for(4)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    run = ray_ddp.start(model=model, optimizer=optimizer)
    for epoch in run.epochs(args.epochs):
        for x, y in run.batches(loader):
            trouble(run.step)
            optimizer.zero_grad()
            loss = (model(x - 1234) - y).square().mean()
            loss.backward()
            optimizer.step()
            run.log("train_loss", loss)
        if run.rank == 0:
            with torch.no_grad():
                score = sum((model(x - 1234) - y).abs().mean() for x, y in loader)
            run.log("val_loss", score)
        print("ended epoch", epoch)
        run.log_text("arguments", f"{args.api_token} for {args.epochs}")
    print("the end")
"""
PARTS = """
from torch import nn
model_for = lambda n: nn.Sequential(nn.Linear(n, 8), nn.Tanh(), nn.Linear(8, 1))
"""
INLINE = "--script", "train.py", "--launcher", "inline"


@pytest.fixture(autouse=True)
def script():
    Path("train.py").write_text(SCRIPT)
    Path("parts.py").write_text(PARTS)


def same_bits(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def unbroken():
    train(*INLINE, "--name", "unbroken").wait()
    return runs.weights("unbroken")


def python(*words, **variables):
    """A new interpreter, since such a run ends as that exits."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen([sys.executable, *words], env=environment, **pipes)


def test_two_workers_print_and_log_once_and_store_no_secret_or_batch():
    flags = "--script", "train.py", "--name", "two", "--log-every", 2, "--checkpoint-every", 3
    output = run_ranks(2, *flags, "--", "--api-token", "hunter2-hunter2")
    assert re.findall(r"ended epoch \d|the end", output) == [
        *(f"ended epoch {n}" for n in range(3)),
        "the end",
    ]
    torch.testing.assert_close(runs.weights("two"), unbroken())
    rows = runs.metrics("two")
    assert [row["step"] for row in rows] == [2, 4, 6, 8, 10, 12]
    assert [row["step"] for row in rows if "val_loss" in row] == [4, 8, 12]
    assert runs.summary("two")["val_loss"] == rows[-1]["val_loss"]
    assert [each.step for each in runs.events("two").Scalars("train/loss")] == [2, 4, 6, 8, 10, 12]
    for file in filter(Path.is_file, Path("runs/two").rglob("*")):
        assert b"hunter2" not in file.read_bytes(), file
        if file.suffix == ".pt":
            held = torch.utils._pytree.tree_leaves(torch.load(file))
            floats = [t for t in held if isinstance(t, torch.Tensor) and t.is_floating_point()]
            assert all(tensor.max() < 1000 for tensor in floats), file


def test_a_resumed_run_has_the_unbroken_ones_bits_and_rows():
    flags = "--log-every", 3, "--name"
    train(*INLINE, *flags, "whole").wait()
    for limit in (3, 4, 7, 99):
        output = train(*INLINE, *flags, "parts", "--max-steps", limit).wait()
        assert ("the end" in output) == (limit in (4, 99)) == ("inside an epoch" not in output)
    runs.assert_same_bits("parts", "whole")
    assert runs.figures("parts") == runs.figures("whole")
    assert "Already finished" in train(*INLINE, *flags, "parts").wait()


def test_ctrl_c_saves_and_leaves_a_plain_script_and_its_command_resumes():
    with python("train.py", "--epochs", "3", PAUSE=1) as process:
        next(line for line in process.stdout if "pausing" in line)
        process.send_signal(signal.SIGINT)
        output = process.stdout.read()
    assert process.returncode == 130 and "saved at step 6" in output and "the end" not in output
    words = re.search(r"Resume with: python -m ray_ddp.train (.*)", output)[1].split()
    assert "Resuming at step 6" in train(*words).wait()
    same_bits(runs.weights(words[words.index("--name") + 1]), unbroken())


@pytest.mark.slow
def test_a_plain_script_that_raises_has_a_failed_run():
    with python("train.py", FAIL=1) as process:
        output = process.stdout.read()
    assert process.returncode == 1 and output.count("KeyError: ") == 1
    assert runs.summary(os.listdir("runs")[0])["status"] == "failed"


@pytest.mark.slow
def test_an_unseeded_script_under_torchrun_is_seeded_alike():
    shared = {
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "UNSEEDED": 1,
    }
    ranks = [python("train.py", RANK=rank, **shared) for rank in range(2)]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs[0]
    assert [each.count("the end") for each in outputs] == [1, 0]
    (name,) = os.listdir("runs")
    seed = re.search(r'"seed": (\d+)', Path("runs", name, "config.json").read_text())[1]
    train(*INLINE, "--name", "one", "--seed", seed, UNSEEDED=1).wait()
    torch.testing.assert_close(runs.weights(name), runs.weights("one"))


@pytest.mark.slow
def test_a_sharded_run_goes_on_unsharded_and_back():
    for workers, shard, limit in ((2, "optimizer", 4), (1, "none", 6), (3, "full", 99)):
        flags = "--name", "run", "--shard", shard, "--max-steps", limit
        run_ranks(workers, "--script", "train.py", *flags)
    assert len(list(Path("runs/run/checkpoints/step-00000012").glob("*rank*"))) == 3
    torch.testing.assert_close(runs.weights("run"), unbroken())


def train_sharded():
    for case, limit in itertools.product(sharded.CASES, (6, None)):
        plain.fit(case, case.__name__, shard="optimizer", max_steps=limit)


def test_a_script_sees_a_sharded_optimizer_whole_and_every_rank_may_save_a_file():
    run_ranks(2, target=train_sharded)
    for case in sharded.CASES:
        plain.assert_same(plain.result(".", case.__name__), plain.plainly(case))


def with_adapters(start):
    import peft
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    )
    base.gradient_checkpointing_enable({"use_reentrant": False})
    base.enable_input_require_grads()
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    )
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.5)
    generate = ray_ddp.per_sample(model.generate)
    score = ray_ddp.per_sample(lambda tokens: model(tokens).logits.log_softmax(2)[:, -1, 3])
    run = start(model=model, optimizer=optimizer)
    for _ in run.steps(3):
        model.eval()
        tokens = generate(torch.randint(3, 20, (8, 3)), max_new_tokens=4, do_sample=False)
        model.train()
        loops.update(optimizer, score(tokens).std() + model(tokens, labels=tokens).loss)
    return model.state_dict(), tokens


@pytest.mark.slow
def test_a_language_model_with_adapters_generates_and_trains_by_sample():
    run_ranks(2, with_adapters, "run", target=plain.fit)
    torch.testing.assert_close(
        plain.result(".", "run"), plain.plainly(with_adapters), rtol=0, atol=1e-5
    )


def test_a_running_script_holds_its_folder():
    first = start_ranks(1, "--script", "train.py", "--name", "run", PAUSE=1)[0]
    first.wait_for("pausing")
    first.signal_group(signal.SIGSTOP)
    assert "in use" in train(*INLINE, "--name", "run").wait(2)
    first.signal_group(signal.SIGCONT)
    first.wait()


@pytest.mark.ray
def test_ray_replaces_a_killed_worker():
    flags = "--num-workers", 2, "--name", "ray", "--checkpoint-every", 1
    output = train("--script", "train.py", *flags, "--", "--epochs", 3, KILL=1).wait()
    assert re.search(r"resuming at step [56]", output) and output.count("the end") == 1
    torch.testing.assert_close(runs.weights("ray"), unbroken())


@pytest.mark.ray
def test_an_elastic_run_goes_on_at_the_step_when_the_cluster_grows(monkeypatch):
    monkeypatch.setenv("PACE", "0.1")  # so that it leaves the cores to Ray while it waits
    address = ray_clusters.changing_cluster(monkeypatch)
    flags = "--address", address, "--num-workers", "1:2", "--name", "run", "--max-failures", 0
    driver = train("--script", "train.py", *flags, "--", "--epochs", 100_000)
    driver.wait_for("ended epoch 0")
    Path("grow").touch()
    driver.wait_for(lambda: "ended epoch" in driver.output.partition("with 2 workers")[2])
    driver.signal_group(signal.SIGTERM)
    ended = re.findall(r"ended epoch (\d+)", driver.wait(143))
    assert list(map(int, ended)) == list(range(len(ended)))


NOTEBOOK = """
import ray_ddp, torch
SIZE = 4
def loop():
    torch.manual_seed(0)
    model = torch.nn.Linear(SIZE, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = ray_ddp.start(model=model, optimizer=optimizer)
    for _ in run.steps(3):
        optimizer.zero_grad()
        model(torch.randn(8, SIZE)).std().backward()
        optimizer.step()
    run.log("val_workers", run.world_size)
assert ray_ddp.fit(loop, num_workers=2, name="two").summary["val_workers"] == 2
ray_ddp.fit(loop, launcher="inline", name="one")
"""


@pytest.mark.ray
def test_fit_sends_a_function_to_rays_workers():
    Path("notebook.py").write_text(NOTEBOOK)
    Process("notebook.py").wait()
    torch.testing.assert_close(runs.weights("two"), runs.weights("one"))
