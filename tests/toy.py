"""Small real Tasks and hooks for the tests."""

import json
import os
import time
from pathlib import Path

import gin
import keras
import numpy as np
import tensorflow as tf
import tf_keras

import controller

LIBRARIES = {"keras": keras, "tf_keras": tf_keras}
# These take back toy.gin's rate, which a Task with an optimizer of its own would ignore.
NO_RATE = "Solver.learning_policy = 'poly'", "Solver.base_learning_rate = 0.001"


def examples(count, seed):
    features = np.random.RandomState(seed).normal(size=(count, 4)).astype(np.float32)
    return features, (features[:, 0] + features[:, 1] > 0).astype(np.int64)


def network(library, width, stochastic):
    class Network(library.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [library.layers.Dense(width, activation="tanh")]
            if stochastic:
                self.blocks += [library.layers.BatchNormalization(), library.layers.Dropout(0.3)]
            self.heads = {"class": library.layers.Dense(2)}

        def call(self, features, training=False):
            for block in self.blocks:
                features = block(features, training=training)
            return self.heads["class"](features)

    return Network()


@gin.configurable
class Toy(controller.Task):
    def __init__(
        self,
        library="keras",
        feed="source",
        width=6,
        stochastic=True,
        train_size=50,
        eval_size=23,
        eval_splits=("validation",),
    ):
        self.library, self.feed = LIBRARIES[library], feed
        self.width, self.stochastic = width, stochastic
        self.sizes = {True: train_size, False: eval_size}
        self.eval_splits = eval_splits

    def build_model(self):
        return network(self.library, self.width, self.stochastic)

    def build_inputs(self, split, context):
        arrays = examples(self.sizes[context.training], seed=len(split))
        if self.feed == "source":
            return controller.data.from_arrays(*arrays)
        dataset = tf.data.Dataset.from_tensor_slices(arrays)
        if self.feed == "generator":
            dataset = tf.data.Dataset.from_generator(
                lambda: zip(*arrays, strict=True), output_signature=dataset.element_spec
            )
        dataset = dataset.shard(context.num_shards, context.shard_index)
        if context.training:
            dataset = dataset.shuffle(20)
        if context.training and self.feed == "random":
            dataset = dataset.map(lambda x, y: (x + tf.random.normal([4], stddev=0.1), y))
        return dataset.batch(context.batch_size).prefetch(2)

    def build_losses(self, labels, outputs):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.cast(outputs, tf.float32))

    def build_metrics(self, training):
        return [self.library.metrics.SparseCategoricalAccuracy(name="accuracy")]


@gin.configurable
class Scripted(Toy):
    """Its `score` at step n is `scores[n]`, or the last of them."""

    def __init__(self, scores, eval_secs=0.0):
        super().__init__(stochastic=False)
        self._scores, self._eval_secs = scores, eval_secs

    def aggregate_logs(self, state, step_logs):
        return (state or 0) + len(step_logs["labels"])

    def reduce_aggregated_logs(self, aggregated_logs, global_step=None):
        time.sleep(self._eval_secs)
        score = self._scores[min(global_step or 0, len(self._scores) - 1)]
        return {"score": float(score), "examples": aggregated_logs}


@gin.configurable
class Gan(controller.Task):
    eval_splits = ()

    def __init__(self, library="keras"):
        self.library = LIBRARIES[library]
        self.noise = tf.random.Generator.from_seed(1)

    def build_model(self):
        model = self.library.Model()
        model.generator = self.library.layers.Dense(4)
        model.critic = self.library.layers.Dense(1)
        return model

    def build_inputs(self, split, context):
        return controller.data.from_arrays(examples(50, 0)[0])

    def build_optimizer(self, model):
        return {name: self.solver.build_optimizer(model) for name in ("generator", "critic")}

    def train_step(self, real, model, optimizer):
        with tf.GradientTape(persistent=True) as tape:
            fake = model.critic(model.generator(self.noise.normal(tf.shape(real))))
            losses = {
                "generator": tf.reduce_mean(tf.nn.softplus(-fake)),
                "critic": tf.reduce_mean(
                    tf.nn.softplus(fake) + tf.nn.softplus(-model.critic(real))
                ),
            }
        for name, loss in losses.items():
            variables = getattr(model, name).trainable_variables
            gradients = tape.gradient(loss, variables)
            optimizer[name].apply_gradients(zip(gradients, variables, strict=True))
        return {"loss": sum(losses.values()), **losses}

    def serving_signature(self, model):
        return tf.function(
            lambda noise: model.generator(noise), input_signature=[tf.TensorSpec([None, 4])]
        )


@gin.configurable
class Signal(controller.Hook):
    def __init__(self, number=15, **cadence):
        super().__init__(**cadence)
        self._number = number

    def __call__(self, state):
        os.kill(os.getpid(), self._number)


@gin.configurable
class Crash(controller.Hook):
    def __call__(self, state):
        raise ZeroDivisionError("a bug in the user's hook")


@gin.configurable
class Meddle(controller.Hook):
    def __init__(self, predict, **cadence):
        super().__init__(**cadence)
        self._predict = predict

    def __call__(self, state):
        if self._predict:
            state.model.predict(np.ones((2, 4)))
        state.model.set_weights([weight * 2 for weight in state.model.get_weights()])


@gin.configurable
class Stop(controller.Hook):
    def __call__(self, state):
        state.request_stop("seen [enough]")


@gin.configurable
class Sleep(controller.Hook):
    def __init__(self, secs, **cadence):
        super().__init__(**cadence)
        self._secs = secs

    def __call__(self, state):
        time.sleep(self._secs)


@gin.configurable
class Diary(controller.Hook):
    """Remembers its calls in checkpoints, and writes them out at the end."""

    def __init__(self, **cadence):
        super().__init__(**cadence)
        self._kept = {"calls": [], "evaluations": []}
        self._checkpoints = []

    def __call__(self, state):
        self._kept["calls"].append(state.step)

    def on_checkpoint(self, state):
        assert Path(state.checkpoint + ".json").exists()
        self._checkpoints.append(state.step)

    def on_evaluation(self, state):
        self._kept["evaluations"].append([state.step, state.metrics["validation/loss"]])
        self._kept["training_loss"] = state.metrics.get("loss")

    def on_end(self, state):
        entry = {**self._kept, "checkpoints": self._checkpoints, "status": state.status}
        Path(state.model_dir, "diary.json").write_text(json.dumps(entry))

    def state_dict(self):
        return self._kept

    def load_state_dict(self, state):
        self._kept = state


def stop_at(step, number=15):
    """Bindings that make the run signal itself at `step`."""
    return (
        "Experiment.hooks = [@Signal()]",
        f"Signal.at_steps = {step}",
        f"Signal.number = {number}",
    )


def scripted(scores, mode="min"):
    return (
        "Experiment.task = @Scripted()",
        f"Scripted.scores = {scores}",
        "Experiment.best_metric = 'validation/score'",
        f"Experiment.best_mode = {mode!r}",
    )


# These take a third off a launch, for tests in which the layers and the optimizer do not matter.
BARE = "Toy.stochastic = False", "Solver.optimizer = 'sgd'"
