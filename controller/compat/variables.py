"""Names every variable by its attribute and index path, such as `model/blocks/0/kernel`.

Keras's own names change when another model was built first in the process, and
`tf.train.Checkpoint` leaves out Keras 3 layers in lists, and dropout seeds.
"""

import collections
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from controller.compat import keras_private, tf_private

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
_MAX_HELPERS = 10_000  # More objects than this in one place are data.


def tf_variable(variable: Any) -> Any:
    """The `tf.Variable` inside a Keras variable. Anything else is returned as it is."""
    if isinstance(variable, keras.Variable):
        return variable.value
    return keras_private.without_autocast(variable)


def handles_of(variables: Iterable[Any]) -> set[int]:
    """What tells variables apart, whichever wrapper or replica's copy one has of them."""
    copies = (copy for each in variables for copy in tf_private.copies_of(tf_variable(each)))
    return {id(copy.handle) for copy in copies}


class VariableNamer:
    """Gives each variable one name: the shortest path from the first root that reaches it.

    Attributes:
      layers: Those that it has come across, by path.
      optimizers: Likewise. It enters one only within a root that is an optimizer.
      metrics: Likewise. It enters one only when asked to.
    """

    def __init__(self) -> None:
        self.layers: dict[str, Any] = {}
        self.optimizers: dict[str, Any] = {}
        self.metrics: dict[str, Any] = {}
        self._seen: dict[int, Any] = {}  # Holds each object, so that its id is not reused.
        self._helpers: list[tuple[str, Any]] = []

    def name(self, prefix: str, root: Any, *, metrics: bool = False) -> dict[str, tf.Variable]:
        """Names what no earlier call has."""
        named: dict[str, tf.Variable] = {}
        queue = collections.deque(_through_containers(prefix, root))
        while queue:
            path, node = queue.popleft()
            node = tf_variable(node)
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

    def name_model(self, model: Any) -> dict[str, tf.Variable]:
        named = self.name("model", model)
        of_metrics = {
            id(tf_variable(variable))
            for metric in getattr(model, "metrics", ())
            for variable in metric.variables
        }
        # Weights that were added without being kept in any attribute. An unbuilt tf_keras model
        # refuses to list any.
        variables = model.variables if model.built or not isinstance(model, MODELS) else []
        rest = [each for each in variables if id(tf_variable(each)) not in of_metrics]
        return named | self.name_by_position("model/unnamed", rest)

    def name_task(self, task: Any) -> dict[str, tf.Variable]:
        self._seen[id(task)] = task
        return self.name("task", dict(sorted(vars(task).items())))

    def name_helpers(self) -> dict[str, tf.Variable]:
        """Those on the plain objects and in the closures that earlier calls have passed by.

        They come last, so that a helper which refers to a layer never changes that layer's keys.
        """
        named: dict[str, tf.Variable] = {}
        while helpers := sorted(self._helpers, key=lambda item: item[0].startswith("model/")):
            self._helpers = []
            crowds = collections.Counter(path.rpartition("/")[0] for path, _ in helpers)
            for path, helper in helpers:
                if crowds[path.rpartition("/")[0]] <= _MAX_HELPERS:
                    named |= self.name(path, _helper_attributes(helper))
        return named

    def name_by_position(self, prefix: str, variables: list[Any]) -> dict[str, tf.Variable]:
        unseen = [each for each in variables if id(tf_variable(each)) not in self._seen]
        return self.name(prefix, unseen)


def attributes(owner: Any) -> dict[str, Any]:
    if isinstance(owner, tf_keras.optimizers.legacy.Optimizer):
        return keras_private.legacy_optimizer_state(owner)
    found = {
        name: value
        for name, value in sorted(vars(owner).items(), key=lambda item: item[0].lstrip("_"))
        if not keras_private.is_bookkeeping(name)
    }
    if isinstance(owner, MODELS):
        found["layers"] = owner.layers
    found["generator/"] = keras_private.tf_keras_generator(owner)
    return found


def _is_optimizer(node: Any) -> bool:
    is_module = isinstance(node, tf.Module) and not isinstance(node, LAYERS)
    return isinstance(node, OPTIMIZERS) or (is_module and hasattr(node, "apply_gradients"))


def _is_helper(node: Any) -> bool:
    if isinstance(node, types.SimpleNamespace | functools.partial | types.MethodType):
        return True
    if isinstance(node, type | keras.utils.PyDataset | tf_keras.utils.Sequence):
        return False
    module = node.__module__ if inspect.isfunction(node) else type(node).__module__
    return str(module).partition(".")[0] not in _LIBRARIES


def _helper_attributes(helper: Any) -> dict[str, Any]:
    if isinstance(helper, functools.partial):
        found = {"function": helper.func, "args": helper.args, **helper.keywords}
    elif inspect.ismethod(helper):
        found = {"self": helper.__self__}
    elif inspect.isfunction(helper):
        cells = zip(helper.__code__.co_freevars, helper.__closure__ or (), strict=True)
        found = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    else:
        slots = [
            name for name, kind in vars(type(helper)).items() if inspect.ismemberdescriptor(kind)
        ]
        found = {name: getattr(helper, name, None) for name in slots}
        found |= getattr(helper, "__dict__", {})
    return {
        name: value
        for name, value in sorted(found.items(), key=lambda item: str(item[0]))
        if not (isinstance(value, list | tuple | dict) and len(value) > _MAX_HELPERS)
    }


def _unused(path: str, taken: Mapping[str, Any]) -> str:
    while path in taken:  # `kernel` beside `_kernel`
        path += "_"
    return path


def _through_containers(path: str, node: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Lists and dicts add to the path but not to its length, so `blocks/0` beats `layers/0`."""
    if not isinstance(node, Mapping | list | tuple):
        yield path, node
    elif depth < 8:  # A container may hold itself.
        for key, item in node.items() if isinstance(node, Mapping) else enumerate(node):
            if isinstance(key, str | int) and not isinstance(item, str | int | float):
                yield from _through_containers(f"{path}/{str(key).strip('_/')}", item, depth + 1)
