"""Calls the recipe's callbacks so that they do the same on every rank and after a resume."""

import collections
import contextlib
import copy
import types
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ray_ddp.callback import Callback, StateDict
from ray_ddp.data.seeding import seed_all
from ray_ddp.engine.modes import Modes
from ray_ddp.engine.tracking.nodes import summary
from ray_ddp.errors import InputError, PeerLost
from ray_ddp.loop.run import BuiltInCallback, Run
from ray_ddp.utils.reachable import instances_of, names_in
from ray_ddp.utils.wording import some_of

HOOKS = ("on_start", "before_step", "after_step", "after_evaluation", "on_end")


def overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


def unknown_hooks(callback: Callback) -> list[str]:
    """Returns the methods that are named like hooks, are none, and that no other code names."""
    kind = type(callback)
    names = (name for name in dir(kind) if name.startswith(("on_", "before_", "after_")))
    unknown = [name for name in names if name not in HOOKS and callable(getattr(kind, name))]
    functions = instances_of((types.FunctionType,), callback) if unknown else []
    named = {name for function in functions for name in names_in(function.__code__)}
    return [name for name in unknown if name not in named]


class _State:
    """A callback's state. It is loaded again after `on_start`, if that makes or changes it."""

    def __init__(self, callback: Callback) -> None:
        if overrides(callback, "state_dict") != overrides(callback, "load_state_dict"):
            raise InputError(
                f"the callback {type(callback).__name__} needs both state_dict and "
                "load_state_dict, or its state is lost at a resume."
            )
        self._callback, self._waits = callback, False
        self._restored: StateDict | None = None

    def state_dict(self) -> StateDict:
        return self._callback.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self._restored = copy.deepcopy(state)
        try:
            self._callback.load_state_dict(state)
        except AttributeError:
            self._waits = True

    def after_start(self) -> None:
        restored, self._restored = self._restored, None
        if restored and (self._waits or summary(restored) != summary(self.state_dict())):
            self._callback.load_state_dict(restored)


class _UnversionedAccess(TorchFunctionMode):
    """Notes whether a block takes hold of a tensor in a way that its version would not show."""

    seen = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        self.seen |= getattr(func, "__self__", None) is Tensor.data or func is Tensor.numpy
        return func(*args, **(kwargs or {}))


class UsersCallbacks(BuiltInCallback):
    """Seeds each hook by the step, and has the ranks agree on scores and on stopping."""

    def __init__(self, callbacks: Sequence[Callback], modes: Modes, seed: int) -> None:
        if unknown := [name for callback in callbacks for name in unknown_hooks(callback)]:
            raise InputError(
                f"a callback's {some_of(unknown)} would never be called. The hooks are "
                f"{', '.join(HOOKS)}. Use one of those, or give the method another name."
            )
        self._modes, self._seed = modes, seed
        self._access = _UnversionedAccess()
        self._watched: str | None = None
        self._by_hook = {hook: [c for c in callbacks if overrides(c, hook)] for hook in HOOKS}
        self.calls: collections.Counter[int] = collections.Counter()  # by each callback's id
        self.parts: dict[str, _State] = {}  # those of one class are told apart by their order
        for callback in callbacks:
            key = f"callback {callback.state_key}"
            while key in self.parts:
                key += "'"
            self.parts[key] = _State(callback)

    def having(self, hooks: Sequence[str]) -> list[Callback]:
        return list({id(each): each for hook in hooks for each in self._by_hook[hook]}.values())

    def watch(self, hook: str | None) -> None:
        """Has `used_raw_data` tell about that hook's calls from now on. None watches none."""
        self._watched, self._access.seen = hook, False

    @property
    def used_raw_data(self) -> bool:
        """Whether the watched hook has used a tensor's `.data` or `.numpy()`."""
        return self._access.seen

    def on_start(self, run: Run) -> None:
        self._call("on_start", run)
        for part in self.parts.values():
            part.after_start()
        run.stopping |= run.cadence.last_step <= run.progress.stopped_under

    def before_step(self, run: Run) -> None:
        self._call("before_step", run)

    def after_step(self, run: Run) -> None:
        self._call("after_step", run)

    def after_evaluation(self, run: Run) -> None:
        if self._by_hook["after_evaluation"]:
            self._call("after_evaluation", run)
            scores = {
                f"val_{name.removeprefix('val_')}": value if type(value) is int else float(value)
                for name, value in run.scores.items()
            }
            run.progress.scores = run.world.broadcast(scores)

    def on_end(self, run: Run) -> None:
        waiting = dict(run.next_row)
        self._call("on_end", run)
        # No row is left to take what was logged now.
        run.summary |= {name: v for name, v in run.next_row.items() if waiting.get(name) != v}
        if run.finished and run.cadence.last_step <= run.progress.stopped_under:
            run.summary |= {
                "stopped_by_callback": True,
                "planned_steps": run.progress.stopped_under,
            }

    def _call(self, hook: str, run: Run) -> None:
        if not self._by_hook[hook]:
            return
        step = 0 if hook == "on_start" else run.step  # so that each launch draws the same
        for number, callback in enumerate(self._by_hook[hook]):
            seed_all(self._seed, hook, number, step, device=run.device)
            self.calls[id(callback)] += 1
            watching = self._access if hook == self._watched else contextlib.nullcontext()
            with run.strategy.in_callback(), watching:
                getattr(callback, hook)(run)
        self._modes.keep_frozen_parts()
        asked = [run.stop_asked]
        # The step is finished even if a rank is lost by now, which the next collective finds too.
        with contextlib.suppress(*(PeerLost, RuntimeError) if hook == "after_step" else ()):
            asked = run.world.all_gather_small(run.stop_asked)
        if any(asked) and hook != "on_end":
            run.stopping, run.progress.stopped_under = True, run.cadence.last_step
