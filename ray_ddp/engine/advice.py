"""Adds the fix to the errors that torch raises on a GPU, in half precision, or without memory."""

import contextlib
import re
from collections.abc import Iterator

import torch

from ray_ddp.utils.wording import SHARDING

OUT_OF_MEMORY = re.compile(r"CUDA (error|failure).*out of memory|_STATUS_ALLOC_FAILED", re.I)
OUT_OF_HOST_MEMORY = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory")
MIXED_DEVICES = re.compile(
    r"on the same device|Input type \(.*\) and weight type \(.*\) should be the same|"
    r"indices should be either on cpu or"
)
MIXED_TYPES = re.compile(r"(must|to) have the same dtype|expected scalar type|and bias type")
PREFIX = "Fix: "


@contextlib.contextmanager
def advised(micro_batch_size: int | None) -> Iterator[None]:
    """The error stays what it was, with a note. The size is None where no batch is in use yet."""
    try:
        yield
    except Exception as error:
        notes = getattr(error, "__notes__", ())
        if (fix := advice_for(error, micro_batch_size)) and not any(PREFIX in n for n in notes):
            error.add_note(PREFIX + fix)
        raise


def is_out_of_memory(error: BaseException) -> bool:
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or any(each.search(str(error)) for each in (OUT_OF_MEMORY, OUT_OF_HOST_MEMORY))


def advice_for(error: BaseException, micro_batch_size: int | None) -> str | None:
    text = str(error)
    if isinstance(error, torch.OutOfMemoryError) or OUT_OF_MEMORY.search(text):
        if micro_batch_size is None:
            return (
                "the model does not fit on this GPU. Look for other processes with nvidia-smi. "
                f"{SHARDING}"
            )
        others = f"--precision bf16 and --gpu-data-fraction 0 also free memory. {SHARDING}"
        if micro_batch_size == 1:
            return f"the GPU is out of memory even at --micro-batch-size 1. {others}"
        return (
            f"the GPU is out of memory at {micro_batch_size} samples a pass. Add "
            f"--micro-batch-size {-(-micro_batch_size // 2)}, which keeps the batch size. {others}"
        )
    if isinstance(error, MemoryError) or OUT_OF_HOST_MEMORY.search(text):
        lower = "" if micro_batch_size is None else " A lower --micro-batch-size needs less."
        return f"this process is out of memory.{lower} {SHARDING}"
    if "does not have a deterministic implementation" in text:
        return (
            "--deterministic and --reproducible allow only kernels that repeat, and torch has none "
            "for this operation on a GPU. Start a run without them, or replace that layer."
        )
    if "device-side assert" in text:
        return (
            "a kernel met a value out of range, most often a label beyond the model's classes or a "
            "token or index beyond its table. The traceback may show a later line: run with "
            "CUDA_LAUNCH_BLOCKING=1, or without --use-gpu, to see the right one."
        )
    if MIXED_DEVICES.search(text):
        return (
            "the model and the batch are on the GPU. Move what meets them there too, with "
            ".to(outputs.device), or .to(run.device) in a callback."
        )
    if MIXED_TYPES.search(text) and re.search("BFloat16|Half", text):
        return (
            "trainable weights in half precision are made float32, since small updates would round "
            "to nothing. Drop the casts to half precision, add --precision bf16 to compute in it, "
            "or add --precision native to train the weights in it too."
        )
    if "Attempting to unscale FP16 gradients" in text:
        return "--precision fp16 needs float32 parameters. Drop .half(), or use --precision bf16."
    return None
