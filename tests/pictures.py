"""Small sets of images for tests."""

from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"blé": (220, 200, 40), "cat": (200, 30, 30), "sky": (30, 60, 220)}


def picture(colour, seed, side=16):
    noise = np.random.default_rng(seed).integers(-25, 25, (side, side, 3))
    return Image.fromarray((noise + colour).clip(0, 255).astype(np.uint8))


def class_folders(root, each=5, classes=COLOURS, first_seed=0):
    for label, colour in classes.items():
        Path(root, label).mkdir(parents=True)
        for number in range(each):
            picture(colour, first_seed + number).save(Path(root, label, f"{number:03}.png"))
    return Path(root)
