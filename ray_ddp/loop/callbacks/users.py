"""Calls the recipe's callbacks so that they do the same on every rank and after a resume."""

import collections
import contextlib
import copy
import types
from collections.abc import Sequence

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


class UsersCallbacks(BuiltInCallback):
    """Seeds each hook by the step, and has the ranks agree on scores and on stopping."""

    def __init__(self, callbacks: Sequence[Callback], modes: Modes, seed: int) -> None:
        if unknown := [name for callback in callbacks for name in unknown_hooks(callback)]:
            raise InputError(
                f"a callback's {some_of(unknown)} would never be called. The hooks are "
                f"{', '.join(HOOKS)}. Use one of those, or give the method another name."
            )
        self._modes, self._seed = modes, seed
        self._by_hook = {hook: [c for c in callbacks if overrides(c, hook)] for hook in HOOKS}
        self.calls: collections.Counter[str] = collections.Counter()  # of each hook
        self.parts: dict[str, _State] = {}  # those of one class are told apart by their order
        for callback in callbacks:
            key = f"callback {callback.state_key}"
            while key in self.parts:
                key += "'"
            self.parts[key] = _State(callback)

    def having(self, hook: str) -> list[Callback]:
        return self._by_hook[hook]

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
            self.calls[hook] += 1
            with run.strategy.in_callback():
                getattr(callback, hook)(run)
        self._modes.keep_frozen_parts()
        asked, world = run.stop_asked, run.world
        # The hook is finished even if a rank is lost by now, which the next collective finds too.
        # But what it has itself summed over GPUs is right only if this exchange succeeds.
        is_finished = hook in ("before_step", "after_step") and not world.awaits_sums
        with contextlib.suppress(*(PeerLost, RuntimeError) if is_finished else ()):
            if world.awaits_sums:
                world.wait_for_device()
            asked = world.any(asked)
        if asked and hook != "on_end":
            run.stopping, run.progress.stopped_under = True, run.cadence.last_step
