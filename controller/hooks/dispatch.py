"""Keeps hooks in their fixed order, and knows which are due."""

import collections
import hashlib
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeVar

from controller.checkpoints import nests
from controller.hooks.base import BuiltinHook, Hook, Stage
from controller.policy.cadence import Cadence, Clock, Timer

_Kind = TypeVar("_Kind", bound=Hook)


def cadence_of(hook: Hook) -> Cadence:
    """A user's hook that has no `__call__` has no reason to cut a loop."""
    is_called = isinstance(hook, BuiltinHook) or type(hook).__call__ is not Hook.__call__
    return hook._cadence if is_called else Cadence()


class Hooks:
    """The hooks by name. A name is stable across launches, since it keys the hook's state."""

    def __init__(self, hooks: Iterable[Hook], clock: Clock) -> None:
        self._clock = clock
        self.by_name: dict[str, Hook] = {}
        seen: collections.Counter[str] = collections.Counter()
        for hook in sorted(hooks, key=_stage_of):
            name = "/".join(filter(None, [hook._scope, type(hook).__name__]))
            seen[name] += 1
            self.by_name[name if seen[name] == 1 else f"{name}#{seen[name]}"] = hook
        self.start_clocks()

    def __iter__(self) -> Iterator[Hook]:
        return iter(self.by_name.values())

    def name_of(self, kind: type[Hook]) -> str:
        return next(name for name, hook in self.by_name.items() if isinstance(hook, kind))

    def only(self, kind: type[_Kind]) -> _Kind:
        return next(hook for hook in self if isinstance(hook, kind))

    def start_clocks(self) -> None:
        now = self._clock()
        self._timers = {name: Timer(cadence_of(hook), now) for name, hook in self.by_name.items()}

    def next_step_due(self, step: int) -> float:
        steps = (timer.cadence.next_after(step) for timer in self._timers.values())
        return min((due for due in steps if due is not None), default=math.inf)

    def secs_until_due(self) -> float:
        now = self._clock()
        return min((timer.secs_left(now) for timer in self._timers.values()), default=math.inf)

    def due(self, step: int) -> set[str]:
        now = self._clock()
        return {name for name, timer in self._timers.items() if timer.is_due(step, now)}

    def before_loop(self, end_step: int) -> None:
        for hook in self:
            if isinstance(hook, BuiltinHook):
                hook.before_loop(end_step)

    def in_turn(self, due: Collection[str]) -> Iterator[tuple[Hook, bool]]:
        """Yields each hook, and whether it is due.

        A hook's clock restarts when its turn ends, so a slow one cannot starve training.
        """
        for name, hook in self.by_name.items():
            yield hook, name in due
            if name in due:
                self._timers[name].fired_at = self._clock()

    def save_states(self) -> dict[str, Any]:
        states = {name: hook.state_dict() for name, hook in self.by_name.items()}
        return {
            name: nests.encode(state, f"{name}.state_dict()")
            for name, state in states.items()
            if state
        }

    def load_states(self, states: dict[str, Any]) -> None:
        for name, hook in self.by_name.items():
            if name in states:
                hook.load_state_dict(nests.decode(states[name]))

    def stop_settings(self, train_steps: int) -> str:
        own = [hook.stop_settings() for hook in self if isinstance(hook, BuiltinHook)]
        theirs = [
            f"{name} {cadence_of(hook)!r}"
            for name, hook in self.by_name.items()
            if not isinstance(hook, BuiltinHook)
        ]
        described = repr([train_steps, *filter(None, own), *theirs])
        return hashlib.sha256(described.encode()).hexdigest()


def _stage_of(hook: Hook) -> Stage:
    return hook.stage if isinstance(hook, BuiltinHook) else Stage.USER
