"""All that a model and its Task compute with, by the keys that it has in a checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from controller.compat import adapted, keras_compat, keras_private
from controller.compat.variables import MODELS, VariableNamer, tf_variable
from controller.task import Task

_PENALTIES = ("regularizer", "constraint")


class ModelParts:
    """As they are now: a layer that is built later has no variables here.

    Attributes:
      variables: Those that evaluation and export depend on.
      on_helpers: The keys of those among them that are on plain objects or in closures.
      layers: Every layer, the model too.
      adaptable: The layers that have an `adapted.State`.
      namer: For naming further variables, which then are none of these.
    """

    def __init__(self, model: Any, task: Task) -> None:
        self.model, self.task, self.namer = model, task, VariableNamer()
        named = self.namer.name_model(model) | self.namer.name_task(task)
        on_helpers = self.namer.name_helpers()
        self.on_helpers = set(on_helpers)
        self.layers = dict(self.namer.layers)
        self.optimizers = dict(self.namer.optimizers)
        self.adaptable = {
            path: layer for path, layer in self.layers.items() if isinstance(layer, adapted.KINDS)
        }
        # A lookup's variables are replaced when it is adapted, and are part of its State.
        lookups = {path for path, each in self.layers.items() if isinstance(each, adapted.LOOKUPS)}
        self.variables: dict[str, tf.Variable] = {
            key: variable
            for key, variable in (named | on_helpers).items()
            if key.rpartition("/")[0] not in lookups
        }

    def adapted_tensors(self) -> dict[str, tf.Tensor]:
        return {
            f"{path}/{name}": value
            for path, layer in self.adaptable.items()
            for name, value in adapted.state_of(layer).items()
        }

    def model_weights(self) -> dict[str, tf.Variable]:
        """The model's variables without its random state, or that of its stateful RNNs."""
        carried = set(map(id, keras_compat.recurrent_states(self.model)))
        return {
            key: variable
            for key, variable in self.variables.items()
            if key.startswith("model/") and id(variable) not in carried
            if not (key.endswith("/state") and variable.dtype.is_integer)
        }

    def of_metrics(self) -> dict[str, tf.Variable]:
        """The variables of the metrics that the Task keeps."""
        return {
            f"metrics/{path}/{place}": tf_variable(variable)
            for path, metric in self.namer.metrics.items()
            if path.startswith("task/")
            for place, variable in enumerate(metric.variables)
        }

    def settings(self) -> dict[str, Any]:
        """What training depends on and no checkpoint holds, as far as attributes show it."""
        found = {f"task/{name}": value for name, value in vars(self.task).items()}
        for key, each in self.freezable().items():
            if isinstance(each, keras.Variable):
                found |= {f"{key}/{name}": getattr(each, name) for name in _PENALTIES}
            elif not isinstance(each, (*MODELS, *adapted.KINDS)):
                found |= {
                    f"{key}/{name}": value
                    for name, value in vars(each).items()
                    if name.endswith(_PENALTIES) or (name[0] != "_" and isinstance(value, float))
                }
        return found

    def unknown_keys(self, saved: Iterable[str]) -> set[str]:
        """Those of a checkpoint's keys for the model and the Task that have no place here."""
        return {
            key
            for key in saved
            if key.startswith(("model/", "task/")) and key not in self.variables
            if key.rpartition("/")[0] not in self.adaptable
            if not key.endswith("/steps_per_execution")  # Format 1 has this counter of tf_keras's.
        }

    def with_layer_names(
        self, keys: Iterable[str], names: Mapping[str, str]
    ) -> dict[str, list[str]]:
        """For each key, its other spellings: from each layer above it down, by `names`."""
        spellings = {}
        for key in keys:
            parts = key.split("/")
            above = [n for n in range(2, len(parts) + 1) if "/".join(parts[:n]) in self.layers]
            by_name = [names["/".join(parts[:n])] for n in above]
            rest = parts[above[-1] :] if above else []
            spellings[key] = ["/".join([*by_name[n:], *rest]) for n in range(len(by_name))]
        return spellings

    def blank_layers(self) -> list[str]:
        return [path for path, layer in self.layers.items() if adapted.is_blank(layer)]

    def freezable(self) -> dict[str, Any]:
        """The layers, and the Keras 3 variables, which can be frozen one by one."""
        keys = {id(variable): key for key, variable in self.variables.items()}
        roots = (each for each in self.layers.values() if isinstance(each, keras.layers.Layer))
        own = (v for layer in roots for v in vars(layer).values() if isinstance(v, keras.Variable))
        of_model = self.model.variables if isinstance(self.model, keras.layers.Layer) else ()
        variables = {keys.get(id(tf_variable(each))): each for each in (*own, *of_model)}
        return {**self.layers, **{key: each for key, each in variables.items() if key}}

    def trainable(self) -> dict[str, bool]:
        return {key: bool(each.trainable) for key, each in self.freezable().items()}

    def set_trainable(self, flags: Mapping[str, bool]) -> None:
        for key, each in self.freezable().items() if flags else ():
            if key in flags:
                keras_private.set_trainable_alone(each, flags[key])

    def constants(self) -> tuple[Any, ...]:
        """Equal for as long as a trace of the model stays right."""
        copied = {
            f"{path}/{place}": tf.convert_to_tensor(variable)
            for path, layer in self.layers.items()
            if adapted.copies_its_variables(layer)
            for place, variable in enumerate(layer.non_trainable_weights)
            if tf.is_tensor(variable)
        }
        return id(self.model), self.trainable(), adapted.digest(self.adapted_tensors() | copied)

    def describe(self, path: str) -> str:
        """A layer as users know it: for the lookup inside a TextVectorization, the latter."""
        outer = path.removesuffix("/lookup_layer")
        return f"{outer} ({self.layers.get(outer, self.layers[path]).name})"
