"""What Keras would act on, we act on too, or say at launch that we do not."""

import random
import time
from pathlib import Path

import gin
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import controller
from controller.compat import keras_compat
from tests import toy
from tests.helpers import assert_identical, rows, tensors
from tests.trainers import (
    PLAIN,
    UNSCORED,
    experiment_of,
    train,
    values_of,
)

in_both = pytest.mark.parametrize("library", toy.LIBRARIES)
REPLICAS = "Experiment.strategy = 'mirrored'", "Experiment.num_virtual_cpus = 2"


class InOrder(toy.Toy):
    """Reads 24 examples as `fit(shuffle=False)` does."""

    def build_inputs(self, split, context):
        examples = toy.examples(24, seed=len(split))
        return tf.data.Dataset.from_tensor_slices(examples).batch(context.batch_size)

    def build_model(self):
        return self.library.Sequential([self.library.Input((4,)), self.library.layers.Dense(2)])


@pytest.mark.parametrize(
    ("library", "replicas"), [("keras", REPLICAS), ("tf_keras", REPLICAS), ("tf_keras", ())]
)
def test_the_models_own_metrics_are_reported_for_each_split_alone(launch, library, replicas):
    @gin.configurable
    class Tracking(InOrder):
        def build_model(self):
            k = self.library

            class Tracked(k.layers.Dense):
                def __init__(self):
                    super().__init__(2)
                    self.seen = k.metrics.Mean(name="mean_input")

                def call(self, x):
                    self.seen.update_state(tf.reduce_mean(x, axis=1))
                    return super().call(x)

            return k.Sequential([Tracked()])

    task = "Experiment.task = @Tracking()", f"Tracking.library = {library!r}", *replicas
    launch(*task, "Experiment.train_steps = 3", "EvalHook.every_steps = 1")
    for split in ("train", "validation"):
        expected = toy.examples(24, seed=len(split))[0].mean()
        assert rows(split)[-1]["metrics"]["mean_input"] == pytest.approx(expected, abs=1e-6)


@in_both
def test_one_warning_names_all_that_fit_would_have_used(launch, library):
    @gin.configurable
    class Ignoring(toy.Toy):
        def build_model(self):
            class Stepping(self.library.Sequential):
                def train_step(self, data):
                    raise AssertionError

            model = Stepping([self.library.layers.Dense(2)])
            model.compile("sgd", "mse", metrics=["mae"])
            return model

    result = launch("Experiment.task = @Ignoring()", f"Ignoring.library = {library!r}", UNSCORED)
    assert result.err.count("warning") == 1
    assert "own train_step, compiled optimizer, compiled loss or compiled metrics" in result.err


def test_a_matrix_metric_is_recorded_and_one_named_loss_gets_a_warning(launch):
    class Confusion(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="confusion")
            self.cells = self.add_variable((2, 2), "zeros")

        def update_state(self, labels, outputs):
            found = tf.argmax(outputs, axis=1)
            self.cells.assign_add(tf.math.confusion_matrix(labels, found, 2, dtype=tf.float32))

        def result(self):
            return self.cells

    @gin.configurable
    class Confused(toy.Toy):
        def build_metrics(self, training):
            return [Confusion(), keras.metrics.SparseCategoricalAccuracy(name="accuracy")]

    launch("Experiment.task = @Confused()", "Toy.stochastic = False")
    scores, labels = rows("validation")[-1]["metrics"], toy.examples(23, len("validation"))[1]
    matrix = np.array([[scores[f"confusion/{i}/{j}"] for j in range(2)] for i in range(2)])
    assert matrix.sum(axis=1).tolist() == np.bincount(labels).tolist()
    assert matrix.trace() / 23 == pytest.approx(scores["accuracy"])


@in_both
def test_a_stock_metric_that_would_mix_tuple_labels_is_refused(launch, library):
    @gin.configurable
    class Paired(toy.Toy):
        def build_inputs(self, split, context):
            x, _ = toy.examples(16, 0)
            return controller.data.from_arrays(x, (x[:, :2], x[:, 2:]))

        def build_losses(self, labels, outputs):
            return tf.square(labels[0] - outputs)

        def build_metrics(self, training):
            return [self.library.metrics.MeanAbsoluteError(name="error")]

    result = launch("Experiment.task = @Paired()", f"Paired.library = {library!r}", expect=2)
    assert "'error' takes tensors, but the labels are a tuple" in result.err


