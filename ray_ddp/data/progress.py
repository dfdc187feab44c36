"""Progress of slow data preparation: a bar on a terminal, plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.progress import track

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
LINE_SECONDS = 5


def with_progress(items: Iterable[Item], total: int, what: str) -> Iterator[Item]:
    if sys.stdout.isatty():
        yield from track(items, what, total=total, transient=True)
        return
    shown = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - shown > LINE_SECONDS:
            logger.info("%s: %s of %s", what, f"{done:,}", f"{total:,}")
            shown = time.monotonic()
