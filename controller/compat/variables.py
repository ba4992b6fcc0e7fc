"""Names every variable by its attribute and index path, such as `model/blocks/0/kernel`.

Keras's own names change when another model was built first in the process, and
`tf.train.Checkpoint` leaves out Keras 3 layers in lists, and dropout seeds.
"""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from controller.compat import tf_private

_MODELS = (keras.Model, tf_keras.Model)
_METRICS = (keras.metrics.Metric, tf_keras.metrics.Metric)
_OWNERS = (
    tf.Module,
    keras.layers.Layer,
    keras.metrics.Metric,
    keras.optimizers.Optimizer,
    keras.random.SeedGenerator,
    tf_keras.optimizers.Optimizer,
)


def tf_variable(variable: Any) -> Any:
    """The `tf.Variable` inside a Keras variable. Anything else is returned as it is."""
    if isinstance(variable, keras.Variable):
        return variable.value
    return tf_private.without_autocast(variable)


class VariableNamer:
    """Gives each variable one name: the shortest path from the first root that reaches it."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # Holds each object, so that its id is not reused.

    def name(self, prefix: str, root: Any, *, metrics: bool = False) -> dict[str, tf.Variable]:
        """Names what no earlier call has. Metrics are passed over unless asked for."""
        named: dict[str, tf.Variable] = {}
        queue = collections.deque([(prefix, root)])
        while queue:
            path, node = queue.popleft()
            node = tf_variable(node)
            if id(node) in self._seen or (isinstance(node, _METRICS) and not metrics):
                continue
            if isinstance(node, tf.Variable):
                while path in named:  # `kernel` beside `_kernel`
                    path += "_"
                named[path] = node
            elif isinstance(node, tf.random.Generator):
                queue.append((f"{path}/state", node.state))
            elif isinstance(node, (*_OWNERS, tf_keras.optimizers.legacy.Optimizer)):
                queue.extend(_through_containers(path, _attributes(node)))
            elif node is root:
                queue.extend(_through_containers(path, node))
            self._seen[id(node)] = node
        return named

    def name_model(self, model: Any) -> dict[str, tf.Variable]:
        named = self.name("model", model)
        of_metrics = {
            id(tf_variable(variable))
            for metric in getattr(model, "metrics", ())
            for variable in metric.variables
        }
        # Weights that were added without being kept in any attribute.
        rest = [each for each in model.variables if id(tf_variable(each)) not in of_metrics]
        return named | self.name_by_position("model/unnamed", rest)

    def name_by_position(self, prefix: str, variables: list[Any]) -> dict[str, tf.Variable]:
        unseen = [each for each in variables if id(tf_variable(each)) not in self._seen]
        return self.name(prefix, unseen)


def _attributes(owner: Any) -> dict[str, Any]:
    if isinstance(owner, tf_keras.optimizers.legacy.Optimizer):
        return tf_private.legacy_optimizer_state(owner)
    attributes = {
        name: value
        for name, value in sorted(vars(owner).items(), key=lambda item: item[0].lstrip("_"))
        if not tf_private.is_keras_bookkeeping(name)
    }
    if isinstance(owner, _MODELS):
        attributes["layers"] = owner.layers
    attributes["generator/"] = tf_private.tf_keras_generator(owner)
    return attributes


def _through_containers(path: str, node: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Lists and dicts add to the path but not to its length, so `blocks/0` beats `layers/0`."""
    if not isinstance(node, Mapping | list | tuple):
        yield path, node
    elif depth < 8:  # A container may hold itself.
        for key, item in node.items() if isinstance(node, Mapping) else enumerate(node):
            if isinstance(key, str | int) and not isinstance(item, str | int | float):
                yield from _through_containers(f"{path}/{str(key).strip('_/')}", item, depth + 1)
