"""Norm layers' running statistics, as one process would leave them after the same micro-batches."""

import contextlib
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ray_ddp.parallel.buffers import NormLayer
from ray_ddp.parallel.world import World


class RunningStatistics:
    """Records what each micro-batch does to the statistics, and applies all of that in slot order.

    Each pass starts from the step's own statistics, so its record is the same on any rank. Every
    rank must call `begin` and `fold` around each batch. If forward `sets_momentum`, each call of a
    layer is watched for it.
    """

    def __init__(
        self,
        layers: list[NormLayer],
        world: World,
        sets_momentum: bool = False,
        same_bits: bool = False,
    ) -> None:
        """With `same_bits` on any number of ranks, the traffic grows with the micro-batches."""
        self._sets_momentum, self._watching = sets_momentum, contextlib.ExitStack()
        self._candidates, self._world, self._same_bits = layers, world, same_bits
        self._inside: dict[nn.Module, RunningStatistics] = {}
        self._held: list[Tensor] = []
        self._momenta: list[float | None] = []
        self._lay_out()

    def of(self, module: nn.Module) -> "RunningStatistics":
        """Returns the same for the layers inside a module."""
        if self._candidates and module not in self._inside:
            inside = set(module.modules())
            layers = [layer for layer in self._candidates if layer in inside]
            settings = self._world, self._sets_momentum, self._same_bits
            self._inside[module] = RunningStatistics(layers, *settings)
        return self._inside.get(module, self)

    def begin(self, slots: int) -> None:
        """Starts a batch of that many micro-batches, over all ranks."""
        if list(map(id, _tensors(self._candidates))) != list(map(id, self._held)):
            self._lay_out()
        if self._held:
            self._copy(self._start_views, self._data)
            self._passes = self._start.new_zeros(slots, len(self._layers))
            self._moves: dict[int, Tensor] = {}
            if self._sets_momentum:
                self._watching.close()
                self._used = self._watching.enter_context(momenta_used(self._layers))
                self._lost = self._start.new_zeros(slots, len(self._layers))

    def record(self, slot: int | None) -> None:
        """Call after a micro-batch's backward pass, which may have run its layers again.

        A dummy pass has no slot, and is only undone.
        """
        if not self._held:
            return
        if slot is not None:
            self._copy(self._now_views, self._data)
            self._moves[slot], passes = (self._now - self._start).tensor_split([self._width])
            self._passes[slot] = passes
            for number, layer in self._uncounted:
                self._passes[slot, number] = layer.training
        if self._sets_momentum:
            kept = [math.prod(1 - (m or 0) for m in each) for each in self._used.values()]
            if slot is not None:
                self._lost[slot] = 1 - self._lost.new_tensor(kept)
            for each in self._used.values():
                each.clear()
        self._copy(self._data, self._start_views)

    def fold(self) -> None:
        """Leaves every rank with the statistics after the whole batch."""
        if not self._held:
            return
        passes = self._world.all_reduce(self._passes)
        before, total = self._start[self._width :], passes.sum(0)
        momenta = [layer.momentum for layer in self._layers]
        if momenta != self._momenta:  # on a GPU, making a tensor waits for the device
            self._momenta = momenta
            self._kept = before.new_tensor([1 - (each or 0) for each in momenta])
            self._is_cumulative = before.new_tensor([each is None for each in momenta]).bool()
        # Later passes fade a move by the momentum. Without one, all passes count alike.
        shares = self._kept ** (total - passes.cumsum(0))
        if self._sets_momentum:
            self._watching.close()
            later = 1 - self._world.all_reduce(self._lost)[1:]
            shares = torch.cat([later.flip(0).cumprod(0).flip(0), torch.ones_like(shares[:1])])
        if None in momenta:
            alike = (before + passes) / (before + total).clamp(min=1)
            shares = alike.where(self._is_cumulative, shares)
        for number, _ in self._uncounted:
            total[number] = 0
        moves = self._start.new_zeros(len(passes) if self._same_bits else 1, self._width)
        for slot, move in self._moves.items():
            moves[slot % len(moves)] += move * shares[slot].index_select(0, self._layer_of)
        moved = self._world.all_reduce(moves).sum(0)
        torch.add(self._start, torch.cat([moved, total]), out=self._now)
        self._copy(self._data, self._now_views)

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """Type by type, since a GPU copies a mixed list one tensor at a time."""
        for group in self._by_type:
            torch._foreach_copy_([targets[n] for n in group], [sources[n] for n in group])

    def _lay_out(self) -> None:
        """One row holds all means and variances, then each layer's count of passes."""
        self._layers = [layer for layer in self._candidates if layer.running_mean is not None]
        self._held, device = _tensors(self._layers), self._world.device
        self._data = [tensor.data for tensor in self._held]
        types = dict.fromkeys(tensor.dtype for tensor in self._held)
        self._by_type = [[n for n, t in enumerate(self._held) if t.dtype == d] for d in types]
        sizes = [tensor.numel() for tensor in self._held]
        self._width = sum(sizes) - len(self._layers)
        self._start, self._now = torch.zeros(2, sum(sizes), dtype=torch.float64, device=device)
        self._start_views, self._now_views = (
            [piece.view(t.shape) for piece, t in zip(row.split(sizes), self._held, strict=True)]
            for row in (self._start, self._now)
        )
        owners = [n // 2 for n in range(2 * len(self._layers)) for _ in range(sizes[n])]
        self._layer_of = torch.tensor(owners, dtype=torch.long, device=device)
        self._uncounted = [
            (number, layer)
            for number, layer in enumerate(self._layers)
            if isinstance(layer, nn.modules.instancenorm._InstanceNorm)
        ]
        self._momenta = []


def tracking_layers(model: nn.Module) -> list[NormLayer]:
    """Returns the norm layers that keep running statistics."""
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, NormLayer)
        and layer.running_mean is not None
        and layer.num_batches_tracked is not None
    ]


def statistics_in(module: nn.Module) -> list[str]:
    """Returns the names of the norm layers' buffers."""
    return [
        name
        for prefix, layer in module.named_modules()
        if isinstance(layer, NormLayer)
        for name, _ in layer.named_buffers(prefix, recurse=False)
    ]


@contextlib.contextmanager
def momenta_used(layers: Iterable[NormLayer]) -> Iterator[dict[nn.Module, list[float | None]]]:
    """Fills the dict with each layer's momentum at each of its calls in training mode."""
    used: dict[nn.Module, list[float | None]] = {layer: [] for layer in layers}

    def note(layer: NormLayer, _inputs: object) -> None:
        if layer.training and layer.track_running_stats and layer in used:  # and is no copy
            used[layer].append(layer.momentum)

    with contextlib.ExitStack() as hooks:
        for layer in used:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        yield used


def _tensors(layers: list[NormLayer]) -> list[Tensor]:
    moments = [t for layer in layers for t in (layer.running_mean, layer.running_var)]
    counts = [layer.num_batches_tracked for layer in layers if layer.running_mean is not None]
    return [tensor for tensor in (*moments, *counts) if tensor is not None]
