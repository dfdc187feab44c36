"""The logic of `make gpu-check`, on the CPU."""

import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.gpu_report import OURS, Findings, report
from tests.processes import PATIENCE

pytestmark = pytest.mark.gpu

PASSED = '<testcase name="test_right"/>'
SKIPPED = '<testcase name="test_full"><skipped message="needs torch 2.14"/></testcase>'
FAILED = '<testcase name="test_wrong"><failure>line\nE   ```the sum is off</failure></testcase>'
CALL = (
    "box:7:7 [0] NCCL INFO {}: opCount 1f sendbuff 0x7f00 recvbuff 0x7f00 count 64 datatype 7 op 0 "
    "root 0 comm 0x5600 [nranks={}] stream 0x5700\n"
)
CALLS = CALL.format("AllReduce", 2) * 2 + CALL.format("Broadcast", 2)


def found(cases, code=0, log=CALLS):
    findings, record = Findings(gpus=1), Path("tests.xml")
    if cases is not None:
        record.write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
    findings.add_tests("nccl", record, code, "pytest's last words")
    findings.add_nccl_log(log)
    return findings


def test_without_a_gpu_it_says_so_and_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="finds no GPU"):
        gpu_check.main([])


def test_a_part_that_does_not_exist_is_refused_with_those_that_do(capsys):
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main(["--only", "nccl,shards"])
    assert "choose among nccl,sharding," in capsys.readouterr().err


def test_the_report_counts_nccls_calls_and_says_what_was_left_out():
    text = report("a machine", found(PASSED + SKIPPED), 5)
    assert "gpu-check: passed" in text and "1 of `nccl`" in text
    assert "2 AllReduce, 1 Broadcast." in text
    assert "- `test_full`: needs torch 2.14." in text and "- NCCL's speed, peer-to-peer" in text


def test_the_report_quotes_a_failure():
    text = report("a machine", found(PASSED + FAILED, code=1), 5)
    assert "gpu-check: FAILED" in text
    assert "Failed: `test_wrong`\n\n    line\n    E   ```the sum is off" in text


@pytest.mark.parametrize("log", ["", CALL.format("AllReduce", 1)])
def test_it_cannot_pass_unless_nccl_was_called_between_ranks(log):
    text = report("a machine", found(PASSED, log=log), 5)
    assert "gpu-check: INCOMPLETE" in text and "NCCL was never called" in text


@pytest.mark.parametrize(
    ("cases", "code"),
    [(PASSED + "<testcase/>", None), (None, 0), ("", 5)],
    ids=["out of time", "crashed", "none collected"],
)
def test_tests_that_did_not_end_are_a_failure(cases, code):
    assert found(cases, code).failures == {"nccl, as a whole": "pytest's last words"}


def test_a_command_that_hangs_is_ended():
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    code, output = gpu_check.run(command, time.monotonic() + 0.2)
    assert code is None and output.endswith("The time ran out.")


@pytest.mark.parametrize(
    ("seconds", "verdict", "line"),
    [
        (3600, "passed", "- `training`, `ray`, `benchmark`: it was not chosen."),
        (1, "INCOMPLETE", "- `sharding`: the time ran out before it."),
    ],
)
def test_only_the_chosen_parts_run_and_only_in_time(monkeypatch, seconds, verdict, line):
    def run(command, deadline, **variables):
        assert all(word.is_file() for word in command if isinstance(word, Path))
        assert variables["TEST_GPU"] == "cuda"
        Path(variables["NCCL_DEBUG_FILE"].replace("%p", "7")).write_text(CALLS)
        Path(command[-1].removeprefix("--junitxml=")).write_text(f"<testsuite>{PASSED}</testsuite>")
        return 0, ""

    monkeypatch.setattr(gpu_check, "run", run)
    findings = gpu_check.run_parts(["sharding", "nccl"], 2, time.monotonic() + seconds)
    assert findings.verdict == verdict and line in report("a machine", findings, 5)


@pytest.fixture
def tiny_models(monkeypatch):
    gpt = {"symbols": 50, "context": 8, "width": 16, "heads": 2, "layers": 1}
    chat = {"vocab_size": 50, "hidden_size": 18, "intermediate_size": 8, "num_hidden_layers": 1}
    monkeypatch.setattr(gpu_check, "GPT", gpt)
    monkeypatch.setattr(gpu_check, "CHAT", gpu_check.CHAT | chat | {"max_position_embeddings": 64})
    monkeypatch.setattr(gpu_check, "ROUNDS", 1)
    monkeypatch.setenv("PYTHONPATH", str(gpu_check.ROOT))


@pytest.mark.parametrize(("workload", "steps"), [("mnist-mlp", 200), ("chat-from-config", 8)])
def test_the_benchmark_runs_each_contender(monkeypatch, tiny_models, workload, steps):
    monkeypatch.setattr(gpu_check, "WORKLOADS", {workload: (8, steps)})
    gpu_check.run_benchmark(1, "cpu", time.monotonic() + PATIENCE, findings := Findings(gpus=1))
    rounds = findings.results[workload]
    assert not findings.failures and rounds[OURS][0]["steps"] == steps
    losses = [each[0]["val_loss"] for each in rounds.values() if "val_loss" in each[0]]
    assert losses == pytest.approx([losses[0]] * len(losses), rel=1e-4)
    rates = {who: each[0]["samples_per_second"] for who, each in rounds.items()}
    ratio = rates.pop(OURS) / max(rates.values())
    assert len(rates) == 2 and f"| {ratio:.2f}x |" in report("a machine", findings, 5)


def test_a_benchmark_without_time_is_no_pass(tiny_models):
    gpu_check.run_benchmark(1, "cpu", time.monotonic(), findings := found(PASSED))
    assert "| mnist-cnn | not run | not run | not run |" in report("a machine", findings, 5)
    assert findings.verdict == "INCOMPLETE"
