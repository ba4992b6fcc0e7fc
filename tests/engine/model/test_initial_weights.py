"""What a run records of the model that it begins with."""

import random

import keras
import numpy as np
import pytest
import tf_keras

from controller.engine.model import initial_weights, numpy_draws, recent_seeds
from controller.engine.parts import ModelParts
from tests import toy


def test_a_layers_seed_counts_if_a_person_chose_it():
    def described(seed):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.5, seed=seed)])
        return initial_weights.describe(ModelParts(model, toy.Toy()))

    assert described(3).matches(described(3)) and not described(3).matches(described(4))
    assert described(None).matches(described(None))


def unseeded(library, change=lambda layers: None):
    """Describes a model whose initializers draw other seeds each time, after `change`."""
    stock = library.layers
    layers = [
        stock.Embedding(9, 4),
        stock.Conv1D(4, 1),
        stock.DepthwiseConv1D(1),
        stock.SeparableConv1D(4, 1),
        stock.Bidirectional(stock.SimpleRNN(2, return_sequences=True)),
        stock.Dense(4, kernel_initializer="he_normal"),
        stock.Dense(4, kernel_initializer="he_normal"),
    ]
    hidden = inputs = library.Input((3,))
    for layer in layers:
        hidden = layer(hidden)
    model = library.Model(inputs, stock.MultiHeadAttention(2, 2)(hidden, hidden))
    change(layers)
    return initial_weights.describe(ModelParts(model, toy.Toy()))


def given(number, place=0):
    def change(layers, seed):
        kernel = layers[number].weights[place]
        kernel.assign(np.random.default_rng(seed).uniform(-0.01, 0.01, kernel.shape))

    return change


def with_a_given_row(layers, seed):
    (embeddings,) = layers[0].get_weights()
    embeddings[2] = seed
    layers[0].set_weights([embeddings])


def scaled(layers, factor):
    layers[5].kernel.assign(layers[5].kernel * factor)


def copied(layers, factor):
    layers[6].kernel.assign(layers[5].kernel * factor)


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize(
    "change", [*map(given, range(6)), given(3, 1), given(4, 1), with_a_given_row, scaled, copied]
)
def test_a_kernel_counts_without_a_seed_if_the_script_has_replaced_it(library, change):
    def described(setting):
        return unseeded(library, lambda layers: change(layers, setting))

    first = described(1)
    assert first.matches(described(1)) and not first.matches(described(2))


def test_a_kernel_counts_if_its_initializer_holds_it():
    def described(value):
        initializer = keras.initializers.Constant(np.full((2, 2), value))
        layers = [keras.Input((2,)), keras.layers.Dense(2, kernel_initializer=initializer)]
        return initial_weights.describe(ModelParts(keras.Sequential(layers), toy.Toy()))

    assert described(1.0).matches(described(1.0)) and not described(1.0).matches(described(2.0))


def small_model(library=keras):
    stock = library.layers
    layers = [library.Input((3,)), stock.Embedding(9, 4), stock.SimpleRNN(4), stock.Dense(2)]
    return library.Sequential(layers)


def description_of(model):
    return initial_weights.describe(ModelParts(model, toy.Toy()))


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_the_weights_of_another_untrained_model_are_chance(library, monkeypatch):
    # An earlier test may have given tf_keras a seed.
    monkeypatch.setattr(tf_keras.src.backend._SEED_GENERATOR, "generator", None, raising=False)
    model = small_model(library)
    model.set_weights(small_model(library).get_weights())
    assert description_of(model).matches(description_of(small_model(library)))


def test_the_seeds_are_recovered_after_the_generator_has_renewed_its_state():
    seeds = [random.randint(1, 10**9) for _ in range(1000)]
    assert recent_seeds.find()[-500:] == seeds[-500:]


@pytest.mark.parametrize("method", ["normal", "uniform"])
def test_numpys_draws_count_by_their_scale_and_by_what_replaces_them(method, monkeypatch):
    def described(launch, scale=0.5, known_word=1.0):
        entropy = np.random.SeedSequence(launch)
        monkeypatch.setattr(numpy_draws, "_entropy", entropy)
        generator = np.random.RandomState(np.random.MT19937(entropy))
        generator.permutation(100 + launch)
        embeddings = getattr(generator, method)(0.1, scale, size=(9, 4))
        embeddings[5] = known_word
        model = small_model()
        model.layers[0].set_weights([embeddings])
        return description_of(model)

    first = described(1)
    assert first.matches(described(2)) and first.matches(described(3))
    assert not first.matches(described(2, scale=0.6))
    assert not first.matches(described(2, known_word=2.0))


def test_a_trained_model_is_not_searched_for_among_the_untrained(monkeypatch):
    model = small_model()
    model.set_weights([1.1 * np.flip(weight) + 0.001 for weight in model.get_weights()])
    monkeypatch.setattr(recent_seeds, "find", lambda: pytest.fail("The search is slow."))
    description_of(model)
