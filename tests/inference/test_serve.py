"""examples/serve.py answers as the plain model does."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

import ray_ddp
from tests.inference.test_inference import by_hand
from tests.pictures import class_folders
from tests.processes import ROOT, Process, free_port

pytestmark = pytest.mark.slow


def test_a_served_run_classifies_uploads_and_refuses_bad_ones():
    photos = class_folders("photos")
    run = ray_ddp.fit("images", data=photos, image_size=16, max_steps=2, launcher="inline").path
    paths, _, _, scores = by_hand(run, photos)
    server = Process(ROOT / "examples/serve.py", run, "--port", port := free_port())
    server.wait_for("is ready at")

    def post(content):
        return requests.post(f"http://127.0.0.1:{port}/", content, timeout=60)

    with ThreadPoolExecutor(8) as pool:
        replies = [each.json() for each in pool.map(post, [Path(p).read_bytes() for p in paths])]
    classes = ray_ddp.load_run(run).info.classes
    assert [each["label"] for each in replies] == [classes[n] for n in scores.argmax(1)]
    confidences = scores.softmax(1).amax(1).tolist()
    assert [each["confidence"] for each in replies] == pytest.approx(confidences, abs=2e-4)
    assert (bad := post(b"no image")).status_code == 400 and "not an image" in bad.text
    assert post(bytes(21 << 20)).status_code == 413
    server.signal_group(signal.SIGINT)
    server.wait()
