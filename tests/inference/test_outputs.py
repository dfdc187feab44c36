"""A command replaces only a file that a command wrote."""

from pathlib import Path

import pytest

import ray_ddp.evaluate
import ray_ddp.export
from ray_ddp import InputError
from ray_ddp.inference.output import write_output
from ray_ddp.store.folder import open_folder
from tests.store.small import fit


def test_no_command_replaces_a_users_file():
    fit(max_steps=1)
    Path("base").mkdir()
    (mine := Path("base/model.safetensors")).write_text("mine")
    for command, flags in (ray_ddp.export, ["--format", "safetensors"]), (ray_ddp.evaluate, []):
        for output in [mine, "runs/run/model.pt", *["base"][: len(flags)]]:
            with pytest.raises(InputError, match=r"[Cc]hange --output"):
                command.main(["runs/run", *flags, "--output", str(output)])
    assert mine.read_text() == "mine"


def test_an_earlier_output_is_replaced_unless_it_was_edited(monkeypatch, tmp_path):
    Path("run").mkdir()
    run = open_folder("run")
    for content in (b"first", b"second"):
        write_output("out.csv", run, "name", content)
        write_output(None, run, "name", content)
    assert Path("out.csv").read_bytes() == b"second"
    Path("out.csv").write_text("corrected")
    with pytest.raises(InputError, match="has changed since"):
        write_output("out.csv", run, "name", b"third")
    monkeypatch.setenv("HOME", str(tmp_path / "other"))
    write_output(None, run, "name", b"third")
    assert Path("run/name").read_bytes() == b"third"
