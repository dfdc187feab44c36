"""Exports a saved run as ONNX or as a torch.export program, and checks it against PyTorch."""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from ray_ddp.errors import InputError, TrainingError
from ray_ddp.inference.saved import SavedRun
from ray_ddp.store.run import Document

METADATA = "ray_ddp.json"
CHECKED_BATCH_SIZES = (1, 2, 5)
TOLERANCE = 1e-3  # relative to the largest output
RESIZING = "Apply the EXIF rotation, scale (bilinear) to cover height x width, and crop the centre."

Runner = Callable[[Tensor], Tensor]


class WithNormalization(nn.Module):
    """Takes uint8 images."""

    mean: Tensor
    std: Tensor

    def __init__(self, run: SavedRun) -> None:
        super().__init__()
        self.model = run.model
        self.register_buffer("mean", torch.tensor(run.info.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(run.info.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.model((images.float() / 255 - self.mean) / self.std)


def export(run: SavedRun, kind: str) -> tuple[bytes, float]:
    """The file's content, and its largest difference from PyTorch's output."""
    if not run.info.input_shape:
        raise InputError(
            "export needs a model with one tensor as its input. For this one, call torch.export "
            "on ray_ddp.load_model(RUN)."
        )
    if kind == "onnx" and not all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript"))):
        raise InputError("--format onnx needs: pip install onnx onnxruntime onnxscript")
    normalize = run.normalize
    model = (WithNormalization(run) if normalize else run.model).eval()
    example = _example(run, 2)
    metadata = {
        "classes": run.info.classes,
        "input_shape": ["batch", *run.info.input_shape],
        "input_dtype": str(example.dtype).removeprefix("torch."),
        "normalization_included": {"mean": run.info.mean, "std": run.info.std}
        if normalize
        else None,
        "resizing": RESIZING if normalize else None,
    }
    try:
        with _quietly():
            content, runner = (_onnx if kind == "onnx" else _pt2)(model, example, metadata)
    except Exception as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise TrainingError(f"torch cannot export this model as {kind}: {cause}") from None
    largest = 0.0
    for size in CHECKED_BATCH_SIZES:
        inputs = _example(run, size)
        with torch.no_grad():
            expected = run.model(normalize(inputs) if normalize else inputs)
            if not isinstance(expected, Tensor):
                raise InputError("export needs a model that returns one tensor.")
            difference = (runner(inputs) - expected).abs().max().item()
        if not difference <= TOLERANCE * max(1, expected.abs().max().item()):
            raise TrainingError(
                f"the exported model differs from PyTorch's by {difference:.2g} at batch size "
                f"{size}, so nothing was written."
            )
        largest = max(largest, difference)
    return content, largest


def _example(run: SavedRun, size: int) -> Tensor:
    shape, generator = (size, *run.info.input_shape), torch.Generator().manual_seed(size)
    dtype = torch.uint8 if run.normalize else getattr(torch, run.info.input_dtype)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator, dtype=dtype)
    return torch.randint(256 if dtype == torch.uint8 else 2, shape, generator=generator).to(dtype)


def _pt2(model: nn.Module, example: Tensor, metadata: Document) -> tuple[bytes, Runner]:
    batch = ({0: torch.export.Dim.DYNAMIC},)
    file = io.BytesIO()
    program = torch.export.export(model, (example,), dynamic_shapes=batch)
    torch.export.save(program, file, extra_files={METADATA: json.dumps(metadata)})
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _onnx(model: nn.Module, example: Tensor, metadata: Document) -> tuple[bytes, Runner]:
    import onnxruntime

    program = torch.onnx.export(
        model, (example,), input_names=["input"], output_names=["output"],
        dynamic_shapes=({0: "batch"},), verbose=False,
    )  # fmt: skip
    assert program
    program.model.metadata_props.update({key: json.dumps(v) for key, v in metadata.items()})
    content = program.model_proto.SerializeToString()
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda inputs: torch.from_numpy(session.run(None, {"input": inputs.numpy()})[0])


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
