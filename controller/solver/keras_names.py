"""Import this from a gin file to bind Keras's optimizers and schedules by name.

It is not imported unasked, since users register names such as `Adam` themselves.
"""

import inspect
from types import ModuleType

import gin
import keras
import tf_keras


def _register(module: ModuleType, gin_module: str, *, with_method: str) -> None:
    """Registers under `gin_module` each class in `module` that has this method."""
    for class_name, cls in inspect.getmembers(module, inspect.isclass):
        if hasattr(cls, with_method):
            gin.external_configurable(cls, class_name, module=gin_module)


_register(keras.optimizers, "keras.optimizers", with_method="apply_gradients")
_register(tf_keras.optimizers, "tf_keras.optimizers", with_method="apply_gradients")
# These serve either library's optimizers.
_register(keras.optimizers.schedules, "keras.optimizers.schedules", with_method="get_config")
