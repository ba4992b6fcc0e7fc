"""A program as a user would write it, which jobs/test_edits.py edits as text.

It trains one model in two ways: as a Task, and with `controller.fit`.
"""

import keras as k
import numpy as np
import tensorflow as tf

import controller

SEED = 1
BATCH_SIZE = 8
EPOCHS = 4


def load():
    draws = np.random.RandomState(0)
    x = draws.normal(size=(48, 3)).astype("float32")
    y = x[:, :1] - 2 * x[:, 1:2]
    training, validation = (x[:32], y[:32]), (x[32:], y[32:])
    return training, validation


def prepare(x, y):
    return x / 2, y


def batches(arrays):
    return tf.data.Dataset.from_tensor_slices(arrays).map(prepare).batch(BATCH_SIZE)


def make_model():
    initializer = "glorot_uniform"
    hidden = k.layers.Dense(6, activation="tanh", use_bias=False, kernel_initializer=initializer)
    return k.Sequential([k.Input((3,)), hidden, k.layers.Dropout(0.1), k.layers.Dense(1)])


def loss(labels, outputs):
    error = labels - outputs
    return tf.reduce_mean(tf.square(error), axis=-1)


def make_metrics():
    return [k.metrics.MeanAbsoluteError(name="error")]


def make_optimizer():
    return k.optimizers.SGD(0.05, momentum=0.5)


class Nudge(controller.Hook):
    def __init__(self, factor, **cadence):
        super().__init__(**cadence)
        self.factor = factor

    def __call__(self, state):
        bias = state.model.layers[-1].bias
        bias.assign(bias * self.factor)


class Report(controller.Hook):
    def __call__(self, state):
        print("at step", state.step)


def make_hooks():
    return [controller.CheckpointHook(every_steps=4), Nudge(0.5, every_steps=3)]


class Regression(controller.Task):
    def build_model(self):
        return make_model()

    def build_inputs(self, split, context):
        training, validation = load()
        return batches(training if context.training else validation)

    def build_losses(self, labels, outputs):
        return loss(labels, outputs)

    def build_metrics(self, training):
        return make_metrics()

    def build_optimizer(self, model):
        return make_optimizer()


def train_as_task(model_dir, more_hooks):
    experiment = controller.Experiment(
        task=Regression(),
        train_steps=4 * EPOCHS,
        batch_size=BATCH_SIZE,
        seed=SEED,
        jit_compile=False,
        hooks=[controller.EvalHook(every_steps=4), *make_hooks(), *more_hooks],
    )
    return controller.train(experiment, model_dir)


def train_with_fit(model_dir, more_hooks):
    k.utils.set_random_seed(SEED)
    training, validation = load()
    model = make_model()
    model.compile(make_optimizer(), loss, metrics=make_metrics())
    history = controller.fit(
        model,
        batches(training),
        validation_data=batches(validation),
        epochs=EPOCHS,
        verbose=0,
        model_dir=model_dir,
        hooks=[*make_hooks(), *more_hooks],
    )
    return history.run
