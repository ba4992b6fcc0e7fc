"""Finds all that a model and its Task compute with, by the keys that it has in a checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from controller.checkpoints.warm_start import UNNAMED
from controller.compat import adapted, keras_compat, keras_private
from controller.compat.variables import MODELS, VariableNamer, tf_variable
from controller.migration import format_1_tensors
from controller.task import Task
from controller.types import Layer, Model

_PENALTIES = ("regularizer", "constraint")


class ModelParts:
    """The variables, layers and optimizers of a model and its Task, by key.

    It shows them as they were when it was made: a layer that is built later has no variables here.

    Attributes:
      variables: The variables that evaluation and export depend on.
      on_helpers: The keys of those among them that are on plain objects or in closures.
      layers: Every layer, the model too.
      optimizers: The optimizers that the model or the Task holds.
      adaptable: The layers that have an `adapted.State`.
      namer: Names further variables, and leaves out those that are named here.
    """

    def __init__(self, model: Model, task: Task) -> None:
        self.model = model
        self.task = task
        self.namer = VariableNamer()
        named = self.namer.name_model(model) | self.namer.name_task(task)
        on_helpers = self.namer.name_helpers()
        self.on_helpers = set(on_helpers)
        self.layers = dict(self.namer.layers)
        self.optimizers = dict(self.namer.optimizers)
        self.adaptable = {
            path: layer for path, layer in self.layers.items() if isinstance(layer, adapted.KINDS)
        }
        # A lookup's variables are replaced when it is adapted, and are part of its State.
        lookups = {
            path for path, layer in self.layers.items() if isinstance(layer, adapted.LOOKUPS)
        }
        self.variables: dict[str, tf.Variable] = {
            key: variable
            for key, variable in (named | on_helpers).items()
            if _owner_of(key) not in lookups
        }

    def adapted_tensors(self) -> dict[str, tf.Tensor]:
        """Returns the states of the adaptable layers, such as vocabularies, by key."""
        return {
            f"{path}/{name}": value
            for path, layer in self.adaptable.items()
            for name, value in adapted.state_of(layer).items()
        }

    def model_weights(self) -> dict[str, tf.Variable]:
        """Returns the model's variables, but for its random state and that of stateful RNNs."""
        recurrent_states = set(map(id, keras_compat.recurrent_states(self.model)))

        def is_state(key: str, variable: tf.Variable) -> bool:
            is_random_state = key.endswith("/state") and variable.dtype.is_integer
            return is_random_state or id(variable) in recurrent_states

        return {
            key: variable
            for key, variable in self.variables.items()
            if key.startswith("model/") and not is_state(key, variable)
        }

    def of_metrics(self) -> dict[str, tf.Variable]:
        """Returns the variables of the metrics that the Task keeps."""
        return {
            f"metrics/{path}/{index}": tf_variable(variable)
            for path, metric in self.namer.metrics.items()
            if path.startswith("task/")
            for index, variable in enumerate(metric.variables)
        }

    def settings(self) -> dict[str, Any]:
        """Returns the attributes that training depends on and that no checkpoint holds."""
        settings = {f"task/{name}": value for name, value in vars(self.task).items()}
        for key, part in self.freezable().items():
            settings |= {f"{key}/{name}": value for name, value in _settings_of(part).items()}
        return settings

    def unknown_keys(self, saved: Iterable[str]) -> set[str]:
        """Returns a checkpoint's keys for the model and the Task that have no place here."""

        def is_known(key: str) -> bool:
            has_place = key in self.variables or _owner_of(key) in self.adaptable
            return has_place or format_1_tensors.is_obsolete(key)

        return {key for key in saved if key.startswith(("model/", "task/")) and not is_known(key)}

    def with_layer_names(
        self, keys: Iterable[str], names: Mapping[str, str]
    ) -> dict[str, list[str]]:
        """Returns the other spellings of each key, which use the layers' `names` for their paths.

        There is one spelling that begins at each of the layers above the key. A variable that is
        keyed by its position is spelt as a part of the layer that holds it.
        """
        places = self._places_of_unnamed()
        spellings = {key: self._spellings(places.get(key, key), names) for key in keys}
        for key in places.keys() & spellings.keys():
            spellings[key].insert(0, places[key])
        return spellings

    def blank_layers(self) -> list[str]:
        """Returns the paths of the layers that have yet to be adapted."""
        return [path for path, layer in self.layers.items() if adapted.is_blank(layer)]

    def freezable(self) -> dict[str, Layer | keras.Variable]:
        """Returns the layers, and the Keras 3 variables, which can be frozen one by one."""
        keys = {id(variable): key for key, variable in self.variables.items()}
        freezable = dict(self.layers)
        for variable in self._keras3_variables():
            if key := keys.get(id(tf_variable(variable))):
                freezable[key] = variable
        return freezable

    def trainable(self) -> dict[str, bool]:
        """Returns the `trainable` flag of all that is `freezable`."""
        return {key: bool(part.trainable) for key, part in self.freezable().items()}

    def set_trainable(self, flags: Mapping[str, bool]) -> None:
        """Sets these `trainable` flags, and leaves alone those of what is inside each layer."""
        if not flags:
            return
        for key, part in self.freezable().items():
            if key in flags:
                keras_private.set_trainable_alone(part, flags[key])

    def constants(self) -> tuple[object, ...]:
        """Returns a value that stays equal for as long as a trace of the model stays right."""
        copied = {
            f"{path}/{index}": tf.convert_to_tensor(variable)
            for path, layer in self.layers.items()
            if adapted.copies_its_variables(layer)
            for index, variable in enumerate(layer.non_trainable_weights)
            if tf.is_tensor(variable)
        }
        return id(self.model), self.trainable(), adapted.digest(self.adapted_tensors() | copied)

    def describe(self, path: str) -> str:
        """Names a layer as users know it: for the lookup inside a TextVectorization, the latter."""
        outer = path.removesuffix("/lookup_layer")
        layer = self.layers.get(outer, self.layers[path])
        return f"{outer} ({layer.name})"

    def _places_of_unnamed(self) -> dict[str, str]:
        """Returns a path within its innermost known layer, for each variable keyed by position.

        KerasHub's attention weights are such, since `_self_attention_layer` looks like one of
        TensorFlow's own attributes.
        """
        keys = {id(value): key for key, value in self.variables.items() if key.startswith(UNNAMED)}
        places: dict[str, str] = {}
        if not keys:
            return places
        for path in sorted(self.layers, key=len):  # An inner layer replaces an outer one.
            layer = self.layers[path]
            if not (path.startswith("model/") and layer.built):
                continue
            for variable in layer.variables:
                if key := keys.get(id(tf_variable(variable))):
                    places[key] = path + key.removeprefix("model")
        return places

    def _spellings(self, key: str, names: Mapping[str, str]) -> list[str]:
        segments = key.split("/")
        paths = ["/".join(segments[:length]) for length in range(2, len(segments) + 1)]
        layers_above = [path for path in paths if path in self.layers]
        if not layers_above:
            return []
        layer_names = [names[path] for path in layers_above]
        rest = key.removeprefix(layers_above[-1])
        return ["/".join(layer_names[start:]) + rest for start in range(len(layer_names))]

    def _keras3_variables(self) -> list[keras.Variable]:
        """Returns those in the layers' attributes, and then the model's. They may repeat."""
        variables = []
        for layer in self.layers.values():
            if isinstance(layer, keras.layers.Layer):
                attributes = vars(layer).values()
                variables += [value for value in attributes if isinstance(value, keras.Variable)]
        if isinstance(self.model, keras.layers.Layer):
            variables += self.model.variables
        return variables


def _owner_of(key: str) -> str:
    """Returns the path of what holds the variable with this key."""
    return key.rpartition("/")[0]


def _settings_of(part: Layer | keras.Variable) -> dict[str, object]:
    """Returns its regularizers and constraints, and a layer's public floats, such as a rate."""
    if isinstance(part, keras.Variable):
        return {name: getattr(part, name) for name in _PENALTIES}
    if isinstance(part, (*MODELS, *adapted.KINDS)):
        return {}
    return {
        name: value
        for name, value in vars(part).items()
        if name.endswith(_PENALTIES) or (not name.startswith("_") and isinstance(value, float))
    }
