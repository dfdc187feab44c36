"""`evaluate` and `predict` on Ray's workers, against one process and a plain model."""

import os
import shutil
import signal
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

import ray_ddp
from ray_ddp.errors import RayDDPError
from tests.inference import rows, scored
from tests.pictures import class_folders
from tests.processes import Process, is_gone, run_as_main, wait_for

pytestmark = pytest.mark.ray

NEW = rows.table(3000, 5, first=1000)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return rows.fit(tmp_path_factory.mktemp("rows") / "data")


@pytest.fixture
def workers(ray_address):
    return ["--address", ray_address, "--num-workers", 2]


def only_in_driver(folder, command, *flags):
    """Runs a command, in which DRIVER is a path to the folder that no other process has."""
    path = f"/proc/self/fd/{os.dup2(os.open(folder, os.O_RDONLY), 900)}"
    run_as_main(f"ray_ddp.{command}", *(str(flag).replace("DRIVER", path) for flag in flags))


def trapped():
    return [int(pid) for pid in Path("trapped").read_text().split()]


def test_scores_equal_one_processs_also_when_a_worker_is_killed(run, workers):
    rows.write(rows.table(64), "new/train.parquet")
    rows.write(new := rows.with_trap(NEW, 2001, "kill once"), "new/val.parquet")
    flags = [run, "--recipe", scored.__file__, "--data", "new", "--batch-size", 6]
    output = Process("ray_ddp.evaluate", *flags, *workers).wait()
    assert len(trapped()) == 1 and "Scoring: 3,000 of 3,000 samples" in output
    assert "does not have the data" not in output
    scored.assert_shown(output, run, new)
    scored.assert_shown(output, run, rows.table(64))


def test_each_row_reaches_s3_once_when_a_worker_is_killed(run, s3):
    """It is the one test here whose command starts Ray by itself."""
    client, bucket, address = s3
    new = rows.with_trap(NEW, 2001, "kill once")
    for start in (0, 1500):
        file = rows.write(new[start : start + 1500].drop_columns("label"), f"{start}.parquet")
        client.upload_file(file, bucket, f"new/{start}.parquet")
    flags = [address.replace("/runs?", "/new?"), "--output", address, "--format", "parquet"]
    output = Process("ray_ddp.predict", run, *flags, "--num-workers", 2).wait()
    assert len(trapped()) == 1 and "Predicting: 3,000 of 3,000 samples" in output
    assert "does not have the data" not in output and "Traceback" not in output
    client.head_object(Bucket=bucket, Key="runs/_SUCCESS")
    client.download_file(bucket, "runs/part-000000.parquet", "part.parquet")
    found = pq.read_table("part.parquet")
    assert found["id"].to_pylist() == new["id"].to_pylist()
    rows.assert_classified(found, rows.expected(run, new))


def test_workers_need_none_of_the_drivers_files(run, workers):
    shutil.copytree(run, "own/run")
    shutil.copy(rows.__file__, "own/mine.py")
    rows.write(NEW, "own/new.csv")
    flags = ["DRIVER/run", "DRIVER/new.csv", "--recipe", "DRIVER/mine.py", "--output", "out"]
    output = Process(
        only_in_driver, "own", "predict", *flags, "--format", "parquet", *workers
    ).wait()
    assert "does not have the data" in output
    found = pq.read_table("out")
    assert found["id"].to_pylist() == NEW["id"].to_pylist()
    assert found["row"].to_pylist() == list(range(3000))
    rows.assert_classified(found, rows.expected(run, NEW))


def test_images_that_only_the_driver_has_get_one_processs_labels(workers):
    photos = class_folders("own/photos")
    run = ray_ddp.fit("images", data=photos, image_size=16, max_steps=2, launcher="inline").path
    (photos / "cat/broken.png").write_text("no image")
    flags = ["own", "predict", run, "DRIVER/photos", "--skip-bad-images", "--batch-size", 4]
    Process(only_in_driver, *flags, "--output", "one.parquet").wait()
    output = Process(only_in_driver, *flags, "--output", "two.parquet", *workers).wait()
    assert "does not have the data" in output and "broken.png: not an image" in output
    one, two = (pq.read_table(f"{name}.parquet").to_pydict() for name in ("one", "two"))
    assert two == one | {"confidence": pytest.approx(one["confidence"], abs=1e-5)}


def test_a_stream_of_ray_data_is_predicted_beside_its_own_tasks(run, workers):
    rows.write(rows.table(64), "new/train.parquet")
    rows.write(NEW, "new/val.parquet")
    flags = ["--recipe", f"{rows.__file__}:on_ray_data", "--data", "new", "--output", "a.parquet"]
    Process("ray_ddp.predict", run, *flags, *workers).wait()
    found = pq.read_table("a.parquet")
    assert found["id"].to_pylist() == NEW["id"].to_pylist()
    rows.assert_classified(found, rows.expected(run, NEW))


def test_a_stop_ends_the_workers_and_writes_no_file(run, workers):
    new = rows.write(rows.with_trap(NEW, 2001, "hang"), "new.parquet")
    command = Process("ray_ddp.predict", run, new, "--output", "out.csv", *workers)
    command.wait_for(lambda: Path("trapped").exists() and trapped())
    worker = psutil.Process(trapped()[0])
    command.signal_group(signal.SIGTERM)
    assert "Stopped before the end" in command.wait(143)
    wait_for(lambda: is_gone(worker))
    assert not Path("out.csv").exists()


def use_a_pool(address):
    from ray_ddp.launch.ray import hosting, pool

    def start(folder=os.getcwd()):  # noqa: B008
        def serve(task):
            if task == b"deadly":
                os.kill(os.getpid(), signal.SIGKILL)
            if os.path.exists(trap := f"{folder}/trap"):
                os.unlink(trap)
                raise OSError("which ends the pipeline")
            return task.upper()

        return serve

    pool.MOST_DEATHS = 1
    with hosting.joined(address), pool.running_pool(start, 1, {"CPU": 1}) as workers:
        numbers = [workers.submit(task) for task in (b"a", b"b")]
        assert [workers.result(number) for number in numbers] == [b"A", b"B"]
        with pytest.raises(RayDDPError, match=r"died on the same samples.*--batch-size"):
            workers.result(workers.submit(b"deadly"))


def test_a_pool_outlives_its_pipeline_but_not_a_task_that_kills_each_worker(ray_address):
    Path("trap").touch()
    Process(use_a_pool, ray_address).wait()
    assert not Path("trap").exists()
