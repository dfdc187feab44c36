"""Notices a change to a tensor of which a layer holds only a copy on the GPU."""

from collections.abc import Mapping

from torch import Tensor

from ray_ddp.errors import InputError
from ray_ddp.loop.run import BuiltInCallback, Run
from ray_ddp.utils.checksum import checksum


class StaleBufferCheck(BuiltInCallback):
    """On the CPU, such as class weights given to a loss are the layer's buffer itself."""

    def __init__(self, originals: Mapping[str, Tensor]) -> None:
        self._marks = {name: (each, checksum([each])) for name, each in originals.items()}

    def before_evaluation(self, run: Run) -> None:
        for name, (original, mark) in self._marks.items():
            if checksum([original]) != mark:
                raise InputError(
                    f"the tensor that {name} was made from has changed, but the GPU has a copy, so "
                    f"this run has missed that. Change {name} itself, and start a new run."
                )
