"""Classify an image twice: with the run's PyTorch model, and with its ONNX export alone.

python -m ray_ddp.export runs/shapes --output shapes.onnx
python examples/use_result.py runs/shapes shapes.onnx data/shapes/ellipse/0.png
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image, ImageOps

import ray_ddp


def with_pytorch(run_folder: str, file: Path) -> str:
    run = ray_ddp.load_run(run_folder)
    (image,) = run.read_files([file])
    with torch.no_grad():
        return run.info.classes[run.model(image[None]).argmax()]


def with_onnx(model_file: str, file: Path) -> str:
    """What a server does. It needs neither torch nor ray_ddp."""
    session = onnxruntime.InferenceSession(model_file)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    _, _, height, width = metadata["input_shape"]
    image = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    pixels = np.asarray(ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR))
    (scores,) = session.run(None, {"input": pixels.transpose(2, 0, 1)[None]})
    return metadata["classes"][scores.argmax()]


if __name__ == "__main__":
    run_folder, model_file, image_file = sys.argv[1:]
    print("PyTorch:", with_pytorch(run_folder, Path(image_file)))
    print("ONNX:", with_onnx(model_file, Path(image_file)))
