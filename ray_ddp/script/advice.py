"""The notes that a script's run shows, each once, such as what would make it faster."""

import logging

from torch import Tensor

from ray_ddp.check.ladder import is_power_of_four
from ray_ddp.parallel.world import World
from ray_ddp.script.shared_loader import Sharing
from ray_ddp.script.splitting import ModuleSplitter

logger = logging.getLogger(__name__)


class Advice:
    def __init__(self, world: World, splitter: ModuleSplitter, sharing: Sharing) -> None:
        self._world, self._splitter, self._sharing = world, splitter, sharing
        self.versions: dict[Tensor, int] = {}  # of the weights, before this launch's steps
        self._has_noted: set[str] = set()

    def note(self, text: str) -> None:
        if self._world.rank == 0 and text not in self._has_noted:
            self._has_noted.add(text)
            logger.info("%s", text)

    def after_step(self, taken: int) -> None:
        """`taken` counts this launch's steps."""
        splitter, sharing = self._splitter, self._sharing
        if splitter.is_large or (sharing.is_large and sharing.keeps_rows is None):
            what = "outputs" if splitter.is_large else "samples"
            self.note(
                f"Note: each worker gathers the whole batch's {what}, which are large. "
                "run.backward(function, batch) gives the same gradient without that."
            )
        if taken > 1 and is_power_of_four(taken) and self._world.size > 1:
            self._note_share()

    def _note_share(self) -> None:
        sizes = {p: p.numel() for p, version in self.versions.items() if p._version != version}
        split = {p for module in self._splitter.split for p in module.parameters()} & sizes.keys()
        if sizes and (share := sum(map(sizes.__getitem__, split)) / sum(sizes.values())) < 0.5:
            self.note(
                f"Note: the calls that are split hold {share:.0%} of the trained weights. "
                "Every worker computes the rest, which is exact and no faster."
            )
