"""Finds where the samples lie in a model's outputs, so that those of a whole set can be joined."""

from collections.abc import Callable

from ray_ddp.check.samples import Samples
from ray_ddp.data import nested
from ray_ddp.engine.objective import StepOutput
from ray_ddp.recipe import Batch


def layout_of(run: Callable[[Batch], StepOutput], samples: Samples, least: int) -> nested.Layout:
    """Returns the layout of (outputs, targets), from two parts of unequal sizes and their whole."""
    sizes = [least, least + 1]
    read = samples.draw(sum(sizes))

    def pair(start: int, stop: int) -> Batch:
        samples.seed()
        output = run(read(start, stop))
        return nested.to_cpu((output.outputs, output.targets))

    parts = [pair(0, least), pair(least, sum(sizes))]
    layout = dict(nested.layout_of(parts, sizes))
    if any(tensor.shape[:1] != (least,) for _, tensor in nested.tensors(parts[0])):
        layout |= nested.blocks_in(pair(0, sum(sizes)), parts, sizes)
    return layout
