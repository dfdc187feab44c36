"""Images of more than 8 bits, and their one scale."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ray_ddp
from ray_ddp import InputError, read_images
from ray_ddp.data.images import decode
from ray_ddp.data.images.scale import PixelRange
from tests.processes import Process

RAMP = np.arange(256).reshape(16, 16)


def deep_set(root, change, suffix=".tif"):
    """A ramp of all 256 tones in one class, and its darker half in the other."""
    for label, tones in (("bright", RAMP), ("dark", RAMP // 2)):
        Path(root, label).mkdir(parents=True)
        for name, each in (("a", tones), ("b", tones[::-1])):
            Image.fromarray(change(each)).save(Path(root, label, name + suffix))
    return root


def assert_ramps(path, **more):
    pixels = read_images(path, 16, **more)[0].inputs[::2]
    assert np.array_equal(pixels[:, 1], [RAMP, RAMP // 2])


@pytest.mark.parametrize(
    "change",
    [
        lambda tones: np.float32(tones / 255),
        lambda tones: np.float32(np.where(tones == 255, 1.02, tones / 255)),
        lambda tones: np.float32(np.where(tones == 0, np.nan, tones / 255)),
        lambda tones: np.float32(tones / 127.5 - 1),
        np.float32,
        np.int32,
        lambda tones: np.uint16(tones * 257),
    ],
)
def test_a_usual_scale_is_found_for_the_whole_set_and_stated(change, notes):
    assert_ramps(deep_set("set", change))
    assert "reading 4 images of more than 8 bits with --pixel-range" in notes[0]


@pytest.mark.parametrize(
    ("dtype", "black", "white", "suffix"),
    [(np.float32, 0, 4000, ".tif"), (np.int32, 0, 1e6, ".tif"), (np.uint16, 0, 4095, ".png"),
     (np.int32, -1000, 3000, ".tif")],
)  # fmt: skip
def test_any_other_scale_is_asked_for(dtype, black, white, suffix):
    def change(tones):
        return dtype(black + tones * (white - black) / 255)

    deep_set("set", change, suffix)
    np.savez("set.npz", x=change(np.stack([RAMP, RAMP, RAMP // 2, RAMP // 2])), y=[0, 0, 1, 1])
    for path in ("set", "set.npz"):
        with pytest.raises(InputError, match="cannot tell black and white") as raised:
            read_images(path, 16)
        assert_ramps(path, pixel_range=str(raised.value).split("--pixel-range=")[1].split()[0])


def test_sixteen_bit_colour_keeps_its_low_bits():
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    tones = np.stack([RAMP, RAMP.T, 255 - RAMP], axis=-1)
    rows = b"".join(b"\0" + row.tobytes() for row in (tones * 16).astype(">u2"))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    Path("deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + body)
    assert "0 to 4080" in decode.decode_file(Path("deep.png"), (3, 16, 16))
    pixels = decode.decode_file(Path("deep.png"), (3, 16, 16), PixelRange(0, 4080))
    assert np.array_equal(pixels, tones.transpose(2, 0, 1))


def test_images_on_two_scales_are_named():
    deep_set("set", np.float32)
    Image.fromarray(np.float32(RAMP / 255)).save("set/dark/odd.tif")
    with pytest.raises(InputError, match=r"0 to 255, but .*odd.tif only from 0 to 1"):
        read_images("set", 16)


@pytest.mark.parametrize(
    ("given", "message"),
    [("0,1", "turn white"), ((0, 1e6), "turn black"), ("4095", "such as"), ("1,0", "lower first")],
)
def test_a_wrong_range_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        read_images(deep_set("set", np.float32), 16, pixel_range=given)


def test_another_range_is_not_served_from_the_cache(notes):
    assert_ramps(deep_set("set", np.float32))
    pixels = read_images("set", 16, pixel_range=(0, 85))[0].inputs
    assert np.array_equal(pixels[0, 0], np.minimum(3 * RAMP, 255))
    assert "clips 4 images" in notes[-1]


def test_new_files_are_read_on_the_runs_scale():
    deep_set("set", lambda tones: np.uint16(tones * 16), ".png")
    Path("set/dark").rename("set/da\x1b[2Jrk")
    settings = {"image_size": 16, "launcher": "inline", "max_steps": 1, "pixel_range": "0,4080"}
    run = ray_ddp.fit("images", data="set", **settings)
    saved = ray_ddp.load_run(run)
    Image.fromarray(np.uint16(RAMP // 2 * 16)).save("new\x1b[2J.png")
    Image.fromarray(np.float32(RAMP / 255)).save("other.tif")
    new, other = saved.read_files(["new\x1b[2J.png", "other.tif"])
    assert new.equal(saved.normalize(torch.tensor(RAMP // 2, dtype=torch.uint8).expand(3, 16, 16)))
    assert "turn black" in other
    (restated,) = saved.with_pixel_range("0,1").read_files(["other.tif"])
    assert restated.equal(saved.normalize(torch.tensor(RAMP, dtype=torch.uint8).expand(3, 16, 16)))

    predicted = Process("ray_ddp.predict", run.path, "new\x1b[2J.png", "other.tif").wait(2)
    assert "new\\x1b[2J.png," in predicted
    assert "other.tif: its values, 0 to 1, turn black" in predicted
    scored = Process("ray_ddp.evaluate", run.path, "--data", "set", "--split", "all").wait()
    assert "4 samples" in scored
    assert "\x1b" not in predicted + scored
