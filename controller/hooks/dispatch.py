"""Calls hooks, and keeps their state."""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import tensorflow as tf

from controller.checkpoints import nests
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.tensors import TensorReader
from controller.hooks.base import Hook, State
from controller.policy.cadence import Cadence
from controller.policy.durations import Scale
from controller.policy.schedule import Schedule
from controller.records.stop import TAKEN_IN_FORMAT_1

_log = logging.getLogger("epicycle")

_APART = "hooks/"


class Hooks:
    """The hooks by name. A name is stable across launches, since it keys the hook's state.

    Attributes:
      cadences: By name, once `count_steps` has been called.
    """

    def __init__(self, hooks: Iterable[Hook]) -> None:
        self.by_name: dict[str, Hook] = {}
        seen: collections.Counter[str] = collections.Counter()
        for hook in hooks:
            name = "/".join(filter(None, [hook._scope, type(hook).__name__]))
            seen[name] += 1
            self.by_name[name if seen[name] == 1 else f"{name}#{seen[name]}"] = hook
        self.cadences: dict[str, Cadence] = {}

    def count_steps(self, scale: Scale) -> None:
        counted = {name: hook._count_steps(scale) for name, hook in self.by_name.items()}
        self.cadences = {
            name: each if self._cuts_loops(self.by_name[name]) else Cadence()
            for name, each in counted.items()
        }

    def _cuts_loops(self, hook: Hook) -> bool:
        return overrides(hook, "__call__")

    def __iter__(self) -> Iterator[Hook]:
        return iter(self.by_name.values())

    def call(self, due: Collection[str], schedule: Schedule, state: Callable[[], State]) -> None:
        for name, hook in self.by_name.items():
            if name in due and overrides(hook, "__call__"):
                hook(state())
                schedule.mark_done(name, due)

    def save_states(self) -> tuple[dict[str, Any], dict[str, tf.Tensor]]:
        """Returns JSON values, and the tensors that they refer to."""
        tensors: dict[str, tf.Tensor] = {}

        def put_apart(path: str, tensor: tf.Tensor) -> str:
            if not tensor.shape.rank:
                return nests.inline(path, tensor)
            tensors[key := f"{_APART}{len(tensors)}"] = tensor
            return key

        return {
            name: _encoded(name, state, put_apart if hook._has_large_arrays else nests.inline)
            for name, hook in self.by_name.items()
            if (state := hook.state_dict())
        }, tensors

    def load_states(self, states: dict[str, Any], checkpoint: Checkpoint) -> None:
        for name, hook in self.by_name.items():
            is_numbered = (
                checkpoint.format == 1 and name in TAKEN_IN_FORMAT_1 and name not in states
            )
            if (key := f"{name}#2" if is_numbered else name) in states:
                hook.load_state_dict(decoded(states[key], checkpoint))

    def check_states(self) -> None:
        """Before `on_start`. A hook that makes its state there is checked again afterwards."""
        for name, hook in self.by_name.items():
            state = None
            with contextlib.suppress(*[Exception] * overrides(hook, "on_start")):
                state = hook.state_dict()
            _encoded(name, state)


def end_all(hooks: Iterable[Hook], state: State) -> BaseException | None:
    """Calls every `on_end`. Returns the run's first failure, if it is one of these."""
    first = None
    for hook in hooks:
        try:
            hook.on_end(state)
        except BaseException as error:
            if first or state.status == "failed":
                _log.exception("%s.on_end failed too.", type(hook).__name__)
            else:
                first = error
    return first


def overrides(hook: Hook, method: str) -> bool:
    return method in vars(hook) or getattr(type(hook), method) is not getattr(Hook, method)


def decoded(state: Any, checkpoint: Checkpoint) -> Any:
    @functools.cache
    def apart() -> dict[str, tf.Tensor]:
        reader = TensorReader.of(checkpoint)
        return dict(reader.read_many(key for key in reader.shapes if key.startswith(_APART)))

    def get(text: str, dtype: tf.DType) -> tf.Tensor:
        return apart()[text] if text.startswith(_APART) else nests.from_inline(text, dtype)

    return nests.decode(state, get)


def _encoded(name: str, state: Any, put: Callable[[str, tf.Tensor], str] = nests.inline) -> Any:
    return nests.encode(state, f"{name}.state_dict()", put)
