"""Notices when a recipe's `model` gives other frozen weights than it gave when the run began.

The run's own copy replaces them either way, so where a difference proves nothing the run goes on.
"""

import logging
import platform
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import TypedDict

import torch
from torch import Tensor, nn

from ray_ddp.checkpoint.frozen import frozen_tensors
from ray_ddp.data.seeding import preserved_generators
from ray_ddp.errors import InputError
from ray_ddp.recipe import DataInfo
from ray_ddp.utils.reachable import array_sizes
from ray_ddp.utils.snapshot import unchanged
from ray_ddp.utils.wording import some_of

logger = logging.getLogger(__name__)

ROUNDING = 2e-5  # of a tensor's norm: what another processor or thread count may change
ROW, ROWS_AT_ONCE = 4096, 64


class Origin(TypedDict):
    """`frozen` of config.json."""

    drawn_with: list[str]  # all that decides what a seed draws
    tensors: dict[str, list[float]]  # name -> its norm, and two projections


@dataclass
class Built:
    """What one call of the recipe's `model` gave."""

    model: nn.Module
    function: Callable[..., nn.Module]
    read_restoring: bool
    again: Callable[[bool], nn.Module]  # calls it once more; if True, with another seed
    anew: Callable[[], nn.Module]  # calls it as for a new run, which fetches pretrained weights
    widened: torch.dtype | None  # the type that it gave, if the model was then made float32

    def frozen_sources(self) -> Iterator[Mapping[str, object]]:
        """Yields the weights from which lost frozen ones may be had again."""
        yield self.model.state_dict(keep_vars=True)  # in which tied weights are one
        if self.read_restoring:
            with preserved_generators():
                weights = self.anew().state_dict(keep_vars=True)
            yield weights


class WatchedInfo(DataInfo):
    """Turns into a plain DataInfo once its `restoring` is read or copied."""

    @classmethod
    def of(cls, info: DataInfo) -> "WatchedInfo":
        return cls(**{field.name: getattr(info, field.name) for field in fields(info)})

    def __getattribute__(self, name: str) -> object:
        if name in ("restoring", "__dict__", "__reduce_ex__"):
            stop_watching(self)
        return object.__getattribute__(self, name)


def stop_watching(info: DataInfo) -> bool:
    """Tells whether `restoring` has been read."""
    was_read = type(info) is DataInfo
    object.__setattr__(info, "__class__", DataInfo)
    return was_read


def origin_of(model: nn.Module) -> Origin | None:
    """Describes a model's frozen weights, unless they are few. Call it as `model` made them."""
    if not (tensors := frozen_tensors(model)):
        return None
    distinct = {id(each): each for each in tensors.values()}
    sketches = {key: sketch(each) for key, each in distinct.items()}
    named = {name: sketches[id(each)] for name, each in tensors.items()}
    return {"drawn_with": drawn_with(model), "tensors": named}


def refuse_other_origin(where: str, first: Origin | None, built: Built, now: Origin | None) -> None:
    """Raises InputError if `model` now gives other frozen weights, and the same ones each time.

    `now` is `origin_of` its model. Only a difference makes this call `model` again.
    """
    if not first or not now or built.read_restoring:
        return
    state = built.model.state_dict()
    differing = [
        name
        for name, numbers in now["tensors"].items()
        if name in first["tensors"]
        and not is_near(first["tensors"][name], numbers, state[name].dtype)
    ]
    if not differing:
        return
    # What was made before the call, as at import, was made without the run's seed.
    held = array_sizes(built.function)
    if changed := [name for name in differing if state[name].numel() not in held]:
        # Other libraries draw other numbers, so then nothing that follows the seed counts.
        with preserved_generators(), unchanged(built.function, tensors=False):
            second = built.again(first["drawn_with"] != now["drawn_with"]).state_dict()
        changed = [
            name
            for name in changed
            if name in second
            and second[name].data_ptr() != state[name].data_ptr()  # as from a cache
            and is_near(now["tensors"][name], sketch(second[name]), state[name].dtype)
        ]
    if changed:
        raise InputError(
            f"the frozen weights that the recipe's model() gives have changed since {where} began "
            f"({some_of(changed)}), as when a base model's files are replaced. The run was left as "
            "it is. Put the first ones back, or train under another --name. To go on with the "
            "run's own copy of them, have model() read info.restoring."
        )
    logger.warning(
        "Note: model() now gives other frozen weights (%s), which may be random ones. Those "
        "that the run has saved are used.",
        some_of(differing),
    )


def drawn_with(model: nn.Module) -> list[str]:
    """Returns all that decides which weights a seed draws."""
    packages = {"torch", *(type(layer).__module__.partition(".")[0] for layer in model.modules())}
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in packages}
    devices = {parameter.device.type for parameter in model.parameters()}
    libraries = [f"{name} {version}" for name, version in sorted(versions.items()) if version]
    return [*libraries, platform.machine(), *sorted(devices)]


def is_near(one: list[float], other: list[float], dtype: torch.dtype) -> bool:
    """Tells whether two sketches differ by no more than rounding."""
    # In half precision, a few numbers that lie between two others round the other way.
    coarse = torch.finfo(dtype).eps / 4 if dtype.is_floating_point else 0
    allowed = max(ROUNDING, coarse) * one[0]
    return all(abs(a - b) <= allowed for a, b in zip(one, other, strict=True))


def sketch(tensor: Tensor) -> list[float]:
    """Returns numbers that rounding hardly moves, which a checksum is not. It must never change."""
    tensor = tensor.detach().cpu()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()
    across, total = _factors(0, ROW), torch.zeros(3, dtype=torch.float64, device="cpu")
    for number, piece in enumerate(flat.split(ROW * ROWS_AT_ONCE)):
        wide = piece.to(torch.float64, copy=True).nan_to_num_(0, 0, 0)
        rows = nn.functional.pad(wide, (0, -len(wide) % ROW)).view(-1, ROW)
        total[0] += wide.dot(wide)
        total[1:] += (rows @ across * _factors(ROW + number * ROWS_AT_ONCE, len(rows))).sum(0)
    total[0] = total[0].sqrt()
    return total.nan_to_num(0, 0, 0).tolist()


def _factors(start: int, count: int) -> Tensor:
    """Returns two columns of irregular numbers between 0.5 and 1.5, of either sign."""
    places = torch.arange(2 * start, 2 * (start + count), device="cpu").view(-1, 2)
    spread = (places * places % 1_000_003 * 618_041 % 1_000_003).double() / 500_001.5 - 1
    return spread + 0.5 * spread.sign()
