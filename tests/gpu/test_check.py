"""The logic of `make gpu-check`, on the CPU."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import OURS, Findings, report, run_benchmark, run_tests
from tests.processes import PATIENCE, ROOT

pytestmark = pytest.mark.gpu

MIXED = """
import os, pytest
def test_sees_real_gpus(): assert os.environ["TEST_GPU"] == "cuda"
def test_wrong(): assert 1 + 1 == 3, "```the sum is off"
@pytest.mark.skip(reason="needs two GPUs")
def test_skipped(): pass
"""


def tried(source, seconds=PATIENCE):
    Path("test_some.py").write_text(source)
    run_tests(["test_some.py"], time.monotonic() + seconds, findings := Findings())
    return findings


def test_without_a_gpu_it_says_so_and_fails(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = ["make", "-C", ROOT, "gpu-check", f"GPU_PYTHON={sys.executable}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "finds no GPU" in done.stderr


def test_the_report_counts_the_tests_and_quotes_a_failure():
    text = report("a machine", 1, tried(MIXED), 5)
    assert "gpu-check: FAILED" in text and "1 passed; 1 skipped (needs two GPUs)" in text
    assert "Failed: `test_wrong`" in text and "\n    E   AssertionError: ```the sum is off" in text


@pytest.mark.parametrize(
    ("source", "seconds"),
    [
        ("import time\ndef test_hangs(): time.sleep(600)", 3),
        ("import os\ndef test_crashes(): os._exit(0)", PATIENCE),
        ("import pytest\ndef test_skipped(): pytest.skip('no')", PATIENCE),
    ],
)
def test_tests_that_did_not_run_are_no_pass(source, seconds):
    findings = tried(source, seconds)
    assert findings.failures and not findings.passed


def test_the_benchmark_runs_each_contender(monkeypatch):
    monkeypatch.setattr(gpu_check, "WORKLOADS", {"mnist-mlp": (8, 200)})
    monkeypatch.setattr(gpu_check, "ROUNDS", 1)
    run_benchmark(1, [], time.monotonic() + PATIENCE, findings := Findings())
    assert not findings.failures and findings.results["mnist-mlp", OURS][0]["steps"] == 200
    *others, ours = sorted(findings.results.items(), key=lambda each: each[0][1] == OURS)
    ratio = ours[1][0]["samples_per_second"] / max(r[0]["samples_per_second"] for _, r in others)
    text = report("a machine", 1, findings, 5)
    assert "gpu-check: passed" in text and f"| {ratio:.2f}x |" in text


def test_a_benchmark_without_time_fails():
    run_benchmark(1, [], time.monotonic(), findings := Findings())
    assert "| mnist-cnn | not run | not run | not run |" in report("a machine", 1, findings, 5)
    assert len(findings.failures) == 9
