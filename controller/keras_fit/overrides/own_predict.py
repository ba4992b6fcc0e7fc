"""Has a run's predictions and exports give what a model's own `predict` gives, for raw input."""

import contextlib
import copy
import io
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from controller.compat import graphs, overrides_private, tf_private
from controller.engine.inputs.dataset_position import PYTHON_OPS
from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.jobs.export import export_shapes, saved_model
from controller.keras_fit import inputs
from controller.keras_fit.inputs import GivenData
from controller.keras_fit.overrides import given_data, methods
from controller.keras_fit.overrides.given_data import GivenSplits
from controller.solver import steps
from controller.support.messages import describe_failure
from controller.types import Batch, Model, Nest

_ALL_ROWS = 2**31 - 1


def predict(model: Model, x: GivenData) -> Any:
    """Returns `model.predict(x)`, without its progress bar. An own version may lack `verbose`."""
    with contextlib.redirect_stdout(io.StringIO()):
        return model.predict(x)


def outputs_for_split(
    scored: ScoredModel, split: str, given: GivenSplits, raw: GivenSplits | None
) -> Nest | None:
    """Returns `predict`'s outputs for a split, or None if the model gives those on its batches.

    Args:
      given: The data that was trained on.
      raw: What the model's own `fit` made that from, if it did.
    """
    model = scored.model
    x, _, _ = (raw or given).of(split)
    if raw and _only_preprocesses(model, _raw_sample(scored, raw)):
        prepared, _, _ = given.of(split)
        if _is_prepared_as_by_predict(model, raw=x, prepared=prepared):
            return None
    if x is None or inputs.is_generator(x):
        raise ConfigError(
            f"{type(model).__name__} has a predict of its own, and the examples that it would take "
            f"for the {split!r} split are not at hand. Give them in the place of the split's name, "
            "as in history.run.predict(x)."
        )
    if isinstance(x, tf.data.Dataset) and x.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ConfigError(f"The {split!r} data set never ends. Predict one with no repeat().")
    return predict(model, x)


def signatures(scored: ScoredModel, splits: GivenSplits) -> saved_model.Signatures:
    """Returns signatures that hold the model's `predict`, once it is seen to give the same there.

    Args:
      splits: Data of the kind that `predict` takes.
    """
    model = scored.model
    sample = _raw_sample(scored, splits)
    faults: list[Exception] = []
    # Some methods take only tensors, and others can build a graph only around a dataset.
    for as_given in (_as_it_is, tf.data.Dataset.from_tensors):
        function = _as_tensorflow(model, as_given)
        try:
            _require_faithful(model, function, sample)
        except Exception as error:
            faults.append(error)
        else:
            return saved_model.signatures_of(function, model, _open_spec(sample), sample)
    raise ConfigError(
        f"{type(model).__name__}.predict cannot go into a SavedModel: "
        f"{describe_failure(faults[0])}\nWrite it with TensorFlow's ops or keras.ops in the place "
        "of NumPy's, or export with format='keras'."
    ) from faults[0]


def require_same_as_call(scored: ScoredModel, splits: GivenSplits) -> None:
    """Refuses to export the bare call, if that takes what `predict` takes and answers otherwise."""
    model = scored.model
    sample = _raw_sample(scored, splits)
    try:
        outputs = model(sample, training=False)
    except (ValueError, TypeError, tf.errors.OpError):
        return  # So the export's users get an error too, as for text in the place of token ids.
    if not _are_close(outputs, predict(model, given_data.as_numpy(sample)), tolerance=1e-2):
        scored.acceptance.require(
            f"This format holds only the model's call, and {type(model).__name__}.predict gives "
            "other results for the same input, as when it scales images first.",
            "Export a SavedModel, or make that step a layer of the model.",
        )


def _raw_sample(scored: ScoredModel, splits: GivenSplits) -> Nest:
    """Returns a few examples as `predict` takes them. A generator's are the reader's."""
    x, _, _ = splits.of("train")
    sample = given_data.sample_of(x)
    if sample is None:
        sample, _, _ = keras.utils.unpack_x_y_sample_weight(scored.built.reader.sample)
    return sample


