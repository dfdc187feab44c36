import errno
import io
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import urllib3
from botocore.awsrequest import AWSResponse
from botocore.response import StreamingBody

import ray_ddp
from ray_ddp import InputError, StorageError
from ray_ddp.store import lock
from ray_ddp.store.folder import open_folder
from tests import runs, troubled
from tests.processes import ROOT, run_ranks, train, wait_for


def fit(name="run", **settings):
    return ray_ddp.fit(troubled.FILE, launcher="inline", name=name, **settings)


def test_a_run_on_s3_resumes_and_is_read_by_tensorboard(s3, s3_server):
    client, bucket, storage = s3
    flags = troubled.flags("ré sumé", "--storage-path", storage, "--log-every", 1)
    run_ranks(2, *flags, "--max-steps", 13, "--checkpoint-every", 2)
    output = run_ranks(2, *flags)
    run_ranks(2, *troubled.flags("disk"))
    for stored in client.list_objects_v2(Bucket=bucket)["Contents"]:
        if not stored["Key"].endswith("/"):
            Path(stored["Key"]).parent.mkdir(parents=True, exist_ok=True)
            client.download_file(bucket, stored["Key"], stored["Key"])
    runs.assert_same_bits("ré sumé", "disk")
    runs.assert_one_value_a_step("ré sumé", range(1, 31))
    assert len(runs.checkpoints("ré sumé")) <= 4
    assert not any(b"not-a-real-secret" in file for file in runs.contents("ré sumé").values())
    logdir = f"s3://{bucket}/runs/ré sumé/tensorboard"
    assert f"S3_ENDPOINT=http://{s3_server} tensorboard --logdir '{logdir}'" in output
    script = (
        "from tensorboard.backend.event_processing.event_accumulator import EventAccumulator as A;"
        f"print(len(A({logdir!r}).Reload().Scalars('train/loss')))"
    )
    variables = {**os.environ, "S3_ENDPOINT": f"http://{s3_server}"}
    assert subprocess.check_output([sys.executable, "-c", script], env=variables) == b"30\n"
    remote = ray_ddp.load_model(storage.replace("/runs", "/runs/ré sumé"), weights="last")
    torch.testing.assert_close(remote.state_dict(), runs.weights("disk"))


def test_a_missing_bucket_and_keys_in_the_address_are_bad_input(s3):
    with pytest.raises(InputError, match="not writable"):
        fit(storage_path=s3[2].replace(s3[1], "absent"))
    with pytest.raises(InputError, match="Keys would end up in logs") as caught:
        fit(storage_path="s3://id:hunter2@bucket/runs")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_second_launch_is_refused_until_the_first_is_dead(where, request):
    storage = request.getfixturevalue("s3")[2] if where == "s3" else "runs"
    troubled.order("hang-0-12")
    first = train(*troubled.flags("run", "--launcher", "inline", "--storage-path", storage))
    first.wait_for(Path("orders/hanging").exists)
    with pytest.raises(InputError, match=f"already in use by process {first.pid}"):
        fit(storage_path=storage)
    first.signal_group(signal.SIGKILL)
    first.wait(-9)
    assert fit(storage_path=storage).steps == 30


def test_the_lease_of_a_dead_run_on_another_host_expires(s3, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.1)
    folder = open_folder(s3[2], "run")
    folder.write(lock.LOCK, json.dumps({"token": "x", "host": "elsewhere", "pid": 1}).encode())
    with lock.locked(folder):
        assert lock.lock_owner(folder)["host"] == socket.gethostname()


def fill_disk(monkeypatch, failures):
    """Writes of step 20's checkpoint fail that many times."""
    fsync, left = os.fsync, [failures]

    def fsync_or_fail(descriptor):
        if "step-00000020" in os.readlink(f"/proc/self/fd/{descriptor}") and left[0]:
            left[0] -= 1
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync_or_fail)
    return left


def test_a_disk_that_is_full_for_a_while_is_waited_for(monkeypatch):
    left = fill_disk(monkeypatch, 3)
    fit()
    assert left == [0]
    assert runs.checkpoints("run") == [10, 20, 30]


def test_a_disk_that_stays_full_is_a_clear_error(monkeypatch):
    fit("whole")
    left = fill_disk(monkeypatch, 1000)
    with pytest.raises(StorageError, match=r"step-00000020.*for 0.5 s: No space left"):
        fit(storage_timeout=0.5, keep_checkpoints=1)
    assert runs.checkpoints("run") == [10]
    left[0] = 0
    fit()
    runs.assert_same_bits("run", "whole")


def test_storage_that_is_away_for_a_while_loses_nothing():
    troubled.order("slow")
    process = train(*troubled.flags("run", "--launcher", "inline", "--log-every", 1))
    wait_for(lambda: runs.checkpoints("run"))
    Path("runs").rename("away")
    process.wait_for("epoch 2/3")
    Path("away").rename("runs")
    process.wait()
    runs.assert_one_value_a_step("run", range(1, 31))


