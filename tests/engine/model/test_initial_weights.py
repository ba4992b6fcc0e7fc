"""What a run records of the model that it begins with."""

import keras

from controller.engine.model import initial_weights
from controller.engine.parts import ModelParts
from tests import toy


def test_a_layers_seed_counts_if_a_person_chose_it():
    def described(seed):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.5, seed=seed)])
        return initial_weights.describe(ModelParts(model, toy.Toy()))

    assert described(3).matches(described(3)) and not described(3).matches(described(4))
    assert described(None).matches(described(None))