def _only_preprocesses(model: Model, sample: Nest) -> bool:
    """Returns whether `predict` returns what the model's call gives, whatever it does before."""
    if methods.is_own(model, "predict_step"):
        return False
    if _has_keras_hubs_predict(model):
        return True
    results = []

    def note_result(*args: Any, **kwargs: Any) -> Any:
        result = methods.library_of(model).Model.predict(model, *args, **kwargs)
        results.append((result, copy.deepcopy(result)))  # It may yet be changed in place.
        return result

    with methods.intercepting(model, "predict", note_result):
        returned = predict(model, given_data.as_numpy(sample))
    return any(
        returned is result and _are_close(result, at_first, tolerance=0)
        for result, at_first in results
    )


def _has_keras_hubs_predict(model: Model) -> bool:
    has_one_version = len(methods.own_versions(model, "predict")) == 1
    return has_one_version and overrides_private.pipeline_class_of(model) is not None


def _is_prepared_as_by_predict(model: Model, *, raw: GivenData, prepared: GivenData) -> bool:
    """Returns whether `fit` did to a split's features what `predict` would, by a few of them.

    It may have augmented them, or left the validation data for `evaluate` to prepare.
    """
    if _has_keras_hubs_predict(model):
        return True
    if raw is prepared:  # The model may not even take them as they are.
        return False
    raw_sample = given_data.sample_of(raw)
    sample = given_data.sample_of(prepared)
    if raw_sample is None or sample is None:
        return False
    expected = predict(model, given_data.as_numpy(raw_sample))
    return _are_close(model(sample, training=False), expected, tolerance=1e-4)


def _as_tensorflow(model: Model, as_given: Callable[[Nest], GivenData]) -> Callable[[Nest], Nest]:
    """Returns the model's `predict` as a function that can be traced.

    Args:
      as_given: Turns a batch of features into the argument of `predict`.
    """
    pipeline_class = overrides_private.pipeline_class_of(model)

    def predict_batch(batch: Batch) -> Nest:
        if pipeline_class:
            # KerasHub's predict maps this over a dataset, which an export is better without.
            parts = keras.utils.unpack_x_y_sample_weight(batch)
            batch = tf_private.with_autograph(model.preprocess_samples)(*parts)
        return tf_private.with_autograph(model.predict_step)(batch)

    def in_place_of_keras(x: GivenData, *_: Any, **__: Any) -> Nest:
        if not isinstance(x, tf.data.Dataset):
            return predict_batch(x if tf.is_tensor(x) or isinstance(x, dict) else (x,))
        outputs = x.map(lambda *batch: predict_batch(batch))
        return outputs.unbatch().batch(_ALL_ROWS).get_single_element()

    @tf.autograph.experimental.do_not_convert
    def function(features: Nest) -> Nest:
        with methods.intercepting(model, "predict", in_place_of_keras, base=pipeline_class):
            return model.predict(as_given(features))

    return function


def _require_faithful(model: Model, function: Callable[[Nest], Nest], sample: Nest) -> None:
    """Raises unless the function's graph is all TensorFlow's, and gives what `predict` gives."""
    traced = tf.function(function).get_concrete_function(_open_spec(sample))
    if graphs.ops_in(traced) & PYTHON_OPS:
        raise ConfigError("It calls Python from its graph, as tf.py_function does.")
    with overrides_private.batching_with_tf_data(model):  # Under Grain it rounds resized images.
        expected = predict(model, given_data.as_numpy(sample))
    # `predict` may use XLA, or on a GPU other kernels.
    if not _are_close(traced(sample), expected, tolerance=1e-2):
        raise ConfigError("As a graph, it gives other outputs than it does on arrays.")


def _are_close(first: Nest, second: Nest, tolerance: float) -> bool:
    """Returns whether two results have the same shapes and values, floats within `tolerance`."""
    ours = _as_arrays(first)
    theirs = _as_arrays(second)
    if [array.shape for array in ours] != [array.shape for array in theirs]:
        return False
    return all(
        np.allclose(one, other, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
        if one.dtype.kind == "f"
        else np.array_equal(one, other)
        for one, other in zip(ours, theirs, strict=True)
    )


def _as_arrays(result: Nest) -> list[np.ndarray]:
    leaves = tf.nest.flatten(result, expand_composites=True)
    tensors = [tf.convert_to_tensor(leaf) for leaf in leaves if leaf is not None]
    return [np.asarray(tensor) for tensor in steps.in_full_precision(tensors)]


def _open_spec(sample: Nest) -> Nest:
    """Returns the spec of a batch like `sample`, of any size."""
    return export_shapes.resized(tf.nest.map_structure(tf.type_spec_from_value, sample), None)


def _as_it_is(features: Nest) -> Nest:
    return features
