"""Weight 0 is absent, and weight 2 is twice. NumPy is the reference."""

import functools

import gin
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import controller
from controller.engine.step.metric_accumulator import MetricAccumulator
from controller.solver import weighted
from tests import toy
from tests.helpers import assert_close, rows
from tests.trainers import (
    train,
)

in_both = pytest.mark.parametrize("library", toy.LIBRARIES)
SGD = {"optimizer": "sgd", "base_learning_rate": 0.1}


def sentences(length):
    random, tokens = np.random.default_rng(0), np.zeros((16, length), "int64")
    for row in tokens:
        count = random.integers(1, 8)
        row[:count] = random.integers(1, 9, count)
    return tokens, (tokens + 1) % 3


def row_weights(kind):
    return {"rows": np.tile(np.float32([0, 0, 2, 0.5]), 4), "zero": np.zeros(16, "float32")}[kind]


@gin.configurable
class Tagger(toy.Toy):
    def __init__(self, length=8, weights=None, is_weighted=True, **options):
        super().__init__(**options)
        self.length, self.weights, self.is_weighted = length, weights, is_weighted

    def build_model(self):
        return self.library.Sequential([self.library.layers.Embedding(9, 3, mask_zero=True)])

    def build_inputs(self, split, context):
        weights = row_weights(self.weights) if self.weights else None
        return controller.data.from_arrays(*sentences(self.length), weights)

    def build_losses(self, labels, outputs):
        losses = super().build_losses(labels, outputs)
        return controller.Weighted(losses) if self.is_weighted else losses


@functools.cache
def tagged(library, weights):
    """Returns the outcome that the other ways to train a Tagger must equal."""
    return train(Tagger(weights=weights, library=library), 4, SGD)


def expected_scores(table, weights):
    tokens, labels = sentences(8)
    logits, weights = table[tokens], (tokens > 0) * weights[:, None]
    losses = -np.take_along_axis(scipy.special.log_softmax(logits, -1), labels[..., None], -1)
    return {
        "loss": np.average(losses[..., 0], weights=weights),
        "accuracy": np.average(logits.argmax(-1) == labels, weights=weights),
    }


@pytest.mark.launches
@pytest.mark.parametrize(("library", "weights"), [("keras", "rows"), ("tf_keras", None)])
def test_a_weighted_loss_is_the_mean_over_the_tokens(library, weights):
    outcome = tagged(library, weights)
    table = outcome.final["model/layers/0/embeddings"]
    expected = expected_scores(table, row_weights(weights) if weights else np.ones(16))
    assert not outcome.err and outcome.scores == pytest.approx(expected, abs=1e-5)


@pytest.mark.launches
@pytest.mark.parametrize(
    ("library", "weights", "length", "accumulation_steps", "settings"),
    [
        ("keras", "rows", 32, 4, {"eval_batch_size": 3}),
        ("keras", "rows", 8, 1, {"num_virtual_cpus": 2}),
        ("tf_keras", None, 32, 1, {"eval_batch_size": 3}),
        ("tf_keras", None, 8, 2, {"num_virtual_cpus": 2}),
    ],
)
def test_a_weighted_loss_is_the_same_however_it_is_padded_or_cut(
    library, weights, length, accumulation_steps, settings
):
    solver = SGD | {"accumulation_steps": accumulation_steps}
    found = train(Tagger(length, weights, library=library), 4, solver, **settings)
    expected = tagged(library, weights)
    assert not found.err
    assert_close(found.final, expected.final)
    assert found.logs == pytest.approx(expected.logs, abs=1e-5)
    assert found.scores == pytest.approx(expected.scores, abs=1e-5)


@pytest.mark.launches
@in_both
def test_weights_that_are_all_zero_give_no_nan_and_no_update(library):
    outcome = train(Tagger(weights="zero", library=library), 4, SGD)
    assert outcome.logs["loss"] == outcome.scores["loss"] == 0
    table = "model/layers/0/embeddings"
    np.testing.assert_array_equal(outcome.final[table], outcome.initial[table])


@pytest.mark.launches
@pytest.mark.parametrize(("library", "weights"), [("keras", "rows"), ("tf_keras", None)])
def test_a_plain_loss_beside_a_mask_is_the_weighted_one(library, weights):
    plain = train(Tagger(weights=weights, is_weighted=False, library=library), 4, SGD)
    assert not plain.err and plain.scores == tagged(library, weights).scores