def test_a_folder_of_format_1_opens_and_resumes():
    shutil.copytree(ROOT / "tests/fixtures/format-1", "runs/format-1")
    stored = runs.summary("format-1")
    normalize = ray_ddp.load_run("runs/format-1").normalize
    images, labels = map(torch.stack, zip(*ray_ddp.read_digits(None, normalize)[1], strict=True))
    right = ray_ddp.load_model("runs/format-1")(images).argmax(1) == labels
    assert right.double().mean() == pytest.approx(stored["val_accuracy"])
    settings = {"launcher": "inline", "max_steps": 30, "micro_batch_size": 32}
    ray_ddp.fit("digits", name="format-1", **settings)
    ray_ddp.fit("digits", name="today", **settings)
    torch.testing.assert_close(runs.weights("format-1"), runs.weights("today"), rtol=0, atol=2e-3)
    runs.assert_one_value_a_step("format-1", [10, 12, 20, 23, 30])


def test_a_newer_format_is_refused():
    fit(max_steps=1)
    file = Path("runs/run/config.json")
    file.write_text(file.read_text().replace('"format_version": 4', '"format_version": 5'))
    with pytest.raises(InputError, match="Upgrade ray_ddp"):
        fit()


def answer(folder, operation, reply):
    """Lets `reply(request)` give a status and an error's code in place of the server."""

    def before_send(request, **_):
        if refusal := reply(request):
            body = f"<Error><Code>{refusal[1]}</Code></Error>".encode()
            raw = urllib3.HTTPResponse(io.BytesIO(body), preload_content=False)
            return AWSResponse(request.url, refusal[0], {}, raw)

    with folder.connection.client() as client:
        client.meta.events.register(f"before-send.s3.{operation}", before_send)


def test_a_lock_is_swapped_on_a_server_that_wants_no_quotes(s3):
    def ceph(request):
        return b'"' in request.headers.get("If-Match", b"") and (412, "PreconditionFailed")

    folder = open_folder(s3[2])
    answer(folder, "PutObject", ceph)
    assert folder.swap("lock", None, b"1") and folder.swap("lock", b"1", b"2")
    assert not folder.swap("lock", b"1", b"3") and folder.read("lock") == b"2"


def test_a_write_is_unconditional_only_if_the_address_says_so(s3):
    strict, lax = open_folder(s3[2]), open_folder(f"{s3[2]}&conditional_writes=false")
    for folder in (strict, lax):
        answer(
            folder, "PutObject", lambda r: "If-None-Match" in r.headers and (501, "NotImplemented")
        )
    with pytest.raises(StorageError, match="conditional_writes=false"):
        strict.swap("lock", None, b"1")
    assert lax.swap("lock", None, b"2") and lax.read("lock") == b"2"


def test_a_lease_that_cannot_be_renewed_is_said(s3, monkeypatch, caplog):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.01)
    monkeypatch.setattr(lock, "logger", logging.getLogger("lease"))
    with lock.locked(folder := open_folder(s3[2], "run")):
        answer(folder, "PutObject", lambda _: (403, "AccessDenied"))
        wait_for(lambda: "is not being renewed" in caplog.text)
    assert "AccessDenied" in caplog.text


def test_a_tls_error_in_a_download_is_tried_again(s3, monkeypatch):
    folder = open_folder(s3[2], retry_seconds=5)
    folder.write("file", b"content")
    read, errors = StreamingBody.read, [urllib3.exceptions.SSLError("bad record mac")]

    def fails_once(body, *size):
        if errors:
            raise errors.pop()
        return read(body, *size)

    monkeypatch.setattr(StreamingBody, "read", fails_once)
    assert folder.read("file") == b"content" and not errors


def test_requests_are_signed_and_paid_for_as_the_address_says(s3, monkeypatch):
    def headers(address):
        seen, folder = [], open_folder(address)
        answer(folder, "*", lambda request: seen.append(request.headers) or (403, "AccessDenied"))
        with pytest.raises(StorageError, match=r"anonymous=true.*requester_pays=true"):
            folder.swap("file", None, b"") if "pays" in address else folder.names()
        return seen[0]

    assert "Authorization" in headers(s3[2]) and "x-amz-request-payer" not in headers(s3[2])
    assert "Authorization" not in headers(f"{s3[2]}&anonymous=true")
    assert headers(f"{s3[2]}&requester_pays=true")["x-amz-request-payer"] == b"requester"
    for address, checksums in ((s3[2], "when_required"), ("s3://bucket", "when_supported")):
        with open_folder(address).connection.client() as client:  # which sends nothing
            assert client.meta.config.request_checksum_calculation == checksums
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(StorageError, match=r"no AWS credentials.*anonymous=true"):
        open_folder(s3[2]).names()
