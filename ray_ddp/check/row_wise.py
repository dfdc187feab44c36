"""Finds the largest modules that give the same in parts, by trying each where it is called."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from ray_ddp.check.equivalence import Differs, failure_as_difference, spans_of
from ray_ddp.check.measures import differing_state, is_close, tensors_among
from ray_ddp.check.trial import Trial
from ray_ddp.data import nested
from ray_ddp.data.seeding import bookmark
from ray_ddp.engine import rows
from ray_ddp.engine.calls import Span, count_rows
from ray_ddp.engine.method import Axes, Signature
from ray_ddp.parallel.buffers import copies, put_back
from ray_ddp.parallel.patching import aliased, replaced_forwards, trainable_places
from ray_ddp.parallel.reducers.base import graph_of, is_reentrant
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch

Forward = Callable[..., Batch]


def row_wise_modules(trial: Trial, without: Collection[Tensor]) -> dict[str, list[Signature]]:
    """Returns by their names the modules with weights that can be split, and in which calls.

    None holds a parameter out of `without`.
    """
    search, trained = Search(trial), trial.subject.trained
    touched = set(without).union(*(each.touched for each in trial.whole.values()))
    forwards: dict[nn.Module, Forward] = {}
    with contextlib.suppress(Differs), failure_as_difference(), trial.experiment():
        for name, module in trained.named_modules():
            own = set(module.parameters())
            if (
                name
                and own
                and own.isdisjoint(touched)
                and not isinstance(module, torch.jit.ScriptModule)
            ):
                forwards[module] = functools.partial(search.call, name, module, module.forward)
        trial.draws.replay(0)
        batch = trial.read(0, trial.size)
        for phase, objective in trial.objectives.items():
            trial.draws.replay(trial.whole[phase].first_draw)
            with replaced_forwards(forwards), trial.subject.micro_batch() as run:
                run(objective, trained.model, nested.map_tensors(torch.clone, batch))
    found = {name: list(filter(None, calls.values())) for name, calls in search.verdicts.items()}
    return {name: signatures for name, signatures in found.items() if signatures}


class Search:
    """Tries modules' calls. Use it within an experiment of the trial."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._is_inside = trial, False
        self._alone = World.single(trial.subject.world.device)
        self._leaves: set[Tensor] = set()  # that the last pass has reached, beside its own
        # By module and by the kind of call. One call that is not row-wise rules out its kind.
        self.verdicts = collections.defaultdict[str, dict[tuple[str, ...], Signature | None]](dict)

    def call(
        self, name: str, module: nn.Module, forward: Forward, /, *args: Batch, **kwargs: Batch
    ) -> Batch:
        """Stands in for `forward`. The calls inside are tried only if this one is not row-wise."""
        if self._is_inside:
            return forward(*args, **kwargs)
        kind, signature, trial = tuple(rows.keys_of((args, kwargs))), None, self._trial
        self._is_inside = True
        try:
            if (before := self.verdicts[name].get(kind, ...)) is not None:
                tried = (
                    self.signature(module, forward, (args, kwargs), axes)
                    for axes in ways((args, kwargs), trial.subject.least_rows, trial.size)
                )
                signature = next(filter(None, tried), None)
                signature = self.verdicts[name][kind] = (
                    signature if before in (..., signature) else None
                )
            self._is_inside = signature is not None
            return forward(*args, **kwargs)
        finally:
            self._is_inside = False

    def signature(
        self, module: nn.Module, forward: Forward, call: Batch, axes: Axes
    ) -> Signature | None:
        """Returns where the outputs' rows lie, if the call gives the same in parts."""
        trial, snapshot, found = self._trial, self._trial.snapshot_of(module), None
        position, rewind = trial.draws.count, bookmark(trial.subject.world.device)
        spans = spans_of(count_rows(call, axes) or 0, trial.subject.least_rows)
        with contextlib.suppress(Differs), failure_as_difference(), snapshot.watching():
            whole = self._run(module, forward, call, axes, None)
            changes = trial.changes(snapshot)
            advancing = tensors_among(changes, module)
            snapshot.restore()
            rewind()
            at_start, parts = copies(module, advancing), []
            for span in spans:
                put_back(module, at_start, resize=False)
                trial.draws.replay(position, span)
                parts.append(rows.Part(span.slot, self._run(module, forward, call, axes, span)))
                if differing_state(changes, trial.changes(snapshot), trial.tolerance):
                    raise Differs("it changes state")
            outputs = _axes_between(whole, parts[0].tree)
            joined = rows.gather(parts, self._alone, "", outputs)
            if outputs and is_close(joined, rows.without_objects(whole), trial.tolerance):
                found = Signature(axes, outputs)
        snapshot.restore()
        rewind()
        trial.draws.replay(position)
        return found if trial.subject.all_find(found is not None) else None

    def _run(
        self, module: nn.Module, forward: Forward, call: Batch, axes: Axes, span: Span | None
    ) -> Batch:
        """Returns the outputs for these rows. Raises Differs if a gradient bypasses the cut."""
        leaves, ways = list[Tensor](), iter(axes.values())

        def cut(tensor: Tensor) -> Tensor:
            if (axis := next(ways)) is not None and span:
                tensor = tensor.narrow(axis, span.start, span.stop - span.start)
            leaves.append(tensor.detach().requires_grad_(tensor.requires_grad))
            return leaves[-1].clone()

        args, kwargs = nested.map_tensors(cut, call)
        is_sharded, aliases = self._trial.subject.strategy is not None, dict[Tensor, Tensor]()
        with aliased([] if is_sharded else trainable_places(module), aliases):
            outputs = forward(*args, **kwargs)
        tensors = [tensor for _, tensor in nested.tensors(outputs)]
        reached = {node.variable for node in graph_of(tensors) if hasattr(node, "variable")}
        # A leaf that each pass makes anew, as peft does for activation checkpoints, is no weight.
        others = set() if is_sharded else reached - {*leaves, *aliases.values()}
        if is_reentrant(tensors) or others & self._leaves:
            raise Differs("it uses weights that are not its own")
        self._leaves = others
        return nested.map_tensors(Tensor.detach, outputs)


def ways(call: Batch, least_rows: int, samples: int | None) -> Iterator[Axes]:
    """Yields where the rows may lie: on the first axis, or on the second as in a sequence.

    Only the number of `samples`, if that is known, is looked for beyond the first axis.
    """
    tensors = [tensor for _, tensor in nested.tensors(call)]
    keys, seen = rows.keys_of(call), list[Axes]()
    first = next((tensor.shape for tensor in tensors if tensor.ndim), torch.Size())
    for axis, count in enumerate(first[:2]):
        is_samples = samples in (None, count)
        if count < 2 * least_rows or (axis and not is_samples):
            continue
        tried = (axis, 0, 1) if is_samples else (axis,)
        for least_axes in (1, len(first)):  # a table of positions may be as long by chance
            found = [
                next(
                    (a for a in tried if t.ndim >= least_axes and t.shape[a : a + 1] == (count,)),
                    None,
                )
                for t in tensors
            ]
            if (axes := dict(zip(keys, found, strict=True))) not in seen:
                seen.append(axes)
                yield axes


def _axes_between(whole: Batch, part: Batch) -> dict[str, int | None]:
    """Returns for each output the axis that is shorter in a part."""
    pairs = zip(nested.tensors(whole), nested.tensors(part), strict=True)
    found = (
        next((axis for axis in range(one.ndim) if one.shape[axis] != other.shape[axis]), None)
        for (_, one), (_, other) in pairs
    )
    return dict(zip(rows.keys_of(whole), found, strict=True))
