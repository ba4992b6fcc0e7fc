"""Names every variable by its attribute and index path, such as `model/blocks/0/kernel`.

Keras's own names change when another model was built first in the process, and
`tf.train.Checkpoint` leaves out Keras 3 layers in lists, and dropout seeds.
"""

import collections
import functools
import inspect
import sys
import types
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from controller.compat import keras_private, optimizers_private, tf_private
from controller.types import Layer, Metric, Model, Optimizer, Variable

MODELS = (keras.Model, tf_keras.Model)
LAYERS = (keras.layers.Layer, tf_keras.layers.Layer)
METRICS = (keras.metrics.Metric, tf_keras.metrics.Metric)
OPTIMIZERS = (
    keras.optimizers.Optimizer,
    tf_keras.optimizers.Optimizer,
    tf_keras.optimizers.legacy.Optimizer,
)
_OWNERS = (tf.Module, keras.random.SeedGenerator, *LAYERS, *METRICS, *OPTIMIZERS)
# An object of these libraries that is no owner holds nothing that a model computes with.
_LIBRARIES = {"controller", "gin", "keras", "numpy", "pandas", "tensorflow", "tf_keras"}
_LIBRARIES |= sys.stdlib_module_names
_CONTAINERS = (list, tuple, dict, Mapping)
_SCALARS = (type(None), int, str, float)
_MAX_HELPERS = 10_000  # More objects than this in one place are data.
_MAX_CONTAINER_DEPTH = 8  # A container may hold itself.


def tf_variable(variable: Variable) -> tf.Variable:
    """Returns the `tf.Variable` inside a Keras variable. Anything else is returned as it is."""
    if isinstance(variable, keras.Variable):
        return variable.value
    return keras_private.without_autocast(variable)


def handles_of(variables: Iterable[Variable]) -> set[int]:
    """Returns ids that tell variables apart, whichever wrapper or replica's copy one has."""
    handles: set[int] = set()
    for variable in variables:
        copies = tf_private.copies_of(tf_variable(variable))
        handles.update(id(copy.handle) for copy in copies)
    return handles


class VariableNamer:
    """Gives each variable one name: the shortest path from the first root that reaches it.

    It searches breadth first through layers, modules and the containers that they hold. A plain
    object or a closure on the way is a "helper", which is put aside for `name_helpers`.

    Attributes:
      layers: The layers that it has come across, by path.
      optimizers: The optimizers, by path. It enters one only within a root that is an optimizer.
      metrics: The metrics that it has passed by, by path. It enters one only when asked to.
    """

    def __init__(self) -> None:
        self.layers: dict[str, Layer] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.metrics: dict[str, Metric] = {}
        self._seen: dict[int, object] = {}  # It holds each object, so that its id is not reused.
        self._helpers: list[tuple[str, object]] = []

    def name(self, prefix: str, root: object, *, metrics: bool = False) -> dict[str, tf.Variable]:
        """Names the variables under `root` that no earlier call has named.

        Args:
          metrics: Whether to name the variables of metrics too.
        """
        named: dict[str, tf.Variable] = {}
        queue = collections.deque(_through_containers(prefix, root))
        while queue:
            path, held = queue.popleft()
            node = tf_variable(held)
            if id(node) in self._seen:
                continue
            if isinstance(node, METRICS) and not metrics:
                self.metrics[path] = node
                continue
            if _is_optimizer(node):
                self.optimizers[path] = node
                if not _is_optimizer(root):
                    continue
            self._seen[id(node)] = node
            if isinstance(node, tf.Variable):
                named[_unused(path, named)] = node
            elif isinstance(node, tf.random.Generator):
                queue.append((f"{path}/state", node.state))
            elif isinstance(node, _OWNERS):
                if isinstance(node, LAYERS):
                    self.layers[_unused(path, self.layers)] = node
                queue.extend(_through_containers(path, attributes(node)))
            elif _is_helper(node):
                self._helpers.append((path, node))
        return named

    def name_model(self, model: Model) -> dict[str, tf.Variable]:
        """Names a model's variables, also those that it keeps in no attribute, but no metric's."""
        named = self.name("model", model)
        ids_in_metrics = {
            id(tf_variable(variable))
            for metric in getattr(model, "metrics", ())
            for variable in metric.variables
        }
        # An unbuilt tf_keras model refuses to list its variables.
        listed = model.variables if model.built or not isinstance(model, MODELS) else []
        weights = [weight for weight in listed if id(tf_variable(weight)) not in ids_in_metrics]
        return named | self.name_by_position("model/unnamed", weights)

    def name_task(self, task: object) -> dict[str, tf.Variable]:
        """Names the variables that a Task keeps in its attributes."""
        self._seen[id(task)] = task
        return self.name("task", dict(sorted(vars(task).items())))

    def name_helpers(self) -> dict[str, tf.Variable]:
        """Names the variables on the plain objects and in the closures that were put aside.

        They come last, so that a helper which refers to a layer never changes that layer's keys.
        """
        named: dict[str, tf.Variable] = {}
        while self._helpers:  # A helper may hold more helpers.
            # Those of the model go after the rest.
            helpers = sorted(self._helpers, key=lambda item: item[0].startswith("model/"))
            self._helpers = []
            count_by_parent = collections.Counter(_parent(path) for path, _ in helpers)
            for path, helper in helpers:
                if count_by_parent[_parent(path)] <= _MAX_HELPERS:
                    named |= self.name(path, _helper_attributes(helper))
        return named

    def name_by_position(self, prefix: str, variables: list[Variable]) -> dict[str, tf.Variable]:
        """Numbers those of `variables` that have no name yet, in order."""
        unseen = [variable for variable in variables if id(tf_variable(variable)) not in self._seen]
        return self.name(prefix, unseen)


