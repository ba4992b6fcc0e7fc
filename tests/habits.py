"""Code that the stored configs of runs in fixtures/ import. Never change it."""

import types

import gin
import tensorflow as tf

from tests import toy


@gin.configurable
class Habits(toy.Toy):
    """Statistics, a frozen layer, an optimizer on the model, and a variable on a plain object."""

    def __init__(self, frozen=1, **options):
        super().__init__(**options)
        self.frozen = frozen
        self.helper = types.SimpleNamespace(count=tf.Variable(0.0, trainable=False))

    def build_model(self):
        k = self.library
        scale = k.layers.Normalization()
        scale.adapt(toy.examples(50, 5)[0] * 3 + 1)
        hidden = [k.layers.Dense(4, "tanh", trainable=place != self.frozen) for place in (1, 2)]
        model = k.Sequential([k.Input((4,)), scale, *hidden, k.layers.Dense(2)])
        model.compile(k.optimizers.Adam(0.01))
        return model

    def build_optimizer(self, model):
        return model.optimizer

    def train_step(self, inputs, model, optimizer):
        self.helper.count.assign_add(1.0)
        return super().train_step(inputs, model, optimizer)

    def validation_step(self, inputs, model):
        return {**super().validation_step(inputs, model), "count": self.helper.count + 0}


@gin.configurable
class ProgressHook(toy.Diary):
    """Format 1 had a hook of this name too."""


@gin.configurable
class CompilesLate(toy.Toy):
    def build_optimizer(self, model):
        model.compile(self.solver.build_optimizer(model))
        return model.optimizer
