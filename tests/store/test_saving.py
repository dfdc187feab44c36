"""What a save costs on S3, and saves that meet slow storage or another rank's."""

import itertools
import json
import random
import threading
from pathlib import Path

import pytest
import torch
from botocore.exceptions import EndpointConnectionError
from botocore.httpsession import URLLib3Session

import ray_ddp
from ray_ddp import InputError, StorageError
from ray_ddp.checkpoint import pending
from ray_ddp.checkpoint.code import Code
from ray_ddp.checkpoint.manager import CheckpointManager
from ray_ddp.checkpoint.manifest import Checkpoints
from ray_ddp.checkpoint.reading import states_of
from ray_ddp.monitor import NullMonitor
from ray_ddp.parallel.world import World
from ray_ddp.store import lock
from ray_ddp.store.background import BackgroundWriter
from ray_ddp.store.folder import open_folder
from ray_ddp.utils.device import CPU
from tests import runs, troubled
from tests.processes import run_ranks, wait_for
from tests.store.small import At, fit

THEIRS = json.dumps({"token": "x", "host": "elsewhere", "pid": 1}).encode()


@pytest.fixture
def requests(monkeypatch):
    """The method and address of each request to moto. `before` is called with each."""

    class Sent(list):
        before = staticmethod(lambda url: None)

    sent, send = Sent(), URLLib3Session.send

    def counted(session, request):
        sent.append((request.method, request.url))
        sent.before(request.url)
        return send(session, request)

    monkeypatch.setattr(URLLib3Session, "send", counted)
    return sent


def objects(s3):
    listed = s3[0].list_objects_v2(Bucket=s3[1]).get("Contents", [])
    return {each["Key"]: each["ETag"] for each in listed}


def test_a_failed_request_is_sent_again_and_draws_no_random_number(s3, requests):
    """The writer's thread shares `random` with the augmentation of the steps that go on."""

    def fail_the_first(url):
        if len(requests) == 1:
            raise EndpointConnectionError(endpoint_url=url)

    requests.before, before = fail_the_first, random.getstate()
    open_folder(s3[2]).write("file", b"whole")
    assert random.getstate() == before
    assert [method for method, _ in requests] == ["PUT", "PUT"]
    assert s3[0].get_object(Bucket=s3[1], Key="runs/file")["Body"].read() == b"whole"


def test_a_checkpoint_takes_at_most_15_requests(s3, requests, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 1000)

    class OneAtATime(ray_ddp.Callback):
        def after_step(self, run):
            saved = f"step-{run.step - 2:08d}/manifest.json"
            if run.step > 4 and run.step % 4 == 2:
                wait_for(lambda: any(saved in url for _, url in requests))

    fit(storage_path=s3[2], epochs=7, keep_checkpoints=1, ema=0.9, callbacks=[OneAtATime()])
    ends = [n for n, (method, url) in enumerate(requests) if method == "PUT" and "manifest" in url]
    assert len(ends) == 7
    assert max(later - earlier for earlier, later in itertools.pairwise(ends)) <= 15
    assert sum("manifest" in key for key in objects(s3)) <= 2


@pytest.mark.parametrize("max_bytes", [pending.MAX_BYTES, 0])
def test_training_goes_on_while_the_store_hangs(s3, requests, monkeypatch, max_bytes):
    monkeypatch.setattr(pending, "MAX_BYTES", max_bytes)
    best, answers = 20 if max_bytes else 4, threading.Event()
    requests.before = lambda url: "step-00000004" in url and answers.wait(240)

    class Peaking(ray_ddp.Callback):
        def after_evaluation(self, run):
            run.scores["peak"] = -abs(run.step - best)

    callbacks = [Peaking(), At(79, lambda run: answers.set())]
    fit(storage_path=s3[2], epochs=20, callbacks=callbacks, best="max:peak", log_every=1)
    folder = open_folder(s3[2], "run")
    assert {best, 80} <= Checkpoints(folder).manifests().keys()
    assert len(folder.read("metrics.jsonl").splitlines()) == 80
    for name in ("manifest.json", "metrics.jsonl"):
        assert sum(method == "PUT" and name in url for method, url in requests) <= 9


def test_a_foreign_prefix_is_refused_untouched(s3, requests):
    s3[0].put_object(Bucket=s3[1], Key="runs/run/checkpoints/step-00000001/model.pt", Body=b"1")
    requests.clear()
    with pytest.raises(InputError, match="is not empty"):
        fit(storage_path=s3[2])
    assert {method for method, _ in requests} == {"GET"}


