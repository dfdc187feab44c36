import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ray_ddp import InputError
from ray_ddp.config import SETTINGS, Config, flag
from ray_ddp.config_file import read_settings
from tests import runs
from tests.processes import ROOT, Process, train


def test_help_is_complete_and_imports_neither_torch_nor_ray():
    command = [sys.executable, "-X", "importtime", "-m", "ray_ddp.train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "ray", "numpy"}
    assert all(flag(name) in done.stdout for name in SETTINGS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--recipe mnist-cn", "Did you mean mnist-cnn?"),
        ("--recipe absent.py", "absent.py is not a Python file"),
        ("--recipe json", "has no Recipe"),
        ("--num-worker 2", "Did you mean --num-workers?"),
        ("--num-workers 3:2", "must be N or MIN:MAX"),
        ("--batch-size 0", "at least 1"),
        ("--lr nan", "--lr must be a number"),
        ("--epochs", "expected one argument"),
        ("--name ../up", "folder name"),
        ("--sync ring", "must be one of"),
        ("--sync-batchnorm --reproducible", "Drop --sync and --sync-batchnorm"),
        ("--use-gpu --num-workers 99", f"this machine has {torch.cuda.device_count()}"),
        ("--cpus-per-worker 9999", "need 9999 CPUs"),
        ("--storage-path /proc/runs", "not writable"),
        ("--launcher torchrun", "needs RANK"),
        ("--config absent.yaml", "cannot read --config"),
        ("--recipe images", "needs --data"),
        ("--recipe images --data absent", "absent does not exist"),
        ("--recipe images --data . --model resnet19", "Did you mean resnet18?"),
        ("--recipe images --image-size big", "--image-size must be a whole number"),
        ("--address 127.0.0.1:9", "cannot join a Ray cluster"),
        ("--address http://localhost:8265", "ray job submit"),
    ],
)
def test_bad_input_exits_2_with_a_line_and_before_ray_starts(arguments, message):
    output = train(*arguments.split()).wait(2)
    assert message in output
    assert len(output.splitlines()) == 1
    assert not list(Path().glob("runs/*/config.json"))


def test_a_closed_standard_output_is_refused_with_the_fix():
    command = ["sh", "-c", '"$0" -m ray_ddp.train --launcher inline >&-', sys.executable]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "Redirect it to /dev/null" in result.stderr
    assert not Path("runs").exists()


def test_an_error_in_the_recipes_file_shows_the_users_traceback():
    Path("broken.py").write_text("import torch\nundefined_name\n")
    output = train("--recipe", "broken.py").wait(1)
    assert output.count("File ") == 1
    assert 'broken.py", line 2' in output


def test_a_file_from_windows_with_flags_on_top_and_awkward_paths(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("mon été").absolute()))
    text = "lr: 1e-3\nbatch-size: 500\nmax_steps: 9 # few\nstorage-path: ~/my runs\nname: 007\n"
    Path("réglages.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    train("--config", "réglages.yaml", "--max_steps=2", "--launcher", "inline").wait()
    (row,) = runs.metrics(Path("mon été/my runs/007").absolute())
    assert (row["step"], row["lr"]) == (2, 0.001)


@pytest.mark.parametrize("written", ["1:4", "[1, 4]", "'1:4'"])
def test_a_range_of_workers_in_yaml(written):
    Path("a.yaml").write_text(f"num-workers: {written}\n")
    assert Config.from_settings(read_settings("a.yaml")).workers == (1, 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch-size: 1\nbatch_size: 2", "lines 1 and 2"),
        ("run:\n  lr: 1", "line 1, is nested"),
        ("lr: [", "not valid YAML"),
        ("lr = 1", "one `setting: value` a line"),
        ("lr: " + "[" * 5000, "nested"),
        ("#" * 70_000, "larger than the limit"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_named(text, message):
    Path("a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_settings("a.yaml")


@pytest.mark.slow
def test_bench_prints_a_table_and_draws_a_chart(ray_address):
    flags = ["--num-workers", 1, 2, "--sync", "all-reduce", "--steps", 5, "--address", ray_address]
    output = Process("ray_ddp.bench", *flags, "--cpus-per-worker", 0.5).wait()
    one, two = (line.split() for line in output.splitlines()[1:3])
    assert (one[0], one[-1], two[:2]) == ("1", "100%", ["2", "all-reduce"])
    assert float(two[6]) == pytest.approx(9930 * 4 / 1e6, abs=0.001)
    assert Path("bench.png").read_bytes().startswith(b"\x89PNG")
    assert not list(Path("runs").iterdir())


@pytest.mark.slow
def test_a_built_wheel_trains_from_another_folder():
    shutil.copytree(ROOT / "ray_ddp", "source/ray_ddp")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--no-build-isolation", "--target", "installed", "./source"], check=True)
    script = "import ray_ddp; ray_ddp.fit(launcher='inline', max_steps=2); print(ray_ddp.__file__)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd="installed", text=True)
    assert "Finished 2 steps" in output
    assert "installed/ray_ddp/__init__.py" in output
