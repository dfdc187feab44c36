"""--sync-batchnorm. torch's converter would drop a layer's hooks, and a subclass's own forward."""

import sys

from torch import nn

from ray_ddp.errors import InputError

BatchNorm = nn.modules.batchnorm._BatchNorm


# They stay instances of their old classes, by which a callback finds the layers to freeze.
class SyncBatchNorm1d(nn.BatchNorm1d, nn.SyncBatchNorm): ...


class SyncBatchNorm2d(nn.BatchNorm2d, nn.SyncBatchNorm): ...


class SyncBatchNorm3d(nn.BatchNorm3d, nn.SyncBatchNorm): ...


TORCHS_OWN = {
    kind.__bases__[0]: kind for kind in (SyncBatchNorm1d, SyncBatchNorm2d, SyncBatchNorm3d)
}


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
        return TORCHS_OWN[kind]
    if kind.forward is BatchNorm.forward:
        return type(f"Sync{kind.__name__}", (kind, nn.SyncBatchNorm), {})
    timm = sys.modules.get("timm.layers")
    if timm and kind is timm.BatchNormAct2d:
        return type("SyncBatchNormAct2d", (timm.SyncBatchNormAct, kind), {})
    raise InputError(
        f"--sync-batchnorm cannot convert {name or 'the model'}, a {kind.__name__} with a forward "
        "of its own. Derive it from nn.SyncBatchNorm, or drop the flag."
    )
