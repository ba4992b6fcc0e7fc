"""Keras's private side of `evaluate`. KerasHub's is in tests/keras_fit/real_keras_hub.py."""

import inspect

import keras
import pytest
import tf_keras

from controller.compat import overrides_private
from tests.fitting import network, table


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_evaluate_is_called_and_answers_as_we_assume(k):
    assert f"{overrides_private.USES_VALIDATION_DATA}=True" in inspect.getsource(k.Model.fit)
    model = network(k, metrics=["accuracy"], run_eagerly=True)
    logs = model.evaluate(*table(), verbose=0, return_dict=True)
    assert overrides_private.logs_as_list(model, logs) == model.evaluate(*table(), verbose=0)


def test_what_is_for_keras_hub_leaves_other_models_alone():
    model = network()
    assert overrides_private.pipeline_class_of(model) is None
    with overrides_private.batching_with_tf_data(model):
        overrides_private.forget_seen_words(model.layers)