def attributes(owner: object) -> dict[str, Any]:
    """Returns where a layer, a metric, an optimizer or a module may keep variables, by name."""
    if isinstance(owner, tf_keras.optimizers.legacy.Optimizer):
        return optimizers_private.legacy_optimizer_state(owner)
    held = vars(owner)
    found = {name: held[name] for name in _own_names_in_order(tuple(held))}
    if isinstance(owner, MODELS):
        found["layers"] = owner.layers
    found["generator/"] = keras_private.tf_keras_generator(owner)
    return found


@functools.lru_cache(maxsize=1024)
def _own_names_in_order(names: tuple[str, ...]) -> list[str]:
    """Sorts the attributes that are not Keras's bookkeeping. Layers of a class have the same."""
    own = (name for name in names if not keras_private.is_bookkeeping(name))
    return sorted(own, key=lambda name: name.lstrip("_"))


def _is_optimizer(node: object) -> bool:
    is_module = isinstance(node, tf.Module) and not isinstance(node, LAYERS)
    return isinstance(node, OPTIMIZERS) or (is_module and hasattr(node, "apply_gradients"))


def _is_helper(node: object) -> bool:
    """Returns whether it is a plain object or a function of the user's, and may hold variables."""
    if isinstance(node, types.SimpleNamespace | functools.partial | types.MethodType):
        return True
    if isinstance(node, type | keras.utils.PyDataset | tf_keras.utils.Sequence):
        return False
    module = node.__module__ if inspect.isfunction(node) else type(node).__module__
    return str(module).partition(".")[0] not in _LIBRARIES


def _helper_attributes(helper: object) -> dict[str, object]:
    """Returns what a helper holds, sorted by name, without containers so large as to be data."""
    in_order = sorted(_held_by(helper).items(), key=lambda item: str(item[0]))
    return {name: value for name, value in in_order if not _is_data(value)}


def _held_by(helper: object) -> dict[str, object]:
    if isinstance(helper, functools.partial):
        return {"function": helper.func, "args": helper.args, **helper.keywords}
    if inspect.ismethod(helper):
        return {"self": helper.__self__}
    if inspect.isfunction(helper):
        cells = zip(helper.__code__.co_freevars, helper.__closure__ or (), strict=True)
        empty_cell = types.CellType()
        return {name: cell.cell_contents for name, cell in cells if cell != empty_cell}
    members = vars(type(helper)).items()
    slots = [name for name, member in members if inspect.ismemberdescriptor(member)]
    held: dict[str, object] = {name: getattr(helper, name, None) for name in slots}
    held.update(getattr(helper, "__dict__", {}))
    return held


def _is_data(value: object) -> bool:
    return isinstance(value, list | tuple | dict) and len(value) > _MAX_HELPERS


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _unused(path: str, taken: Container[str]) -> str:
    """Returns `path`, made unique. The attributes `kernel` and `_kernel` have the same one."""
    while path in taken:
        path += "_"
    return path


def _through_containers(path: str, node: object, depth: int = 0) -> Iterator[tuple[str, object]]:
    """Yields all that nested lists and dicts hold, with its path, or else `node` itself.

    Containers thus add to a path but not to the depth of the search: `blocks/0` beats `layers/0`.
    """
    if not isinstance(node, _CONTAINERS):
        yield path, node
    elif depth < _MAX_CONTAINER_DEPTH:
        items = node.items() if isinstance(node, Mapping) else enumerate(node)
        for key, item in items:
            if not isinstance(item, _SCALARS) and isinstance(key, str | int):
                name = str(key).strip("_/")
                yield from _through_containers(f"{path}/{name}", item, depth + 1)
