"""Fine-tune ResNet-18 on class folders. Without an argument, on shapes drawn for the purpose.

python examples/fine_tune_images.py [FOLDER]

The same without code: python -m ray_ddp.train --recipe images --data FOLDER --num-workers 2
"""

import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

import ray_ddp


def draw_shapes(folder: Path) -> Path:
    chance = random.Random(0)
    for shape in ("ellipse", "rectangle", "line"):
        (folder / shape).mkdir(parents=True, exist_ok=True)
        for number in range(50):
            image = Image.new("RGB", (48, 48), "white")
            box = [chance.randint(2, 14) for _ in "xy"] + [chance.randint(30, 46) for _ in "xy"]
            colour = tuple(chance.randint(0, 160) for _ in "rgb")
            getattr(ImageDraw.Draw(image), shape)(box, fill=colour, width=3)
            image.save(folder / shape / f"{number}.png")
    return folder


if __name__ == "__main__":
    if len(sys.argv) > 1:
        settings = {"data": sys.argv[1], "pretrained": True, "name": Path(sys.argv[1]).name}
    else:
        folder = draw_shapes(Path("data/shapes"))
        settings = {"data": folder, "image_size": 32, "epochs": 16, "name": "shapes"}
    result = ray_ddp.fit("images", model="resnet18", num_workers=2, **settings)
    print(f"{result.val_accuracy:.0%} of the held-out images are classified correctly.")
