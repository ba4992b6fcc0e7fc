"""Weight 0 is absent, and weight 2 is twice. NumPy is the reference."""

import gin
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import controller
from tests import toy
from tests.helpers import assert_close, history, rows, tensors

in_both = pytest.mark.parametrize("library", toy.LIBRARIES)
SGD = "Solver.optimizer = 'sgd'", "Solver.base_learning_rate = 0.1", "Experiment.train_steps = 4"
REPLICAS = "Experiment.strategy = 'mirrored'", "Experiment.num_virtual_cpus = 2"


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


def tagger(library):
    return "Experiment.task = @Tagger()", f"Tagger.library = {library!r}", *SGD


def expected_scores(table, weights):
    tokens, labels = sentences(8)
    logits, weights = table[tokens], (tokens > 0) * weights[:, None]
    losses = -np.take_along_axis(scipy.special.log_softmax(logits, -1), labels[..., None], -1)
    return {
        "loss": np.average(losses[..., 0], weights=weights),
        "accuracy": np.average(logits.argmax(-1) == labels, weights=weights),
    }


@in_both
@pytest.mark.parametrize("weights", [None, "rows"])
def test_a_weighted_loss_is_the_same_however_it_is_padded_or_cut(launch, library, weights):
    task = *tagger(library), f"Tagger.weights = {weights!r}"
    assert not launch(*task).err
    table = tensors()["model/layers/0/embeddings"]
    expected = expected_scores(table, row_weights(weights) if weights else np.ones(16))
    assert history("validation")[-1][1] == pytest.approx(expected, abs=1e-5)

    for number, changes in enumerate(
        [
            ("Tagger.length = 32", "Experiment.eval_batch_size = 3"),
            ("Solver.accumulation_steps = 4", "Experiment.jit_compile = False"),
            REPLICAS,
            (*REPLICAS, "Solver.accumulation_steps = 2"),
        ]
    ):
        assert not launch(*task, *changes, model_dir=number).err
        assert_close(tensors(number), tensors())
        for split in ("train", "validation"):
            found = history(split, str(number))[-1][1]
            assert found == pytest.approx(history(split)[-1][1], abs=1e-5), changes


@in_both
def test_weights_that_are_all_zero_give_no_nan_and_no_update(launch, library):
    launch(*tagger(library), "Tagger.weights = 'zero'", "CheckpointHook.at_steps = [1]")
    assert rows()[-1]["metrics"]["loss"] == rows("validation")[-1]["metrics"]["loss"] == 0
    assert_close(tensors(step=1, under="model/"), tensors(step=4, under="model/"), 0)


@in_both
def test_a_plain_loss_beside_a_mask_is_the_weighted_one(launch, library):
    assert not launch(*tagger(library), "Tagger.is_weighted = False").err
    launch(*tagger(library), model_dir="weighted")
    assert history("validation") == history("validation", "weighted")


@in_both
def test_a_row_of_weight_two_is_two_rows_and_one_of_weight_zero_is_none(launch, library):
    @gin.configurable
    class Rows(toy.Toy):
        def __init__(self, repeats):
            super().__init__(library, stochastic=False)
            self.repeats = repeats

        def build_inputs(self, split, context):
            (x, y), weights = toy.examples(8, 0), np.array([0, 2, 1, 0, 3, 1, 0, 1])
            if self.repeats:
                data = x.repeat(weights, axis=0), y.repeat(weights)
            else:
                data = x, np.where(weights, y, -1), weights
            return tf.data.Dataset.from_tensor_slices(data).batch(8)

    for repeats in (True, False):
        launch("Experiment.task = @Rows()", f"Rows.repeats = {repeats}", *SGD, model_dir=repeats)
    assert_close(tensors("True"), tensors("False"))
    for split in ("train", "validation"):
        assert history(split, "False")[-1][1] == pytest.approx(history(split, "True")[-1][1])


def test_a_metric_that_ignores_the_weights_gets_a_warning(launch):
    @gin.configurable
    class Careless(Tagger):
        def build_metrics(self, training):
            class Largest(self.library.metrics.Mean):
                def update_state(self, labels, outputs, sample_weight=None):
                    super().update_state(tf.reduce_max(outputs))

            return [Largest(name="largest")]

    assert "'largest' does not use the sample_weight" in launch("Experiment.task = @Careless()").err


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1], "example 1 has -1"), ([np.nan, 1], "example 0 has nan"), ([1], "equally many rows")],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(controller.ConfigError, match=message):
        controller.data.from_arrays([1, 2], [0, 1], weights)


@in_both
def test_a_metric_gets_the_mask_that_all_outputs_share_or_a_warning(launch, library):
    @gin.configurable
    class InDict(Tagger):
        def __init__(self, pools=False):
            super().__init__(library=library)
            self.pools = pools

        def build_model(self):
            k = self.library
            x = k.layers.Embedding(9, 3, mask_zero=True)(tokens := k.Input((8,), dtype="int64"))
            other = k.layers.GlobalAveragePooling1D() if self.pools else k.layers.Dense(1)
            return k.Model(tokens, {"tags": x, "other": other(x)})

        def build_losses(self, labels, outputs):
            return super().build_losses(labels, outputs["tags"])

        def build_metrics(self, training):
            class OfTags(self.library.metrics.SparseCategoricalAccuracy):
                def update_state(self, labels, outputs, sample_weight=None):
                    super().update_state(labels, outputs["tags"], sample_weight)

            return [OfTags(name="accuracy")]

    assert not launch("Experiment.task = @InDict()", *SGD).err
    (table,) = (value for key, value in tensors(under="model/").items() if "embeddings" in key)
    assert history("validation")[-1][1] == pytest.approx(expected_scores(table, np.ones(16)))
    result = launch("Experiment.task = @InDict()", "InDict.pools = True", *SGD, model_dir="pooled")
    assert "the metrics are given none" in result.err


def test_one_losss_zero_weights_leave_its_labels_for_the_others(launch):
    @gin.configurable
    class Two(toy.Toy):
        def build_inputs(self, split, context):
            x, y = toy.examples(8, 0)
            return controller.data.from_arrays(x, {"a": y}, {"a": np.zeros(8)})

        def build_losses(self, labels, outputs):
            of_labels = tf.cast(labels["a"], tf.float32) + 0 * outputs[:, 0]
            return {"a": super().build_losses(labels["a"], outputs), "b": of_labels}

        def build_metrics(self, training):
            return []

    launch("Experiment.task = @Two()", *SGD)
    mean = toy.examples(8, 0)[1].mean()
    assert history("validation")[-1][1] == {"loss": mean, "a": 0, "b": mean}
