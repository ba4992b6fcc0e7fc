"""Steps, inputs and optimizers as users write them."""

import functools
from pathlib import Path

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import controller
from tests import toy
from tests.helpers import assert_close, rows, tensors
from tests.trainers import (
    train,
)


class Tokens(toy.Toy):
    def __init__(self, kind):
        super().__init__("tf_keras")
        self._kind = kind

    def build_model(self):
        class Bag(tf_keras.Model):
            def __init__(self):
                super().__init__()
                self.table = tf_keras.layers.Embedding(3, 2)

            def call(self, tokens):
                if isinstance(tokens, tf.SparseTensor):
                    tokens = tf.sparse.to_dense(tokens)
                return tf.reduce_sum(self.table(tokens), axis=1)

        return Bag()

    def build_inputs(self, split, context):
        tokens = np.random.RandomState(0).randint(3, size=(20, 5))
        convert = {
            "dense": tf.identity,
            "sparse": tf.sparse.from_dense,
            "ragged": tf.RaggedTensor.from_tensor,
        }
        batches = tf.data.Dataset.from_tensor_slices((tokens, tokens[:, 0] % 2)).batch(
            context.batch_size
        )
        return batches.map(lambda x, y: (convert[self._kind](x), y))


@gin.configurable
class Idiom(toy.Toy):
    def __init__(self, idiom, library="keras"):
        super().__init__(library, stochastic=False, eval_splits=())
        self._idiom = idiom
        self.temperature = tf.Variable(1.0)

    def build_model(self):
        return self.library.Sequential([self.library.Input([4]), self.library.layers.Dense(2)])

    def build_metrics(self, training):
        return []

    def train_step(self, inputs, model, optimizer):
        features, labels = inputs
        variables = model.trainable_variables + [self.temperature] * (self._idiom == "own variable")
        with tf.GradientTape() as tape:
            logits = tf.cast(model(features), tf.float32) / self.temperature
            loss = tf.reduce_mean(self.build_losses(labels, logits))
            scaled = optimizer.get_scaled_loss(loss)
        gradients = optimizer.get_unscaled_gradients(tape.gradient(scaled, variables))
        if self._idiom == "apply":
            optimizer.apply(gradients)
        for _ in range({"twice": 2, "never": 0, "apply": 0}.get(self._idiom, 1)):
            optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return {"loss": loss, "constant": np.float32(2)}


@gin.configurable
class OwnOptimizer(toy.Toy):
    def __init__(self, kind):
        super().__init__()
        self._kind = kind

    def build_optimizer(self, model):
        if self._kind == "accumulating":
            return keras.optimizers.Adam(gradient_accumulation_steps=2)
        return tf_keras.optimizers.Adam() if self._kind == "foreign" else self._kind


@gin.configurable
class Inheriting(toy.Toy):
    pass


@functools.cache
def clipped_table(kind, accumulation_steps=1):
    """Returns the embeddings after one step of SGD, whose gradient is clipped."""
    solver = {"optimizer": "sgd", "base_learning_rate": 1, "accumulation_steps": accumulation_steps}
    solver |= {"use_gradient_clipping": True, "clip_gradient_norm": 0.01}
    return train(Tokens(kind), 1, solver).final["model/table/embeddings"]


def idiom(name, library="keras"):
    return ("Experiment.task = @Idiom()", f"Idiom.idiom = {name!r}", f"Idiom.library = {library!r}")


@pytest.mark.launches
@pytest.mark.parametrize("kind", ["dense", "ragged", "sparse"])
def test_sparse_gradients_are_clipped_and_accumulated_as_dense_ones(kind):
    accumulated = clipped_table(kind, accumulation_steps=2)
    np.testing.assert_allclose(accumulated, clipped_table("dense"), rtol=0, atol=1e-7)


def test_a_variable_on_the_task_trains(launch):
    launch(*idiom("own variable"))
    assert tensors()["task/temperature"] != 1 and rows()[0]["metrics"]["constant"] == 2


@pytest.mark.launches
def test_both_libraries_ways_to_scale_and_apply():
    full = train(Idiom("apply"), solver={"optimizer": "sgd"})
    mixed = train(Idiom("once"), solver={"optimizer": "sgd"}, precision="float16")
    assert not mixed.err
    assert_close(*(dict(enumerate(each.model.get_weights())) for each in (mixed, full)), 0.1)


def test_a_step_that_applies_no_optimizer_has_no_rate_to_set_or_chart(launch):
    assert "Solver.base_learning_rate have no effect" in launch(*idiom("never"), expect=2).err
    assert not Path("run").exists()
    assert "never applies the optimizer" in launch(*idiom("never"), *toy.NO_RATE).err
    assert "learning_rate" not in rows()[0]["metrics"]


@pytest.mark.parametrize(
    ("bindings", "words"),
    [
        ([*idiom("twice"), "Solver.accumulation_steps = 2"], "twice"),
        (["OwnOptimizer.kind = 'adam'"], "not 'adam'"),
        (["OwnOptimizer.kind = 'foreign'"], "an optimizer from keras"),
        (["OwnOptimizer.kind = 'accumulating'"], "Use Solver.accumulation_steps"),
    ],
)
def test_what_cannot_work_is_refused(launch, bindings, words):
    assert words in launch("Experiment.task = @OwnOptimizer()", *bindings, expect=2).err


def test_a_binding_on_a_base_class_survives_the_stored_config(launch):
    launch("Experiment.task = @Inheriting()", "Toy.width = 3", "Toy.stochastic = False")
    launch(mode="eval", gin_file=None)
    assert rows("validation", "run/evaluations/1")[0]["metrics"] == rows("validation")[0]["metrics"]


def test_weights_of_the_wrong_rank_are_refused():
    comparison = controller.Comparison("l1", tf.ones([4, 4, 1]), tf.ones([4, 4, 1]), tf.ones([4]))
    with pytest.raises(controller.ConfigError, match="one for each pixel"):
        controller.Solver(1).weigh_losses({"a": comparison})


class Branching(toy.Toy):
    def build_model(self):
        class Network(tf_keras.Model):
            def __init__(self):
                super().__init__()
                self.dense = tf_keras.layers.Dense(2)

            def call(self, features):
                if tf.reduce_sum(features) < 0:
                    features = -features
                return self.dense(features)

        return Network()

    def build_losses(self, labels, outputs):
        if tf.reduce_max(outputs) > 9:
            outputs /= 2
        return super().build_losses(labels, outputs)


@pytest.mark.launches
def test_python_control_flow_on_tensors_works_in_the_users_code():
    outcome = train(Branching("tf_keras"))
    assert outcome.final["optimizer/iterations"] == 30 and outcome.scores["loss"] > 0
