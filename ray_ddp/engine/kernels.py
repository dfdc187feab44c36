"""Which kernels a run may use: oneDNN's products, TF32, and those that cuDNN finds by timing."""

import contextlib
from collections.abc import Iterator

import torch

from ray_ddp.data import nested
from ray_ddp.recipe import Batch
from ray_ddp.utils import onednn
from ray_ddp.utils.device import accelerator, is_gpu
from ray_ddp.utils.torch_settings import get_torch_settings, set_torch_settings

MAX_TUNED_SHAPES = 8


def precision_on(device: torch.device, precision: str) -> str:
    """Returns what --precision stands for on that device."""
    if precision != "mixed":
        return precision
    return "bf16" if is_gpu(device) and accelerator().has_bf16(device) else "auto"


@contextlib.contextmanager
def kernels_for(device: torch.device, precision: str, autotune: bool = False) -> Iterator[None]:
    """Sets torch's switches for the block. Only "fp32" and "tf32" touch those of TF32."""
    if not is_gpu(device):
        was_enabled = onednn.is_enabled()
        onednn.set_enabled(onednn.outruns_mkl())
        try:
            yield
        finally:
            onednn.set_enabled(was_enabled)
        return
    before, backends = get_torch_settings(), torch.backends
    if precision in ("fp32", "tf32"):
        # Through torch's older and newer switches both, since it raises where they disagree.
        is_tf32 = precision == "tf32"
        torch.set_float32_matmul_precision("high" if is_tf32 else "highest")
        backends.cudnn.allow_tf32 = is_tf32
        newer = ("cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision")
        set_torch_settings(dict.fromkeys(newer, "tf32" if is_tf32 else "ieee"))
    is_exact = backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    backends.cudnn.benchmark = autotune and not is_exact
    try:
        yield
    finally:
        set_torch_settings(before)


class Shapes:
    """Follows cuDNN's autotuning, which tries its algorithms anew for each shape of batch.

    Those trials can take gigabytes, so such a pass does not count for the peak memory. When
    batches keep changing shape, autotuning is turned off.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, is_gpu(device)
        self._seen: set[tuple[torch.Size, ...]] = set()

    def see(self, batch: Batch) -> None:
        """Call before each pass."""
        if not self._on_gpu:
            return
        tunes = False
        if torch.backends.cudnn.benchmark:
            shapes = tuple(tensor.shape for _, tensor in nested.tensors(batch))
            if shapes not in self._seen:
                self._seen.add(shapes)
                torch.backends.cudnn.benchmark = tunes = len(self._seen) <= MAX_TUNED_SHAPES
        accelerator().count_memory(self._device, not tunes)
