"""Which values mean black and white in images of more than 8 bits: one scale for a whole set."""

import logging
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ray_ddp.errors import InputError
from ray_ddp.utils.wording import count, escaped

logger = logging.getLogger(__name__)

OVERSHOOT = 0.05  # of a scale's width: resampling leaves values a little outside
DIM = 1 / 8  # of a scale: 12 or 13 bits stored in 16 stay below it
BLACK = 1 / 200  # of a scale: at most 1 of the 255 tones
SAMPLED_PIXELS = 10_000


class PixelRange(NamedTuple):
    """The values that become 0 and 255."""

    black: float
    white: float

    def __str__(self) -> str:
        return f"{self.black:g},{self.white:g}"

    def share(self, value: float) -> float:
        """Returns 0 for black and 1 for white."""
        return (value - self.black) / (self.white - self.black)

    def holds(self, extent: "Extent") -> bool:
        return self.share(extent.low) >= -OVERSHOOT and self.share(extent.high) <= 1 + OVERSHOOT

    def to_uint8(self, values: np.ndarray) -> np.ndarray:
        """Values outside the range are clipped, and NaN becomes black."""
        with np.errstate(over="ignore", invalid="ignore"):
            tones = np.rint((values - self.black) * (255 / (self.white - self.black)))
        return np.nan_to_num(tones.clip(0, 255)).astype(np.uint8)


class Extent(NamedTuple):
    """The finite values of one image."""

    low: float
    decile: float  # nine tenths of the pixels are at least this
    high: float

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"


SIXTEEN_BITS = PixelRange(0.0, 65535.0)
USUAL = (PixelRange(0.0, 1.0), PixelRange(-1.0, 1.0), PixelRange(0.0, 255.0), SIXTEEN_BITS)

GivenRange = str | Sequence[float] | None


def parse_range(given: GivenRange) -> PixelRange | None:
    """Takes "BLACK,WHITE" or a pair of numbers. None and empty values state no range."""
    if given is None or (isinstance(given, str | tuple) and not given):
        return None
    try:
        parts = re.split("[,:]", given.strip("()[] ")) if isinstance(given, str) else given
        black, white = map(float, parts)
    except (TypeError, ValueError):
        black = white = math.nan
    if not -math.inf < black < white < math.inf:
        raise InputError(
            "--pixel-range must be the values of black and white, the lower first, such as "
            f"0,4095 or -1,1; not {given!r}."
        )
    return PixelRange(black, white)


def extent_of(values: np.ndarray) -> Extent:
    finite = values[np.isfinite(values)]
    if not finite.size:
        return Extent(0.0, 0.0, 0.0)
    sample = np.sort(finite[:: 1 + finite.size // SAMPLED_PIXELS])
    return Extent(float(finite.min()), float(sample[sample.size // 10]), float(finite.max()))


def usual_range(extents: Mapping[Path, Extent]) -> PixelRange | str:
    """Returns the usual scale that the images fit and fill, or why there is none."""
    varied = {path: each for path, each in extents.items() if each.low < each.high}
    low, high = min(e.low for e in extents.values()), max(e.high for e in extents.values())
    whole = Extent(low, low, high)
    # Below zero only by overshoot: -1000..3000 is within 5% of 16 bits, but is not on that scale.
    signed = low < -OVERSHOOT * high
    scale = next((s for s in USUAL if s.holds(whole) and (s.black < 0 or not signed)), None)
    values = f"values from {whole}"
    if scale is None:
        return f"{values}, which is no usual scale. Pass --pixel-range={low:g},{high:g} or similar"
    if not varied:
        return scale
    if statistics.median(each.reach for each in varied.values()) < DIM * scale.white:
        return (
            f"{values}, and would be nearly black on the scale {scale}. Pass --pixel-range="
            f"{low:g},{high:g} or similar, or {scale} to keep that"
        )
    darkest = min(varied, key=lambda path: varied[path].reach)
    if scale.white > 1 and varied[darkest].reach <= BLACK * scale.white:
        return (
            f"{values}, but {escaped(darkest)} only from {varied[darkest]}. Save them all on one "
            f"scale, or pass --pixel-range={scale} if they are"
        )
    return scale


def misfit(extent: Extent, scale: PixelRange) -> str | None:
    """Says how the scale blanks out an image that is not blank, or returns None."""
    black, white = scale.share(extent.high) <= BLACK, extent.decile > scale.white
    if extent.low == extent.high or not (black or white):
        return None
    return f"its values, {extent}, turn {'black' if black else 'white'} with --pixel-range={scale}"


def warn_of_losses(extents: Mapping[Path, Extent], scale: PixelRange) -> None:
    """Counts the images that the scale clips, and those that it leaves dim."""
    clipped = [path for path, each in extents.items() if not scale.holds(each)]
    dim = [path for path, e in extents.items() if e.low < e.high and scale.share(e.high) < DIM]
    for paths, loss in ((clipped, "clips"), (dim, "leaves nearly black")):
        if paths:
            logger.warning(
                "Note: --pixel-range=%s %s %s, such as %s (%s).",
                scale, loss, count(len(paths), "image"), escaped(paths[0]), extents[paths[0]],
            )  # fmt: skip


def settle_range(extents: Mapping[Path, Extent], given: PixelRange | None) -> PixelRange | None:
    """Returns the one scale of a set, from the extents of its images of more than 8 bits.

    Raises:
        InputError: If none is given and none is evident, or the given one blanks most images.
    """
    if not extents:
        return given
    images = f"{count(len(extents), 'image')} of more than 8 bits"
    scale = given or usual_range(extents)
    if isinstance(scale, str):
        raise InputError(f"cannot tell black and white in {images}: they have {scale}.")
    lost = {path: why for path, each in extents.items() if given and (why := misfit(each, scale))}
    if 2 * len(lost) > len(extents):
        path, why = next(iter(lost.items()))
        raise InputError(
            f"{len(lost):,} of {images} are on another scale, such as {escaped(path)}: {why}. "
            "Pass their own --pixel-range."
        )
    if not given:
        logger.info("Note: reading %s with --pixel-range=%s.", images, scale)
    warn_of_losses(extents, scale)
    return scale
