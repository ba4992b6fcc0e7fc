"""Scores a split through a model's own `evaluate`, which is how Keras's `fit` validates."""

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn

from controller.cluster.workers import Workers
from controller.compat import keras_compat, overrides_private
from controller.compat.variables import VariableNamer
from controller.engine.step.factory import Evaluation
from controller.errors import ConfigError
from controller.hooks.keras_callbacks.adapter import as_keras_logs
from controller.keras_fit.inputs import GivenData
from controller.keras_fit.overrides import given_data, methods
from controller.keras_fit.overrides.given_data import GivenSplits
from controller.keras_fit.replicated import session
from controller.runners.base import flatten_metrics
from controller.types import Callback, Model

_PARTS = ("x", "y", "sample_weight")
_OF_TF_KERAS = {"max_queue_size": 10, "workers": 1, "use_multiprocessing": False}


class _Reached(BaseException):
    """Ends a call of `evaluate` at its `super()`. No `except Exception` on the way catches it."""

    def __init__(self, data: GivenData) -> None:
        super().__init__()
        self.data = data


def validation_data_for_model(model: Model, given: GivenSplits) -> GivenData:
    """Returns the validation data in a form that the model can be called on.

    A `fit` may leave it raw for `evaluate` to preprocess, as that of older KerasHubs does. If it
    looks unlike the training data, the method is therefore run as far as its `super()`.
    """
    if not methods.is_own(model, "evaluate") or not _looks_unlike_training(given):
        return given.validation

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        if kwargs.pop(overrides_private.USES_VALIDATION_DATA, False):
            raise _Reached(given.validation)
        of_keras = methods.library_of(model).Model.evaluate
        arguments = inspect.signature(of_keras).bind(model, *args, **kwargs).arguments
        raise _Reached(tuple(map(arguments.get, _PARTS)))

    of_data = dict(zip(_PARTS, given.of("validation"), strict=True))
    try:
        with methods.intercepting(model, "evaluate", stop):
            _call_as_fit_does(model, **of_data, batch_size=None, steps=None, callbacks=None)
    except _Reached as reached:
        return reached.data
    return given.validation


def run(model: Model, evaluation: Evaluation, given: GivenSplits) -> dict[str, float]:
    """Calls the model's `evaluate` on a split, and returns the scores that it gives."""
    of_data = dict(zip(_PARTS, given.of(evaluation.split), strict=True))
    is_batched = given_data.yields_batches(of_data["x"])
    of_data["batch_size"] = None if is_batched else evaluation.batch_size
    of_keras = methods.library_of(model).Model.evaluate
    has_other_workers = Workers.of(model.distribute_strategy).count > 1
    settings = _plain_attributes(model)

    def score(*args: Any, **kwargs: Any) -> Any:
        wants_the_split = kwargs.pop(overrides_private.USES_VALIDATION_DATA, False)
        bound = inspect.signature(of_keras).bind(model, *args, **kwargs)
        needs_keras = not wants_the_split or _plain_attributes(model) != settings
        if needs_keras and has_other_workers:
            raise ConfigError(
                f"{type(model).__name__}.evaluate scores other data or changes the model first, "
                "and Keras would wait for ever for the other workers. Do that in test_step."
            )
        # Only Keras can read data of the method's own making, or trace with what it has just set.
        if needs_keras:
            if wants_the_split:
                bound.arguments.update(of_data, steps=evaluation.num_steps, verbose=0)
            with session.metrics_given_back(model):
                return of_keras(*bound.args, **bound.kwargs)
        logs = as_keras_logs(evaluation.score())
        if bound.arguments.get("return_dict"):
            return logs
        return overrides_private.logs_as_list(model, logs)

    callbacks = _callbacks_for(model, evaluation)
    with methods.intercepting(model, "evaluate", score):
        logs = _call_as_fit_does(model, **of_data, steps=evaluation.num_steps, callbacks=callbacks)
    if not isinstance(logs, Mapping):
        raise ConfigError(
            f"{type(model).__name__}.evaluate returned {type(logs).__name__}. To validate, fit "
            "calls it with return_dict=True, and it must then return a dict of scores."
        )
    scores = flatten_metrics(logs)
    listener = evaluation.listener
    if evaluation.step is not None and not listener.has_seen_evaluation(evaluation.step):
        # The method has left out the callbacks, and the loop would evaluate again for their sake.
        listener.before_evaluation()
        listener.after_evaluation(evaluation.step, scores)
    return scores


def _call_as_fit_does(model: Model, **arguments: Any) -> Any:
    """Calls `evaluate` with these arguments, and with those that Keras's `fit` always adds."""
    arguments |= {"return_dict": True, overrides_private.USES_VALIDATION_DATA: True}
    if not keras_compat.is_keras3(model):
        arguments |= _OF_TF_KERAS
    # With several workers, the instance has a stand-in that refuses a callback's evaluation.
    return type(model).evaluate(model, **arguments)


def _looks_unlike_training(given: GivenSplits) -> bool:
    """Returns whether the two splits' features are known to differ in number, kind or shape."""
    in_training = given_data.describe_features(given.of("train")[0])
    in_validation = given_data.describe_features(given.of("validation")[0])
    if in_training is None or in_validation is None:
        return False
    if len(in_training) != len(in_validation):
        return True
    return not all(
        is_text == is_text_too and shape.is_compatible_with(other_shape)
        for (is_text, shape), (is_text_too, other_shape) in zip(
            in_training, in_validation, strict=True
        )
    )


def _callbacks_for(model: Model, evaluation: Evaluation) -> Callback:
    """Returns a CallbackList that shows the run's listener a pass which Keras itself makes."""
    listener = evaluation.listener

    def on_end(logs: Mapping[str, Any]) -> None:
        if evaluation.step is not None:
            listener.after_evaluation(evaluation.step, flatten_metrics(logs))

    def on_batch_end(number: int, logs: Mapping[str, Any]) -> None:
        if listener.watches_batches:
            listener.after_test_batch(number, flatten_metrics(logs))

    callbacks = methods.library_of(model).callbacks
    forwarding = callbacks.LambdaCallback(
        on_test_begin=lambda logs: listener.before_evaluation(),
        on_test_batch_begin=lambda number, logs: listener.before_test_batch(number),
        on_test_batch_end=on_batch_end,
        on_test_end=on_end,
    )
    return callbacks.CallbackList([forwarding], model=model)


def _plain_attributes(model: Model) -> dict[str, object]:
    """Returns the flags, numbers and text on the model's layers, which a trace takes as fixed."""
    namer = VariableNamer()
    namer.name("model", model)
    return {
        f"{path}/{name}": value
        for path, layer in namer.layers.items()
        for name, value in vars(layer).items()
        if isinstance(value, int | float | str)
    }
