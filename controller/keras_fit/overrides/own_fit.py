"""Runs a model's own `fit`, with `controller.fit` in the place of its `super().fit`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from controller.compat import overrides_private
from controller.compat.variables import MODELS, VariableNamer
from controller.engine.checksums import Checksum
from controller.errors import ConfigError
from controller.experiment import Experiment
from controller.fingerprints import members
from controller.keras_fit.overrides import methods
from controller.keras_fit.overrides.given_data import GivenSplits
from controller.keras_fit.run import FitRun
from controller.types import Callback, Model

_REMEDY = (
    "End it with super().fit(...), and move a training loop of its own into train_step or a "
    "callback."
)


def applies_to(model: object) -> bool:
    """Returns whether it is a Keras model with a `fit` of its own."""
    return isinstance(model, MODELS) and methods.is_own(model, "fit")


def run(
    fit: Callable[..., Callback], model: Model, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Calls the model's `fit` with the script's arguments, and returns what that returns.

    Args:
      fit: What trains, with the signature of `controller.fit`. It is called for each `super().fit`.
      args, kwargs: The arguments of `controller.fit` after the model, as the script wrote them.
    """
    name = type(model).__name__
    if methods.is_intercepted(model):
        raise ConfigError(f"{name}.fit calls controller.fit, which has called it. {_REMEDY}")
    if not _may_reach_keras(model):
        raise ConfigError(
            f"{name}.fit does not call super().fit, so no run would see it. {_REMEDY}"
        )
    ours = {key: kwargs[key] for key in kwargs.keys() & _keywords_to_keep(fit, model)}
    if "fork_from" not in ours:  # The model's `fit` may have a parameter of this name too.
        ours.pop("checkpoint", None)
    theirs = {key: value for key, value in kwargs.items() if key not in ours}
    inspect.signature(fit).bind(model, **ours)  # A missing model_dir shows before anything runs.
    outer = _by_name(model, args, theirs)
    returned: list[tuple[Callback, str]] = []  # Each call's History, and its weights' checksum.

    def train(*inner_args: Any, **inner_kwargs: Any) -> Callback:
        history = fit(model, *inner_args, **ours | inner_kwargs)
        if isinstance(history.run, FitRun):
            inner = inspect.signature(fit).bind_partial(model, *inner_args, **inner_kwargs)
            history.run.note_raw_data(_raw_splits(model, outer, inner.arguments))
        returned.append((history, _checksum_of(model)))
        return history

    with overrides_private.batching_with_tf_data(model), methods.intercepting(model, "fit", train):
        result = model.fit(*args, **theirs)
    if not returned:
        raise ConfigError(
            f"{name}.fit returned without calling super().fit, so the run holds nothing of what it "
            f"did. {_REMEDY}"
        )
    history, checksum = returned[-1]
    if isinstance(history.run, FitRun) and checksum != _checksum_of(model):
        history.run.note_weights_changed_by(f"{name}.fit")
    return result


def _may_reach_keras(model: Model) -> bool:
    """Returns False if the code of the model's `fit` shows that it never calls `super().fit`."""
    versions = methods.own_versions(model, "fit")
    if not versions or not all(map(members.is_the_users, versions)):
        return True  # A library's code is not read.
    reading = methods.read_code(model, "fit")
    uses_super = any("super" in body.code.co_names for body in reading.bodies)
    return uses_super and "fit" in reading.called | reading.texts


def _keywords_to_keep(fit: Callable[..., Callback], model: Model) -> set[str]:
    """Returns the names of the arguments that are for the run, and not for the model's `fit`."""
    of_keras = inspect.signature(methods.library_of(model).Model.fit).parameters
    settings = inspect.signature(Experiment).parameters.keys() - of_keras.keys()
    for version in methods.own_versions(model, "fit"):
        settings -= inspect.signature(version).parameters.keys()
    if inspect.getfullargspec(inspect.unwrap(type(model).fit)).varkw:
        settings -= methods.read_code(model, "fit").texts  # As in `kwargs.pop("seed")`.
    return settings | set(inspect.getfullargspec(fit).kwonlyargs)


def _by_name(model: Model, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of the model's `fit` by name. The data is "x", whatever it calls it."""
    names = inspect.getfullargspec(inspect.unwrap(type(model).fit)).args[1:]
    arguments = dict(zip(names, args, strict=False)) | dict(kwargs)
    if args:
        arguments.setdefault("x", args[0])
    elif names:
        arguments.setdefault("x", kwargs.get(names[0]))
    return arguments


def _raw_splits(
    model: Model, outer: Mapping[str, Any], inner: Mapping[str, Any]
) -> GivenSplits | None:
    """Returns the data that the model's `fit` was given, unless it passed that on as it was."""
    if outer.get("x") is None or outer["x"] is inner.get("x"):
        return None
    share = outer.get("validation_split") or 0
    is_split_as_in_keras = share == inner.get("validation_split") or bool(
        overrides_private.pipeline_class_of(model)
    )
    return GivenSplits(
        train=(outer["x"],),
        validation=outer.get("validation_data"),
        validation_split=share if is_split_as_in_keras else 0,
    )


def _checksum_of(model: Model) -> str:
    """Returns a checksum of the model's weights. Seeds are left out, since any call moves them."""
    variables = VariableNamer().name_model(model).values()
    return Checksum(variable for variable in variables if variable.dtype.is_floating)()
