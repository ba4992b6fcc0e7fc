"""Import this from a gin file to bind Keras's optimizers and schedules by name.

It is not imported unasked, since users register names such as `Adam` themselves.
"""

import inspect
from types import ModuleType

import gin
import keras
import tf_keras


def _register(module: ModuleType, name: str, marker: str) -> None:
    for class_name, kind in inspect.getmembers(module, inspect.isclass):
        if hasattr(kind, marker):
            gin.external_configurable(kind, class_name, module=name)


_register(keras.optimizers, "keras.optimizers", "apply_gradients")
_register(tf_keras.optimizers, "tf_keras.optimizers", "apply_gradients")
# These serve either library's optimizers.
_register(keras.optimizers.schedules, "keras.optimizers.schedules", "get_config")