@pytest.mark.launches
@pytest.mark.parametrize(
    "option",
    [{"clipnorm": 0.1}, {"global_clipnorm": 0.1}, {"clipvalue": 0.05}, {"loss_scale_factor": 64}],
    ids=str,
)
def test_an_optimizers_own_options_give_fits_update_on_any_replica_count(option):
    class Clipped(InOrder):
        def build_optimizer(self, model):
            return keras.optimizers.SGD(0.5, **option)

        def build_metrics(self, training):
            return []

    task = Clipped()
    keras_compat.seed_everything(0)
    model = task.build_model()
    model.compile(task.build_optimizer(model), keras.losses.SparseCategoricalCrossentropy(True))
    model.run_eagerly = True
    model.fit(*toy.examples(24, len("train")), batch_size=8, shuffle=False, verbose=0)
    for replicas in (None, 2):
        outcome = train(Clipped(eval_splits=()), 3, num_virtual_cpus=replicas)
        kernel = outcome.final["model/layers/0/kernel"]
        np.testing.assert_allclose(kernel, model.layers[0].kernel, atol=1e-6)


# Step 7 is within an epoch, and step 12 ends one.
@pytest.mark.parametrize(("library", "step"), [("keras", 7), ("tf_keras", 12)])
def test_a_py_dataset_ends_its_epochs_and_resumes_exactly(launch, library, step):
    calls = []

    class Shuffling(toy.LIBRARIES[library].utils.Sequence):
        def __init__(self, split):
            super().__init__()
            self.split, self.order = split, np.arange(20)
            self.x, self.y = toy.examples(20, 0)

        def __len__(self):
            return 3

        def __getitem__(self, index):
            taken = self.order[index * 8 :][:8]
            return self.x[taken] + random.random() * (self.split == "train"), self.y[taken]

        def on_epoch_end(self):
            calls.append(self.split)
            np.random.shuffle(self.order)

    @gin.configurable
    class Fed(toy.Toy):
        def build_inputs(self, split, context):
            return Shuffling(split)

    task = "Experiment.task = @Fed()", f"Fed.library = {library!r}", "Toy.stochastic = False"
    assert not launch(*task, model_dir="straight").err
    assert calls.count("train") == 10
    for steps in (step, 30):
        assert not launch(*task, f"Experiment.train_steps = {steps}").err
    assert_identical(tensors(), tensors("straight"))


@pytest.mark.parametrize("kind", ["layer", "generator", "clock"])
def test_a_py_dataset_is_warned_of_at_launch_only_if_its_batches_cannot_repeat(launch, kind):
    x, y = toy.examples(8, 0)
    noise, draws = keras.layers.GaussianNoise(1.0), np.random.default_rng(0)

    class Noisy(keras.utils.PyDataset):
        num_batches = 3

        def __getitem__(self, index):
            if kind == "clock":
                return x + time.monotonic() % 1, y
            return noise(x, training=True) if kind == "layer" else x + draws.random(), y

    @gin.configurable
    class FedNoise(toy.Toy):
        def build_inputs(self, split, context):
            return Noisy() if split == "train" else super().build_inputs(split, context)

    warnings = launch("Experiment.task = @FedNoise()", *PLAIN).err
    assert ("another batch each time" in warnings) == (kind == "clock")


def test_a_data_frame_is_a_matrix_of_numbers_or_a_dict_of_columns():
    Path("table.csv").write_text("size,count,name,label\n1.5,2,a,0\n,4,b,1\n")
    frame = pd.read_csv("table.csv").set_axis([7, 3])

    def read(features):
        source = controller.data.from_arrays(features, frame["label"])
        assert source.labels.tolist() == [0, 1]
        return next(iter(controller.data.pipelines.one_pass(source, 2)))[0]

    np.testing.assert_array_equal(read(frame[["size", "count"]]), [[1.5, 2], [np.nan, 4]])
    assert read(frame[["name"]]).numpy().tolist() == [[b"a"], [b"b"]]
    columns = read(frame[["count", "name"]])
    assert {k: v.numpy().tolist() for k, v in columns.items()} == {
        "count": [2, 4],
        "name": [b"a", b"b"],
    }


@pytest.mark.launches
@in_both
@pytest.mark.usefixtures("each_way_of_scoring")
def test_evaluating_a_stateful_rnn_starts_from_zero_and_leaves_training_alone(library):
    class Streams(toy.Toy):
        def build_inputs(self, split, context):
            x, y = toy.examples(24, 0)
            return tf.data.Dataset.from_tensor_slices((x[..., None], y)).batch(8)

        def build_model(self):
            rnn = self.library.layers.SimpleRNN(2, stateful=True)
            return self.library.Sequential([self.library.Input((4, 1), batch_size=8), rnn])

    experiment = experiment_of(Streams(library), solver={"optimizer": "sgd"})
    trainer = experiment.build_trainer("run")
    evaluator = experiment.build_evaluators(trainer)["validation"]
    (state,) = trainer.model.layers[0].states
    assert not state.numpy().any()
    from_zero = evaluator.evaluate(-1)
    state.assign(np.ones((8, 2), "float32"))  # As if training were within a stream.
    before = values_of(trainer)
    assert evaluator.evaluate(-1) == from_zero
    assert (state.numpy() == 1).all()
    assert_identical(values_of(trainer), before)
