"""--sync-batchnorm. torch's converter would drop a layer's hooks, and a subclass's own forward."""

import sys

from torch import nn

from ray_ddp.errors import InputError

BatchNorm = nn.modules.batchnorm._BatchNorm
TORCHS_OWN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def synchronize_batch_norms(model: nn.Module) -> None:
    """Makes each BatchNorm a SyncBatchNorm in place, so all else about it stays.

    Raises InputError for a layer whose own forward would be lost.
    """
    for name, layer in model.named_modules():
        if isinstance(layer, BatchNorm) and not isinstance(layer, nn.SyncBatchNorm):
            layer.__class__ = _counterpart(name, type(layer))
            layer.process_group = None  # type: ignore[assignment]


def _counterpart(name: str, kind: type[BatchNorm]) -> type[nn.SyncBatchNorm]:
    if kind in TORCHS_OWN:
        return nn.SyncBatchNorm
    if kind.forward is BatchNorm.forward:
        return type(f"Sync{kind.__name__}", (kind, nn.SyncBatchNorm), {})
    timm = sys.modules.get("timm.layers")
    if timm and kind is timm.BatchNormAct2d:
        return timm.SyncBatchNormAct
    raise InputError(
        f"--sync-batchnorm cannot convert {name or 'the model'}, a {kind.__name__} with a forward "
        "of its own. Derive it from nn.SyncBatchNorm, or drop the flag."
    )
