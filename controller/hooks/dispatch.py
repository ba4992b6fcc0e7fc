"""Calls hooks, and keeps their state."""

import collections
import functools
import json
import logging
from collections.abc import Callable, Collection, Iterable, Iterator

import tensorflow as tf

from controller.checkpoints import nests, positions
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.tensors import TensorReader
from controller.hooks.base import Hook, State
from controller.policy.cadence import Cadence
from controller.policy.durations import StepConverter
from controller.policy.schedule import Schedule
from controller.support import generators
from controller.types import Json, Nest

_log = logging.getLogger("epicycle")

# The prefix of the keys of large arrays, which go among a checkpoint's tensors and not in its JSON.
_TENSOR_PREFIX = "hooks/"


class Hooks:
    """The hooks by name. A name is stable across launches, since it keys the hook's state.

    It is the hook's gin scope and class, as in "scope/MyHook". A second such is "scope/MyHook#2".

    Attributes:
      cadences: Each hook's cadence by its name, once `count_steps` has been called.
    """

    def __init__(self, hooks: Iterable[Hook]) -> None:
        self.by_name: dict[str, Hook] = {}
        self.cadences: dict[str, Cadence] = {}
        seen: collections.Counter[str] = collections.Counter()
        for hook in hooks:
            name = type(hook).__name__
            if hook._scope:
                name = f"{hook._scope}/{name}"
            seen[name] += 1
            if seen[name] > 1:
                name = f"{name}#{seen[name]}"
            self.by_name[name] = hook

    def __iter__(self) -> Iterator[Hook]:
        return iter(self.by_name.values())

    def count_steps(self, scale: StepConverter) -> None:
        """Works out `cadences` in steps, since a user may give them in epochs or as a share."""
        counted = {name: hook._count_steps(scale) for name, hook in self.by_name.items()}
        self.cadences = {
            name: cadence if self._cuts_loops(self.by_name[name]) else Cadence()
            for name, cadence in counted.items()
        }

    def _cuts_loops(self, hook: Hook) -> bool:
        """Returns whether the inner loop has to end on the steps at which the hook is due."""
        return overrides(hook, "__call__")

    def call(self, due: Collection[str], schedule: Schedule, state: Callable[[], State]) -> None:
        """Calls the hooks whose names are `due`, each with the state as the last one left it."""
        for name, hook in self.by_name.items():
            if name in due and overrides(hook, "__call__"):
                with generators.in_turn():  # The hook may draw from them.
                    hook(state())
                schedule.mark_done(name, due)

    def save_states(self) -> tuple[dict[str, Json], dict[str, tf.Tensor]]:
        """Returns each hook's state as JSON values, and the tensors that those refer to."""
        tensors: dict[str, tf.Tensor] = {}

        def put_among_tensors(path: str, tensor: tf.Tensor) -> str:
            if not tensor.shape.rank:
                return nests.inline(path, tensor)
            key = f"{_TENSOR_PREFIX}{len(tensors)}"
            tensors[key] = tensor
            return key

        states = {}
        for name, hook in self.by_name.items():
            if state := hook.state_dict():
                put = put_among_tensors if hook._has_large_arrays else nests.inline
                states[name] = _encoded(name, state, put)
            if private := hook._private_state():
                text = json.dumps(_encoded(name, private))
                tensors[positions.PRIVATE + _TENSOR_PREFIX + name] = tf.constant(text)
        return states, tensors

    def load_states(self, states: dict[str, Json], checkpoint: Checkpoint) -> None:
        """Gives each hook the state that `checkpoint` saved under its name, if there is one."""
        for name, hook in self.by_name.items():
            if name in states:
                hook.load_state_dict(decoded(states[name], checkpoint))
                if overrides(hook, "_load_private_state"):
                    hook._load_private_state(_private_state_in(checkpoint, name))

    def check_states(self) -> None:
        """Raises if a hook's state cannot be saved. Call it before `on_start`."""
        for name, hook in self.by_name.items():
            try:
                state = hook.state_dict()
            except Exception:
                if overrides(hook, "on_start"):
                    continue  # It may make its state there, and is checked again afterwards.
                raise
            _encoded(name, state)


def end_all(hooks: Iterable[Hook], state: State) -> BaseException | None:
    """Calls every `on_end`. Returns the run's first failure, if it is one of these."""
    first_failure = None
    for hook in hooks:
        try:
            hook.on_end(state)
        except BaseException as error:
            if first_failure or state.status == "failed":
                _log.exception("%s.on_end failed too.", type(hook).__name__)
            else:
                first_failure = error
    return first_failure


def overrides(hook: Hook, method: str) -> bool:
    """Returns whether the hook or its class has its own version of a method of `Hook`."""
    return method in vars(hook) or getattr(type(hook), method) is not getattr(Hook, method)


def decoded(state: Json, checkpoint: Checkpoint) -> Nest:
    """Returns a hook's saved state as its `state_dict` gave it."""

    @functools.cache
    def large_arrays() -> dict[str, tf.Tensor]:
        reader = TensorReader.of(checkpoint)
        keys = (key for key in reader.shapes if key.startswith(_TENSOR_PREFIX))
        return dict(reader.read_many(keys))

    def get(text: str, dtype: tf.DType) -> tf.Tensor:
        if text.startswith(_TENSOR_PREFIX):
            return large_arrays()[text]
        return nests.from_inline(text, dtype)

    return nests.decode(state, get)


def _private_state_in(checkpoint: Checkpoint, name: str) -> Nest:
    """Returns a hook's private state at a checkpoint, or nothing if that is gone."""
    text = positions.read_one(checkpoint.directory, checkpoint.step, _TENSOR_PREFIX + name)
    return {} if text is None else nests.decode(json.loads(text.numpy()))


def _encoded(name: str, state: Nest, put: Callable[[str, tf.Tensor], str] = nests.inline) -> Json:
    return nests.encode(state, f"{name}.state_dict()", put)
