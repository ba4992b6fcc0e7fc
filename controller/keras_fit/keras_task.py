"""A Task made of a compiled Keras model and its data."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import gin
import keras
import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.compat import keras_private, tf_private
from controller.compat.variables import MODELS
from controller.engine.model.loader import ScoredModel
from controller.engine.step.factory import Evaluation, factory_for
from controller.errors import ConfigError
from controller.jobs.export.preprocessing import check_code_left_out
from controller.jobs.export.saved_model import Signatures, default_signatures
from controller.jobs.predict import outputs_apart
from controller.keras_fit import inputs as keras_inputs
from controller.keras_fit.inputs import CallReading, GivenData, SplitData
from controller.keras_fit.overrides import methods, own_evaluate, own_predict
from controller.keras_fit.overrides.given_data import GivenSplits
from controller.keras_fit.replicated.step import ReplicatedStep
from controller.keras_fit.step import KerasStep, KerasStepFactory
from controller.support import checks
from controller.task import InputContext, Task
from controller.types import Batch, Model, Nest, Optimizer

_log = logging.getLogger("epicycle")


@gin.configurable
class KerasTask(Task):
    """Trains and scores by the model's own `train_step` and `test_step`, as `Model.fit` does.

    Args:
      model: A function that returns a compiled model, or the model.
      train_data: (x, y), (x, y, sample_weight), a batched `tf.data.Dataset`, a `PyDataset` or a
        generator, or a function that returns one of these.
      validation_data: The data to score, in any of the same forms.
      validation_split: The share of the last rows to validate on instead.
      class_weight: Weighs each training example by its class.
      shuffle: Whether each epoch has the rows, or a PyDataset's batches, in a new order.

    Attributes:
      given_splits: Returns the data as it was given. It calls any function for it only once.
      data: Returns each split's data, which it prepares on the first call.
      order: A number that, with the seed, picks the shuffles. Each call of `fit` has its own.
      call: How a call of `fit` reads the data, if it is for one.
      is_within_fit: Whether `controller.fit` made it, and so has run any `fit` of the model's own.
      raw: The data from which that method made this Task's, if it changed the data.
    """

    def __init__(
        self,
        model: Model | Callable[[], Model] = gin.REQUIRED,
        train_data: GivenData = gin.REQUIRED,
        validation_data: GivenData = None,
        *,
        validation_split: float = 0.0,
        class_weight: Mapping[int, float] | None = None,
        shuffle: bool = True,
    ) -> None:
        # They are kept in a closure of Epicycle's, where no checkpoint looks for variables.
        self._given = lambda: (model, train_data, validation_data)
        self._validation_split = checks.number("validation_split", validation_split or 0, at_most=1)
        if validation_data is not None and self._validation_split:
            _log.warning("validation_split has no effect beside validation_data, as in Keras.")
            self._validation_split = 0
        validates = validation_data is not None or self._validation_split
        self.eval_splits = ["validation"] if validates else []
        self._class_weights = None if class_weight is None else _checked_weights(class_weight)
        self._shuffle = checks.boolean("shuffle", shuffle)
        self.given_splits = functools.cache(self._load)
        self.data = functools.cache(self._prepare)
        self.order = 0
        self.call: CallReading | None = None
        self.is_within_fit = False
        self.raw: GivenSplits | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the loaded data out of a copy or a pickle, which loads its own."""
        return {**vars(self), "given_splits": None, "data": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.given_splits = functools.cache(self._load)
        self.data = functools.cache(self._prepare)

    def with_data(self, by_split: dict[str, SplitData]) -> "KerasTask":
        """Returns a copy of the Task that reads this data, which has been prepared."""
        task = copy.copy(self)
        task.data = functools.cache(lambda: by_split)
        return task

    def build_model(self) -> Model:
        model, _, _ = self._given()
        if callable(model) and not isinstance(model, MODELS):
            model = model()
        require_fittable(model)
        if methods.is_own(model, "fit") and not self.is_within_fit:
            raise ConfigError(
                f"{type(model).__name__} has a method fit of its own, which a KerasTask would not "
                "call. Train it with controller.fit, which does."
            )
        if self.eval_splits:
            _require_stock(model, "make_test_function")
        return model

    def build_inputs(self, split: str, context: InputContext) -> Any:
        by_split = self.data()
        data = by_split[checks.choice("The split", split, by_split)]
        if split != "train":
            return keras_inputs.for_validation(data, context, self.call)
        shuffle_key = (context.seed, self.order) if self._shuffle else None
        return keras_inputs.for_training(data, context, shuffle_key, self.call)

    @tf.autograph.experimental.do_not_convert
    def train_step(self, inputs: Batch, model: Model, optimizer: Optimizer) -> dict[str, Any]:
        if self._class_weights:
            inputs = _weighted_by_class(inputs, self._class_weights)
        return tf_private.with_autograph(model.train_step)(inputs)

    @tf.autograph.experimental.do_not_convert
    def validation_step(self, inputs: Batch, model: Model) -> dict[str, Any]:
        step = tf_private.with_autograph(model.test_step)
        strategy = model.distribute_strategy
        # Metrics that the user has made in a strategy's scope can be updated only on its replica.
        return strategy.run(step, (inputs,)) if strategy.num_replicas_in_sync == 1 else step(inputs)

    def _load(self) -> GivenSplits:
        _, train, validation = self._given()
        if callable(train):
            train = train()
        if callable(validation):
            validation = validation()
        return GivenSplits(train, validation, self._validation_split)

    def _prepare(self) -> dict[str, SplitData]:
        given = self.given_splits()
        _refuse_grain("The training data", given.train)
        _refuse_grain("validation_data", given.validation)
        parts = keras_inputs.prepare("The training data", given.train, self._validation_split)
        if given.validation is not None:
            model, _, _ = self._given()
            validation = given.validation
            if isinstance(model, MODELS):
                validation = own_evaluate.validation_data_for_model(model, given)
            parts += keras_inputs.prepare("validation_data", validation)
        return dict(zip(["train", *self.eval_splits], parts, strict=True))


class _Factory(KerasStepFactory):
    """Makes a KerasTask's steps, and scores through any `evaluate` of the model's own."""

    task: KerasTask

    def _step_class(self, replicas: Replicas) -> type[KerasStep]:
        return ReplicatedStep if self.task.call and replicas.count > 1 else KerasStep

    def describe_evaluation(self, model: Model) -> str:
        if not methods.is_own(model, "evaluate"):
            return ""
        return methods.digest_of(model, "evaluate")

    def evaluate(self, model: Model, evaluation: Evaluation) -> dict[str, float]:
        if not methods.is_own(model, "evaluate"):
            return evaluation.score()
        return own_evaluate.run(model, evaluation, self.task.given_splits())


def _signatures(task: KerasTask, scored: ScoredModel) -> Signatures | None:
    if not methods.is_own(scored.model, "predict"):
        return None
    return own_predict.signatures(scored, task.raw or task.given_splits())


def _check_predict_left_out(task: KerasTask, scored: ScoredModel) -> None:
    if methods.is_own(scored.model, "predict"):
        own_predict.require_same_as_call(scored, task.raw or task.given_splits())


def _outputs(task: KerasTask, scored: ScoredModel, split: str) -> Nest | None:
    if not methods.is_own(scored.model, "predict"):
        return None
    checks.choice("The split", split, task.data())
    return own_predict.outputs_for_split(scored, split, task.given_splits(), task.raw)


factory_for.register(KerasTask, _Factory)
default_signatures.register(KerasTask, _signatures)
check_code_left_out.register(KerasTask, _check_predict_left_out)
outputs_apart.register(KerasTask, _outputs)


def require_fittable(model: Model) -> Model:
    """Returns the model, or raises if Epicycle could not train it as its own `fit` would."""
    if not isinstance(model, MODELS):
        raise checks.reject("The model", model, "a compiled Keras 3 or tf_keras Model")
    if not keras_private.is_compiled(model):
        raise ConfigError(f"The model {model.name!r} is not compiled. Call its compile first.")
    _require_stock(model, "make_train_function")
    return model


def _require_stock(model: Model, method: str) -> None:
    """Refuses a model that overrides this method."""
    if methods.is_own(model, method):
        raise ConfigError(
            f"{type(model).__name__} has a method {method} of its own, which would not be "
            "called. Move what it does into train_step, test_step, a callback or the data."
        )


def _refuse_grain(name: str, given: GivenData) -> None:
    """Refuses a dataset of Grain's, whose position and random draws no checkpoint could hold."""
    x, _, _ = keras.utils.unpack_x_y_sample_weight(given)
    if any(base.__module__.partition(".")[0] == "grain" for base in type(x).__mro__):
        raise ConfigError(
            f"{name} is a Grain dataset, which a restart could not take up. Give the examples as "
            "arrays, lists or a tf.data.Dataset."
        )


def _checked_weights(class_weight: Mapping[int, float]) -> dict[int, float]:
    try:
        return {int(label): float(weight) for label, weight in class_weight.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise checks.reject(
            "class_weight", class_weight, "a dict from class ids to weights"
        ) from error


def _weighted_by_class(inputs: Batch, by_class: Mapping[int, float]) -> Batch:
    """Returns the batch with each example's weight multiplied by that of its class, or by 1."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(inputs)
    if not isinstance(y, tf.Tensor) or y.dtype == tf.string:
        raise ConfigError("class_weight needs one array of labels. Use sample_weight instead.")
    labels = tf.cast(y, tf.float32)
    if y.shape.rank > 1:
        is_column = y.shape[-1] == 1  # Otherwise the labels are one-hot.
        labels = labels[..., 0] if is_column else tf.cast(tf.argmax(labels, -1), tf.float32)
    floatx = keras.config.floatx()
    is_of_class = tf.equal(tf.round(labels)[..., None], list(map(float, by_class)))
    weights = tf.reduce_sum(tf.cast(is_of_class, floatx) * list(by_class.values()), axis=-1)
    weights = tf.where(tf.reduce_any(is_of_class, axis=-1), weights, 1.0)
    if sample_weight is not None:
        while sample_weight.shape.rank > weights.shape.rank:
            sample_weight = tf.squeeze(sample_weight, -1)
        while sample_weight.shape.rank < weights.shape.rank:
            sample_weight = sample_weight[..., None]
        weights *= tf.cast(sample_weight, floatx)
    return x, y, weights