@pytest.mark.launches
@in_both
def test_a_row_of_weight_two_is_two_rows_and_one_of_weight_zero_is_none(library):
    def on(*data):
        class Rows(toy.Toy):
            def build_inputs(self, split, context):
                return tf.data.Dataset.from_tensor_slices(data).batch(8)

        return train(Rows(library, stochastic=False), 4, SGD)

    (x, y), weights = toy.examples(8, 0), np.array([0, 2, 1, 0, 3, 1, 0, 1])
    repeated = on(x.repeat(weights, axis=0), y.repeat(weights))
    found = on(x, np.where(weights, y, -1), weights)
    assert_close(found.final, repeated.final)
    assert found.logs == pytest.approx(repeated.logs)
    assert found.scores == pytest.approx(repeated.scores)


def test_a_metric_that_ignores_the_weights_is_refused_and_never_reported(launch):
    @gin.configurable
    class Careless(Tagger):
        def build_metrics(self, training):
            class Largest(self.library.metrics.Mean):
                def update_state(self, labels, outputs, sample_weight=None):
                    super().update_state(tf.reduce_max(outputs))

            return [Largest(name="largest")]

    careless = "Experiment.task = @Careless()"
    assert "'largest', as it ignores sample_weight" in launch(careless, expect=2).err
    launch("Experiment.task = @Tagger()", "Experiment.train_steps = 1")
    assert "'largest' is left out" in launch(careless).err
    assert rows("validation")[-1]["metrics"].keys() == {"loss"}


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1], "example 1 has -1"), ([np.nan, 1], "example 0 has nan"), ([1], "equally many rows")],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(controller.ConfigError, match=message):
        controller.data.from_arrays([1, 2], [0, 1], weights)


def scored(metric, outputs, weights=None):
    """Returns the accumulator of one batch of `sentences`, whose model is `outputs`."""
    tokens, labels = sentences(8)
    accumulator = MetricAccumulator([metric])

    @tf.function(autograph=False)
    def step(tokens, labels):
        found = outputs(tokens)
        given = weighted.for_metrics(weights, found)
        one = tf.constant(1.0)
        logs = {"labels": labels, "outputs": found, "sample_weight": given}
        accumulator.add(logs, [weighted.Ratio(one, one, one)], tf.size(labels), may_be_empty=True)

    step(tokens, labels)
    return accumulator


@in_both
@pytest.mark.parametrize("weights", [None, "rows"])
@pytest.mark.parametrize("pools", [False, True])
def test_a_metric_gets_the_mask_of_the_outputs_that_it_reads(library, pools, weights):
    k = toy.LIBRARIES[library]
    table = k.layers.Embedding(9, 3, mask_zero=True)
    x = table(tokens := k.Input((8,), dtype="int64"))
    other = k.layers.GlobalAveragePooling1D() if pools else k.layers.Dense(1)
    model = k.Model(tokens, {"tags": x, "other": other(x)})

    class OfTags(k.metrics.Mean):
        def update_state(self, labels, outputs, sample_weight=None):
            hits = tf.cast(tf.argmax(outputs["tags"], -1) == labels, tf.float32)
            super().update_state(hits, sample_weight)

    class OfBoth(OfTags):
        def update_state(self, labels, outputs, sample_weight=None):
            tags = outputs["tags"] + tf.reduce_sum(outputs["other"])
            super().update_state(labels, {"tags": tags}, sample_weight)

    given = row_weights(weights) if weights else None
    expected = expected_scores(table.get_weights()[0], np.ones(16) if given is None else given)
    found = scored(OfTags(name="accuracy"), model, given).results()
    assert found["accuracy"] == pytest.approx(expected["accuracy"])
    if given is None:
        assert ("both" in scored(OfBoth(name="both"), model).miscounted) == pools


def test_a_metric_that_finds_the_mask_itself_needs_no_weights():
    k = toy.LIBRARIES["keras"]
    table = k.layers.Embedding(9, 3, mask_zero=True)
    table.build((None, 8))

    class Unweighted(k.metrics.SparseCategoricalAccuracy):
        def update_state(self, labels, outputs):
            super().update_state(labels, outputs)

    expected = expected_scores(table.get_weights()[0], np.ones(16))
    found = scored(Unweighted(name="accuracy"), table).results()
    assert found["accuracy"] == pytest.approx(expected["accuracy"])
    assert not scored(Unweighted(), table, row_weights("rows")).results()
