"""Takes back a step or an evaluation that was cut short, so that the state can still be saved."""

import contextlib
import copy
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias, TypeGuard

import torch
from torch import Tensor, nn

from ray_ddp.callback import Stateful
from ray_ddp.engine.engine import Engine
from ray_ddp.engine.tracking.nodes import cloned, cost_of
from ray_ddp.engine.tracking.undo import Snapshot, Watch
from ray_ddp.loop.callbacks.users import UsersCallbacks
from ray_ddp.loop.run import Run
from ray_ddp.loop.tracking import optimizers_in
from ray_ddp.parallel.dtensors import is_dtensor, local
from ray_ddp.utils.snapshot import overwrite

FREE_BYTES = 1 << 20  # a copy of this size is always made
MAX_BYTES = 512 << 20
BYTES_PER_STEP_SECOND = 50e6  # 1% of a step, at 5 GB/s
MEASURE_EVERY = 100  # steps, for a callback's state that was too large

Container: TypeAlias = dict | list


class Rollback:
    """`begin` notes what the work to come may change, and `commit` says that it is finished.

    Up to its update an ordinary step changes little, and that is always copied. The weights and
    the optimizers are copied only if a step can fail after changing them, and within the limits
    above. Work that may have changed what was not copied cannot be taken back. `written` names
    the tensors that forward is known to change.
    """

    def __init__(
        self,
        run: Run,
        engine: Engine,
        users: UsersCallbacks,
        written: Collection[str],
        watch: Watch,
        averages: dict[str, Tensor],
        updated_parts: Sequence[Stateful],
        can_rescue: Callable[[], bool],
    ) -> None:
        self._can_rescue, self._has_copies = can_rescue, False
        self._run, self._engine, self._users = run, engine, users
        self._watch, self._averages, self._updated_parts = watch, averages, updated_parts
        trained = run.strategy.trained
        layers = list(trained.modules())
        self._parameters = list(filter(_is_dense, trained.parameters()))
        self._optimizers = optimizers_in(run.strategy.optimizers.named)
        self._buffers = [layer._buffers for layer in layers]
        tables = (each for each in self._buffers if isinstance(each, dict))  # not TorchScript's
        self._always = [*tables, vars(run.progress), run.next_row]
        places = (name.rpartition(".") for name in written)
        self._written = [(trained.get_submodule(parent), key) for parent, _, key in places]
        self._with_extra_state = [
            layer for layer in layers if type(layer).get_extra_state != nn.Module.get_extra_state
        ]
        self._small, self._whole = _Copies(), _Copies()
        self._callback_bytes: dict[int, int] = {}
        self._began_at: dict[str, float] = {}  # by the hook
        self._made_at = time.perf_counter()
        self.before: Snapshot | None = None  # of the recipe's objects, until the work is committed

    def begin(self, hook: str, updates: bool, once: bool = False) -> None:
        """`hook` is the one of the recipe's callbacks that will be called.

        Work that is done only `once` is worth a copy however long that takes.
        """
        before, now = self._began_at.get(hook, self._made_at), time.perf_counter()
        self._began_at[hook] = now
        callbacks = self._users.having(hook)
        room = max(FREE_BYTES, (now - before) * BYTES_PER_STEP_SECOND)
        room = MAX_BYTES if once else min(room, MAX_BYTES)
        self._has_copies = once or self._can_rescue()  # or else nothing would use them
        if self._has_copies:
            self._copy(hook, updates and self._engine.updates_midway, room)
        self.before = self._watch.snapshot(room, looks=bool(callbacks), copies_all=once)

    def _copy(self, hook: str, midway: bool, room: float) -> None:
        run, callbacks = self._run, self._users.having(hook)
        containers: list[Container] = list(self._always)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                containers += group, group["params"]
        buffers = [t for each in self._buffers if each for t in each.values() if _is_dense(t)]
        small = [tensor for tensor in buffers if tensor.nbytes <= FREE_BYTES]
        small += [t for owner, key in self._written if (t := getattr(owner, key, None)) is not None]
        self._states: list[tuple[Callable[..., object], object]] = [
            (layer.set_extra_state, copy.deepcopy(layer.get_extra_state()))
            for layer in self._with_extra_state
        ]
        self._has_callbacks = True  # whether it has copied all their states
        copied = set(map(id, small))
        self._versions = [(each, each._version) for each in buffers if id(each) not in copied]
        self._has_whole, self._hook, self._calls = False, hook, self._users.calls[hook]
        if callbacks or midway:
            for callback in callbacks:
                self._note_callback(callback, room)
            tensors = self._note_optimizers(containers)
            held = (p for p in self._parameters if callbacks or p.requires_grad)
            tensors += [local(p) if is_dtensor(p) else p for p in held]
            size = sum(tensor.nbytes for tensor in tensors)
            self._has_whole = size <= MAX_BYTES and (midway or size <= room)
            if self._has_whole:
                self._whole.take(tensors)
                states = ((part, part.state_dict()) for part in self._updated_parts)
                self._states += [(p.load_state_dict, copy.deepcopy(s)) for p, s in states if s]
        self._containers = containers, [each.copy() for each in containers]
        self._trainable = [parameter.requires_grad for parameter in self._parameters]
        self._small.take(small)
        self._flags = run.stopping, run.stop_asked, self._engine.updates

    @property
    def is_whole(self) -> bool:
        """Whether `begin` has copied all that callbacks may change."""
        has_all = self._has_copies and self._has_whole and self._has_callbacks
        return bool(self.before and self.before.is_whole and has_all)

    @contextlib.contextmanager
    def leaving_users_objects(self) -> Iterator[None]:
        """Afterwards the recipe's objects are as they are now, for a caller that looks at them."""
        now = self._watch.snapshot(FREE_BYTES, looks=False)
        try:
            yield
        finally:
            self._watch.put_back(now)

    def has_callbacks(self, hook: str) -> bool:
        return bool(self._users.having(hook))

    def commit(self) -> None:
        self.before = None
        self._run.send_media()

    def restore(self) -> bool:
        """Goes back to `begin`, unless that was committed. Returns False if it cannot."""
        if self.before is None:
            return True
        if not self._has_copies:
            return False
        run, (stopping, stop_asked, updates) = self._run, self._flags
        if updates != self._engine.updates and not self._has_whole:
            return False
        has_called = self._users.calls[self._hook] != self._calls
        if has_called and not (self._has_whole and self._has_callbacks):
            return False
        if any(tensor._version != version for tensor, version in self._versions):
            return False
        if not self._watch.put_back(self.before):
            return False
        for container, content in zip(*self._containers, strict=True):
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)
        for parameter, trainable in zip(self._parameters, self._trainable, strict=True):
            parameter.requires_grad_(trainable)
        self._small.put_back()
        if self._has_whole:
            self._whole.put_back()
        for load, state in self._states:
            load(state)
        run.stopping, run.stop_asked = stopping, stop_asked
        self._engine.metrics.discard_after(run.step)
        return True

    def _note_callback(self, callback: Stateful, room: float) -> None:
        key = id(callback)
        if self._callback_bytes.get(key, 0) <= room or self._run.step % MEASURE_EVERY == 0:
            state = callback.state_dict()
            self._callback_bytes[key] = cost_of(state)
            if self._callback_bytes[key] <= min(room, MAX_BYTES):
                self._states += [(callback.load_state_dict, cloned(state))] if state else []
                return
        self._has_callbacks = False

    def _note_optimizers(self, containers: list[Container]) -> list[Tensor]:
        """Adds the containers that an update changes, and returns the tensors."""
        containers.append(self._averages)
        tensors = list(self._averages.values())
        for optimizer in self._optimizers:
            containers += optimizer.param_groups, optimizer.state
            for state in optimizer.state.values():
                containers.append(state)
                for key, value in state.items():
                    if isinstance(value, Tensor) and value.is_sparse:  # it cannot be overwritten
                        self._states.append((state.update, {key: value.clone()}))
                    elif isinstance(value, Tensor):
                        tensors.append(value)
                    elif isinstance(value, list):
                        containers.append(value)
        return tensors


class _Copies:
    """The values of some tensors, in memory that serves again while the tensors stay the same."""

    def __init__(self) -> None:
        self._tensors: Sequence[Tensor] = []
        self._places: list[int] = []
        self._memory: list[Tensor] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []  # of one type, to copy at once

    def take(self, tensors: Sequence[Tensor]) -> None:
        if not (tensors or self._tensors):
            return
        self._tensors = tensors
        if (places := [tensor.data_ptr() for tensor in self._tensors]) != self._places:
            self._places = places  # the views keep this memory from being used for another tensor
            groups: dict[object, list[Tensor]] = {}
            self._memory = [tensor.data for tensor in self._tensors]
            for view in self._memory:
                groups.setdefault((view.dtype, view.device), []).append(view)
            self._groups = [(each, list(map(torch.empty_like, each))) for each in groups.values()]
        for views, copies in self._groups:
            torch._foreach_copy_(copies, views)

    def put_back(self) -> None:
        """Also points a tensor whose `.data` was replaced at its memory again."""
        for views, copies in self._groups:
            for view, values in zip(views, copies, strict=True):
                overwrite(view, values)
        for tensor, memory in zip(self._tensors, self._memory, strict=True):
            tensor.data = memory


def _is_dense(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.layout is torch.strided