def test_a_launch_that_lost_its_lease_leaves_the_folder_alone(s3, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    theirs = {}

    def take(run):
        wait_for(lambda: "runs/run/summary.json" in objects(s3))
        s3[0].put_object(Bucket=s3[1], Key="runs/run/.lock", Body=THEIRS)
        theirs.update(objects(s3))

    with pytest.raises(StorageError, match="process 1 on elsewhere has taken it"):
        fit(storage_path=s3[2], callbacks=[At(1, take)])
    assert objects(s3) == theirs


def test_of_two_launches_that_saw_no_lease_one_gets_it(s3, requests):
    def rival(url):
        if requests[-1][0] == "PUT" and url.endswith(".lock"):
            requests.before = lambda url: None
            s3[0].put_object(Bucket=s3[1], Key="runs/run/.lock", Body=THEIRS)

    requests.before = rival
    with pytest.raises(InputError, match="already in use by process 1"):
        fit(storage_path=s3[2])


def test_a_long_upload_is_stopped_before_it_shows(s3):
    folder = open_folder(s3[2], "run")
    folder.write(lock.LOCK, THEIRS)
    lock.guard_by_token(folder, "x")

    def content(file):
        file.write(bytes(40 << 20))
        folder.child("").remove(lock.LOCK)

    with pytest.raises(lock.LockLost):
        folder.write("long", content)
    assert objects(s3) == {}
    assert "Uploads" not in s3[0].list_multipart_uploads(Bucket=s3[1])


def test_a_large_file_goes_up_and_down_in_parts_on_several_threads(s3):
    folder, seen = open_folder(s3[2]), []
    content = random.Random(0).randbytes(40 << 20)

    def note(model, params, **_):
        if "PartNumber" in params or "Range" in params:
            seen.append((model.name, threading.get_ident()))

    with folder.connection.client() as client:
        client.meta.events.register("before-parameter-build.s3", note)
    folder.write("large", content)
    assert s3[0].get_object(Bucket=s3[1], Key="runs/large")["Body"].read() == content
    assert folder.read("large") == content
    assert [name for name, _ in seen] == ["UploadPart"] * 3 + ["GetObject"] * 3
    assert threading.get_ident() not in {thread for _, thread in seen}


def test_a_survivor_saves_over_whatever_a_dead_rank_left():
    fit(max_steps=4)
    folder, step = open_folder("runs/run"), Path("runs/run/checkpoints/step-00000004")

    def newest():
        return states_of(Checkpoints(folder).newest_good()[0])

    def save(states, evaluated_step, score):
        writer = BackgroundWriter()
        manager = CheckpointManager(
            None, Code("digits", b""), writer, World(CPU, NullMonitor()), 3, 300
        )
        manager.take_over(folder)
        progress = states["progress"] | {"evaluated_step": evaluated_step}
        manager.write(pending.Save(4, states | {"progress": progress}, score))
        writer.close()
        writer.check()
        assert not manager.is_writing

    states, whole = newest(), (step / "manifest.json").read_bytes()
    save(states, 0, None)
    assert (step / "manifest.json").read_bytes() == whole

    (step / "manifest.json").unlink()
    (step / "optimizer.pt").write_bytes(b"half")
    save(states, 0, None)
    torch.testing.assert_close(newest()["model"], states["model"])

    # As when the evaluation makes ReduceLROnPlateau act. No state on the way may be damaged.
    states["optimizer"]["param_groups"][0]["lr"] = 0.001
    folder.guards.append(newest)
    save(states, 4, [1.0])
    assert newest()["optimizer"]["param_groups"][0]["lr"] == 0.001


def as_a_large_model():
    settings = {"width": 2000, "ema": 0.5, "epochs": 1}
    ray_ddp.fit(troubled.FILE, name="whole", max_steps=4, **settings)
    pending.MAX_BYTES = 0  # so that snapshots go to temporary files
    for stop in (2, 4):
        ray_ddp.fit(troubled.FILE, name="run", max_steps=stop, checkpoint_every=1, **settings)


def test_large_tensors_are_spooled_and_sent_one_by_one():
    run_ranks(2, target=as_a_large_model)
    runs.assert_same_bits("run", "whole")
