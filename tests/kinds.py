"""The conformance table: kinds of Keras model, each as its users would write it for `fit`.

An entry takes the Keras library, and whether to have randomness, and returns a `Kind`. Most of
a test's time goes to tracing, so layers that do not interact share an entry.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

import controller
from tests.toy import LIBRARIES

SIZE, BATCH = 24, 4
KINDS = {}  # By the names of the entry and the library.
AS_A_TASK, BY_FIT = [], []  # The keys of KINDS that are tried in each way.


def cross_entropy(labels, logits):
    labels = tf.reshape(tf.cast(labels, tf.int32), tf.shape(logits)[:-1])
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def squared_error(labels, outputs):
    return tf.reduce_mean(tf.square(labels - outputs), axis=-1)


@dataclasses.dataclass
class Kind:
    model: Any
    data: tuple
    loss: Any = cross_entropy  # Or a dict of them. None trains by the model's own steps.
    initialize: Callable[[], Any] = lambda: None
    is_weighted: bool = False


def kind(*, random=False, only=None, as_a_task=None):
    """Adds an entry, which is tried in both libraries, as a Task and by `controller.fit`.

    Args:
      random: Whether it has randomness to switch on.
      only: The one library that can build it.
      as_a_task: Try it as a Task in this library alone, and by `fit` in the other.
    """

    def add(function):
        for library in [only] if only else LIBRARIES:
            name = f"{function.__name__}-{library}"
            KINDS[name] = function, LIBRARIES[library], random
            if as_a_task in (None, library):
                AS_A_TASK.append(name)
            if as_a_task != library:
                BY_FIT.append(name)
        return function

    return add


@functools.cache
def data_of(name):
    function, library, _ = KINDS[name]
    return function(library, False).data


def batches(data):
    return tf.data.Dataset.from_tensor_slices(data).batch(BATCH, drop_remainder=True)


@gin.configurable
class OfKind(controller.Task):
    def __init__(self, name, random):
        function, library, _ = KINDS[name]
        self._make = lambda: function(library, random)
        self._data = data_of(name)

    def build_inputs(self, split, context):
        return batches(self._data)

    def build_model(self):
        self._kind = self._make()
        return self._kind.model

    def initialize(self, model):
        self._kind.initialize()

    def build_losses(self, labels, outputs):
        loss = self._kind.loss
        if isinstance(loss, dict):
            return {key: each(labels[key], outputs[key]) for key, each in loss.items()}
        losses = loss(labels, outputs)
        return controller.Weighted(losses) if self._kind.is_weighted else losses


@gin.configurable
class OfDelegatingKind(OfKind):
    def build_optimizer(self, model):
        return model.optimizer

    def train_step(self, inputs, model, optimizer):
        return model.train_step(inputs)

    def validation_step(self, inputs, model):
        return model.test_step(inputs)


def sgd(k):
    return (k.optimizers if k is keras else k.optimizers.legacy).SGD(0.05, momentum=0.9)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(SIZE, *shape)).astype("float32")


def classes(*shape, count=3, seed=1):
    return np.random.default_rng(seed).integers(count, size=(SIZE, *shape))


def padded_tokens():
    tokens = classes(6, count=8) + 1
    return np.where(np.arange(6) <= classes(1, count=5, seed=2) + 1, tokens, 0)


def words(seed=3):
    return np.random.default_rng(seed).choice(["red", "green", "blue", "été", "a b"], SIZE)


def sentences():
    return np.array([" ".join(each) for each in zip(words(), words(4), words(5), strict=True)])


def stack(k, shape, *layers, **options):
    return k.Sequential([k.Input(shape, **options), *layers])


@kind(as_a_task="keras")
def tabular_with_preprocessing(k, random):
    table = {
        "age": normal(1) * 9 + 40,
        "pay": normal(1, seed=1) * 1e3,
        "zip": classes(1, count=5) * 7,
    }
    table["colour"] = words()[:, None]
    layers = {
        "age": k.layers.Discretization(num_bins=4, output_mode="one_hot"),
        "pay": k.layers.Normalization(),
        "zip": k.layers.IntegerLookup(output_mode="multi_hot"),
        "colour": k.layers.StringLookup(output_mode="one_hot"),
    }
    dtypes = {"zip": "int64", "colour": "string"}
    inputs = {name: k.Input((1,), dtype=dtypes.get(name), name=name) for name in table}
    for name, layer in layers.items():
        layer.adapt(table[name])
    joined = k.layers.Concatenate()([layer(inputs[name]) for name, layer in layers.items()])
    return Kind(k.Model(inputs, k.layers.Dense(3)(joined)), (table, classes()))


@kind(as_a_task="tf_keras")
def adapted_in_initialize(k, random):
    class Network(k.Model):
        def __init__(self):
            super().__init__()
            self.scale, self.lookup = k.layers.Normalization(), k.layers.StringLookup()
            self.buckets = k.layers.Discretization(num_bins=3)
            self.text = k.layers.TextVectorization(output_sequence_length=1)
            self.table, self.head = k.layers.Embedding(9, 2), k.layers.Dense(3)

        def call(self, x):
            ids = self.lookup(x["word"]) + tf.cast(self.buckets(x["size"][:, 0]), tf.int64)
            embedded = self.table(ids) + self.table(self.text(x["word"])[:, 0])
            return self.head(tf.concat([self.scale(x["size"]), embedded], axis=1))

    model, table = Network(), {"size": normal(2) * 50 + 1000, "word": words()}

    def adapt():
        model.scale.adapt(table["size"])
        model.buckets.adapt(table["size"][:, 0])
        model.lookup.adapt(table["word"])
        model.text.adapt(table["word"])

    return Kind(model, (table, classes()), initialize=adapt)


@kind(as_a_task="tf_keras")
def feature_space(k, random):
    table = {"size": normal() * 5, "code": classes(count=4), "word": words()}
    kinds = {
        "size": "float_normalized",
        "code": "integer_categorical",
        "word": "string_categorical",
    }
    space = k.utils.FeatureSpace(kinds, crosses=[("code", "word")], crossing_dim=8)
    space.adapt(tf.data.Dataset.from_tensor_slices(table))
    model = k.Model(space.get_inputs(), k.layers.Dense(3)(space.get_encoded_features()))
    return Kind(model, ({name: column[:, None] for name, column in table.items()}, classes()))


@kind(as_a_task="tf_keras")
def raw_text(k, random):
    text = k.layers.TextVectorization(output_sequence_length=5)
    text.adapt(sentences())
    table = k.layers.Embedding(text.vocabulary_size(), 4, mask_zero=True)
    layers = text, table, k.layers.GlobalAveragePooling1D(), k.layers.Dense(3)
    return Kind(stack(k, (1,), *layers, dtype="string"), (sentences()[:, None], classes()))


@kind(as_a_task="keras")
def tf_idf_and_hashed_features(k, random):
    text = k.layers.TextVectorization(output_mode="tf_idf", ngrams=2, max_tokens=12)
    text.adapt(sentences())
    sentence = k.Input((1,), dtype="string")
    hashed = k.layers.CategoryEncoding(7)(k.layers.Hashing(7)(sentence))
    joined = k.layers.Concatenate()([k.layers.Flatten()(text(sentence)), hashed])
    return Kind(k.Model(sentence, k.layers.Dense(3)(joined)), (sentences()[:, None], classes()))


@kind(random=True, as_a_task="tf_keras")
def masked_rnn(k, random):
    rnn = k.layers.GRU(3, return_sequences=True, reset_after=False, dropout=0.2 * random)
    layers = k.layers.Embedding(9, 4, mask_zero=True), rnn, k.layers.Dense(3)
    model = stack(k, (6,), *layers, dtype="int64")
    return Kind(model, (padded_tokens(), classes(6)), is_weighted=True)


@kind(as_a_task="keras")
def bidirectional_rnn(k, random):
    rnn = k.layers.Bidirectional(k.layers.SimpleRNN(3))
    x = normal(6, 2) * (padded_tokens() > 0)[..., None]
    return Kind(stack(k, (6, 2), k.layers.Masking(), rnn, k.layers.Dense(3)), (x, classes()))


@kind(as_a_task="tf_keras")
def stateful_rnn(k, random):
    model = stack(
        k, (3, 2), k.layers.LSTM(3, "softsign", stateful=True), k.layers.Dense(1), batch_size=BATCH
    )
    return Kind(model, (normal(3, 2), normal(1)), squared_error)


@kind(random=True, as_a_task="keras")
def transformer(k, random):
    tokens = k.Input((6,), dtype="int64")
    x = k.layers.Embedding(9, 4, mask_zero=True)(tokens)
    attention = k.layers.MultiHeadAttention(2, 2, dropout=0.2 * random)
    x = k.layers.LayerNormalization()(k.layers.Add()([x, attention(x, x, use_causal_mask=True)]))
    model = k.Model(tokens, k.layers.Dense(3)(k.layers.Dense(8, "gelu")(x)))
    return Kind(model, (padded_tokens(), classes(6)), is_weighted=True)


@kind(as_a_task="tf_keras")
def several_inputs_and_outputs_with_shared_weights(k, random):
    tower, pair = stack(k, (3,), k.layers.Dense(4, "tanh")), [k.Input((3,)), k.Input((3,))]
    towers = [tower(each) for each in pair]
    outputs = {
        "a": k.layers.Dense(3, name="a")(k.layers.Concatenate()(towers)),
        "b": k.layers.Dot(axes=1, name="b")(towers),
    }
    data = (normal(3), normal(3, seed=1)), {"a": classes(), "b": normal(1, seed=4)}
    return Kind(k.Model(pair, outputs), data, {"a": cross_entropy, "b": squared_error})


@kind(as_a_task="keras")
def tied_weights(k, random):
    class Tied(k.Model):
        def __init__(self):
            super().__init__()
            self.table, self.mix = k.layers.Embedding(9, 4), k.layers.Dense(4, "tanh")

        def call(self, tokens):
            return tf.einsum("btd,vd->btv", self.mix(self.table(tokens)), self.table.embeddings)

    return Kind(Tied(), (padded_tokens(), classes(6, count=9)))


@kind(random=True, only="keras")  # tf_keras cannot build SpectralNormalization beside Keras 3.
def spectral_normalisation_low_rank_adaptation_and_unseeded_randomness(k, random):
    noise = k.layers.Lambda(lambda x: x + k.random.normal(tf.shape(x)) * float(random), (3,))
    layers = noise, k.layers.SpectralNormalization(k.layers.Dense(4, "tanh")), k.layers.Dense(3)
    model = stack(k, (3,), *layers)
    model.layers[-1].enable_lora(2)
    return Kind(model, (normal(3), classes()))


@kind(random=True, as_a_task="tf_keras")
def augmentation_and_batch_normalisation(k, random):
    changes = [k.layers.RandomFlip(), k.layers.RandomRotation(0.1), k.layers.GaussianNoise(0.1)]
    layers = k.layers.Conv2D(2, 3), k.layers.BatchNormalization(momentum=0.5), k.layers.ReLU()
    head = k.layers.SpatialDropout2D(0.3 * random), k.layers.Flatten(), k.layers.Dense(3)
    model = stack(k, (5, 5, 1), k.layers.Rescaling(0.5), *changes * random, *layers, *head)
    return Kind(model, (normal(5, 5, 1), classes()))


@kind(as_a_task="tf_keras")
def time_distributed_convolution(k, random):
    frames = k.layers.TimeDistributed(k.layers.Conv1D(2, 2, padding="causal"))
    layers = frames, k.layers.GroupNormalization(2), k.layers.PReLU(), k.layers.Flatten()
    return Kind(stack(k, (2, 3, 1), *layers, k.layers.Dense(3)), (normal(2, 3, 1), classes()))


@kind(random=True, as_a_task="keras")
def variational_autoencoder(k, random):
    class Sampling(k.layers.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(1)

        def call(self, x):
            mean, log_variance = x[:, :2], x[:, 2:]
            self.add_loss(tf.reduce_mean(mean**2 + tf.exp(log_variance) - log_variance - 1) / 2)
            noise = keras.random.normal(tf.shape(mean), seed=self.seeds)
            return mean + tf.exp(log_variance / 2) * noise * float(random)

    model = stack(k, (3,), k.layers.Dense(4), Sampling(), k.layers.Dense(3))
    return Kind(model, (normal(3), normal(3)), squared_error)


@kind(as_a_task="keras")
def own_steps_and_trackers(k, random):
    class Autoencoder(k.Sequential):
        def __init__(self, layers):
            super().__init__(layers)
            self.tracker = k.metrics.Mean(name="total")

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(squared_error(data[1], self(data[0])))
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            self.tracker.update_state(loss)
            return {"loss": self.tracker.result()}

        def test_step(self, data):
            self.tracker.update_state(squared_error(data[1], self(data[0])))
            return {"loss": self.tracker.result()}

    model = Autoencoder([k.Input((3,)), k.layers.Dense(2), k.layers.Dense(3)])
    model.compile(sgd(k))
    return Kind(model, (normal(3), normal(3)), loss=None)


@kind(as_a_task="tf_keras")
def compiled(k, random):
    model = stack(k, (3,), k.layers.Dense(1, "sigmoid"))
    metrics = ["accuracy", k.metrics.AUC(name="auc")]
    model.compile(sgd(k), "binary_crossentropy", metrics=metrics)
    return Kind(model, (normal(3), classes(1, count=2).astype("float32")), loss=None)


@kind(as_a_task="tf_keras")
def ragged_inputs(k, random):
    class Bag(k.Model):
        def __init__(self):
            super().__init__()
            self.table = k.layers.Embedding(9, 3)

        def call(self, tokens):
            return tf.reduce_mean(tf.ragged.map_flat_values(self.table, tokens), axis=1)

    return Kind(Bag(), (tf.RaggedTensor.from_tensor(padded_tokens(), padding=0), classes()))


@kind(as_a_task="keras")
def sparse_inputs(k, random):
    x = tf.sparse.from_dense(normal(6) * (classes(6) == 0))
    return Kind(stack(k, (6,), k.layers.Dense(3), sparse=True), (x, classes()))


@kind(as_a_task="keras")
def frozen_backbone_and_regularisers(k, random):
    backbone = stack(
        k,
        (3,),
        k.layers.Dense(4, kernel_regularizer="l2"),
        k.layers.BatchNormalization(),
        k.layers.Dense(4),
    )

    def freeze():
        backbone.trainable = False
        backbone.layers[-1].trainable = True

    dense = k.layers.Dense(3, activity_regularizer="l1", kernel_regularizer="l2")
    model = stack(k, (3,), backbone, k.layers.ActivityRegularization(l2=0.1), dense)
    return Kind(model, (normal(3), classes()), initialize=freeze)


@kind(as_a_task="keras")
def weighted_rows_and_constraints(k, random):
    limits = {"kernel_constraint": k.constraints.MaxNorm(0.5), "bias_constraint": "non_neg"}
    # Their mean is 1 in each batch, which is where Keras's default defines the same loss.
    weights = np.tile(np.float32([0, 2, 0.5, 1.5]), SIZE // BATCH)
    return Kind(stack(k, (3,), k.layers.Dense(3, **limits)), (normal(3), classes(), weights))
