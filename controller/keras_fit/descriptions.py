"""Describes a compiled model's settings as text, which a run stores and later calls compare."""

from collections.abc import Mapping

from controller.compat import keras_compat, optimizers_private
from controller.compat.variables import OPTIMIZERS, VariableNamer
from controller.types import Layer, Model, Optimizer

# Keras numbers these by how many objects the process has made so far.
_NUMBERED_KEYS = ("name", "shared_object_id")


def optimizers_of(model: Model) -> dict[str, Optimizer]:
    """Returns the optimizers anywhere in a model, by their paths in it."""
    by_path = _walk(model).optimizers
    return {path.removeprefix("model/"): optimizer for path, optimizer in by_path.items()}


def count_optimizer_steps(model: Model) -> int:
    """Returns how many updates have been made by the optimizers that the model's step may use."""
    optimizers = optimizers_of(model)
    if keras_compat.has_stock_train_step(model):  # An inner model may have been compiled too.
        optimizers = {"optimizer": model.optimizer}
    stock = [optimizer for optimizer in optimizers.values() if isinstance(optimizer, OPTIMIZERS)]
    return sum(int(optimizer.iterations.numpy()) for optimizer in stock)


def describe_call(model: Model, arguments: Mapping[str, object]) -> dict[str, str]:
    """Returns the loss, the stock layers' settings, `arguments` and the optimizers' settings."""
    found: dict[str, object] = {"loss": getattr(model, "loss", None)}
    for path, layer in _walk(model).layers.items():
        if keras_compat.is_stock(layer):
            found |= {f"{path}.{name}": value for name, value in _settings_of(layer).items()}
    found.update(arguments)
    for path, optimizer in optimizers_of(model).items():
        config = optimizer.get_config() if hasattr(optimizer, "get_config") else {}
        found[path] = type(optimizer)
        found |= {f"{path}.{name}": value for name, value in config.items() if name != "name"}
    return {name: _as_text(value) for name, value in found.items()}


def describe_compiled(model: Model) -> dict[str, object]:
    """Returns the optimizer, the rate and the loss, under the Solver's names for them."""
    found: dict[str, object] = {"compile.loss": _as_text(getattr(model, "loss", None))}
    optimizers = {
        path: optimizer
        for path, optimizer in optimizers_of(model).items()
        if isinstance(optimizer, OPTIMIZERS)
    }
    if len(optimizers) > 1 and not keras_compat.has_stock_train_step(model):
        optimizers.pop("optimizer", None)  # It is the default of a `compile` that was given none.
    for path, outermost in optimizers.items():
        owner = "Solver" if len(optimizers) == 1 else f"{path}/Solver"
        optimizer = keras_compat.parts_of(outermost)[0]
        rate = optimizers_private.configured_learning_rate(optimizer)
        found[f"{owner}.optimizer"] = type(optimizer).__name__.lower()
        found[f"{owner}.learning_policy"] = _as_text(rate) if callable(rate) else "constant"
        first_rate = float(keras_compat.learning_rate(optimizer))
        found[f"{owner}.base_learning_rate"] = float(format(first_rate, ".7g"))
    return found


def _walk(model: Model) -> VariableNamer:
    """Returns a namer that has come across all of a model's layers and optimizers."""
    namer = VariableNamer()
    namer.name("model", model)
    return namer


def _settings_of(layer: Layer) -> dict[str, object]:
    """Returns a layer's activation and its public floats, such as a dropout rate."""
    settings: dict[str, object] = {
        name: value
        for name, value in vars(layer).items()
        if not name.startswith("_") and isinstance(value, float)
    }
    if activation := vars(layer).get("activation"):
        settings["activation"] = activation
    return settings


def _as_text(value: object) -> str:
    """Returns a value as text that has no address in it, and no name that Keras numbers."""
    if isinstance(value, Mapping):
        items = (
            f"{key}: {_as_text(item)}" for key, item in value.items() if key not in _NUMBERED_KEYS
        )
        return "{" + ", ".join(sorted(items)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_text, value)) + "]"
    is_instance = not isinstance(value, type)  # A class of tf_keras's may have a stock metaclass.
    if is_instance and keras_compat.is_stock(value) and hasattr(value, "get_config"):
        return type(value).__name__ + _as_text(value.get_config())
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    return format(value, ".7g") if isinstance(value, float) else str(value)
