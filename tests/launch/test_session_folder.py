"""No run is stored among Ray's temporary files."""

from pathlib import Path

import pytest

import ray_ddp
from ray_ddp.launch.ray.session_folder import refuse_temporary_storage
from ray_ddp.store.folder import open_folder
from tests.processes import run_ranks

SESSION = "ray/session_2030-01-02_03-04-05_678901_42"
UPLOAD = f"{SESSION}/runtime_resources/working_dir_files/_ray_pkg_0123456789abcdef"
FIX = r"Give --storage-path \(or RAY_DDP_STORAGE\)"


@pytest.fixture
def upload(tmp_path, monkeypatch):
    """Makes a job's upload the working folder, as `ray job submit --working-dir .` does."""
    (tmp_path / UPLOAD).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / UPLOAD)
    return tmp_path / UPLOAD


@pytest.mark.parametrize("launcher", ["ray", "inline"])
def test_a_job_is_refused_before_anything_is_written(upload, launcher):
    with pytest.raises(ray_ddp.InputError, match=FIX):
        ray_ddp.fit("digits", launcher=launcher)
    assert not any(upload.iterdir())


def test_every_rank_that_another_program_started_is_refused(upload):
    assert run_ranks(2, expected=2).count("among Ray's temporary files") == 1
    assert not any(upload.iterdir())


def test_it_goes_by_where_the_path_leads(upload, tmp_path):
    (tmp_path / "lasting").mkdir()
    Path("out").symlink_to(tmp_path / "lasting")
    (tmp_path / "in").symlink_to(upload)
    trial = tmp_path / SESSION / "artifacts/sweep/working_dirs/trial/runs"
    latest = tmp_path / "ray/session_latest/runs"
    for storage in ("runs", "../runs", tmp_path / "in/runs", f"file://{upload}", trial, latest):
        with pytest.raises(ray_ddp.InputError, match=FIX):
            refuse_temporary_storage(open_folder(storage, "first"))
    for storage in ("out", "out/runs", tmp_path / "ray/session_2030"):
        refuse_temporary_storage(open_folder(storage, "session_latest"))
