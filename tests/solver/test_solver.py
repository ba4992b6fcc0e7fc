"""Each Solver field changes the update as its formula says, in both Keras libraries."""

import itertools

import gin
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.solver import schedules
from tests import toy
from tests.helpers import assert_close, reference, rows, saved, tensors
from tests.trainers import (
    train,
)

RATE = 0.01
FIRST = {"body/kernel": 0.5, "body/bias": 0.25, "head/kernel": -1.0, "head/bias": 2.0}
both_libraries = pytest.mark.parametrize("library", toy.LIBRARIES)


@gin.configurable
class Chain(toy.Toy):
    """Maps the input 3 through two one-unit layers. The loss is the output."""

    eval_splits = ()

    def __init__(self, library="keras", normalized=False):
        self.library, self._normalized = toy.LIBRARIES[library], normalized

    def build_model(self):
        library, task = self.library, self

        def unit(name):
            kernel, bias = (
                library.initializers.Constant(FIRST[f"{name}/{part}"])
                for part in ("kernel", "bias")
            )
            return library.layers.Dense(1, kernel_initializer=kernel, bias_initializer=bias)

        class Network(library.Model):
            def __init__(self):
                super().__init__()
                self.body, self.head = unit("body"), unit("head")
                self.norm = task.solver.batch_norm(library) if task._normalized else None

            def call(self, features, training=False):
                features = self.head(self.body(features))
                return self.norm(features, training=training) if self.norm else features

        return Network()

    def build_inputs(self, split, context):
        features = [[1.0], [5.0]] if self._normalized else [[3.0]]
        return controller.data.from_arrays(features, np.zeros(len(features)))

    def build_losses(self, labels, outputs):
        return outputs**2 if self._normalized else outputs

    def build_metrics(self, training):
        return []

    def backbone_variables(self, model):
        return model.body.variables


def expected(steps, optimizer="sgd", rate=lambda t: RATE, l2=0, decay=0, clip=np.inf, backbone=1):
    weights, velocity, mean, square = np.array(list(FIRST.values())), 0, 0, 0
    is_kernel, scale = np.array([1, 0, 1, 0]), np.array([backbone, backbone, 1, 1])
    for t in range(steps):
        kernel, bias, head, _ = weights
        gradient = np.array([3 * head, head, 3 * kernel + bias, 1]) + l2 * weights * is_kernel
        gradient *= min(1, clip / np.linalg.norm(gradient))
        if optimizer == "sgd":
            change = velocity = 0.9 * velocity - rate(t) * gradient
        else:
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            spread = np.sqrt(square / (1 - 0.999 ** (t + 1)))
            change = -rate(t) * mean / (1 - 0.9 ** (t + 1)) / spread
        weights = weights + scale * (change - rate(t) * decay * weights * is_kernel)
    return weights


def chain_weights(values):
    return np.array([values[f"model/{key}"].item() for key in FIRST])


def launched(launch, library, *bindings):
    own = ("Experiment.task = @Chain()", f"Chain.library = {library!r}", "Solver.optimizer = 'sgd'")
    launch(*own, "Experiment.train_steps = 4", *bindings)
    return chain_weights(tensors())


CLIPPING = {"use_gradient_clipping": True}
POLY = {"learning_policy": "poly", "poly_learning_power": 2, "poly_end_learning_rate": 0.002}
# The optimizers, the schedule's wrapper and the names of kernels are each library's own.
IN_BOTH = [
    ({"optimizer": "adam"}, {"optimizer": "adam"}),
    (POLY, {"rate": lambda t: 0.008 * (1 - t / 4) ** 2 + 0.002}),
    (
        {"optimizer": "adamw", "adamw_weight_decay": 3, "backbone_learning_rate_multiplier": 0.1},
        {"optimizer": "adam", "decay": 3, "backbone": 0.1},
    ),
]
IN_EITHER = [
    ({}, {}),
    ({"base_learning_rate": 0.03}, {"rate": lambda t: 0.03}),
    ({"learning_policy": "cosine"}, {"rate": lambda t: RATE * (1 + np.cos(np.pi * t / 4)) / 2}),
    ({"warmup_steps": 3}, {"rate": lambda t: RATE * min(t / 3, 1)}),
    ({"weight_decay": 2}, {"l2": 2}),
    ({**CLIPPING, "weight_decay": 30}, {"clip": 10, "l2": 30}),
    ({**CLIPPING, "clip_gradient_norm": 0.5}, {"clip": 0.5}),
    ({"clip_gradient_norm": 0.5}, {}),
    ({"optimizer": "adamw", "adamw_weight_decay": 3}, {"optimizer": "adam", "decay": 3}),
]
FIELDS = [
    *((library, *case) for case in IN_BOTH for library in toy.LIBRARIES),
    *((library, *case) for case, library in zip(IN_EITHER, itertools.cycle(toy.LIBRARIES))),
]


@pytest.mark.launches
@pytest.mark.parametrize(
    ("library", "fields", "formula"),
    FIELDS,
    ids=lambda each: each if isinstance(each, str) else "-".join(each),
)
def test_a_field_acts_by_its_formula(library, fields, formula):
    found = chain_weights(train(Chain(library), 4, {"optimizer": "sgd", **fields}).final)
    assert found == pytest.approx(expected(4, **formula), abs=2e-6)
    assert not formula or found != pytest.approx(expected(4), abs=1e-3)


@pytest.mark.launches
def test_weight_decay_is_part_of_the_loss():
    first = train(Chain(), 1, {"optimizer": "sgd", "weight_decay": 2}).logs
    assert (first["weight_decay"], first["loss"]) == pytest.approx((1.25, 0.25 + 1.25))


@pytest.mark.launches
@both_libraries
def test_batch_norm_comes_from_the_solver(library):
    solver = {"optimizer": "sgd", "batchnorm_momentum": 0.75, "batchnorm_epsilon": 3}
    outcome = train(Chain(library, normalized=True), 1, solver)
    # The layer sees 1.25 and -0.75: mean 0.25, variance 1.
    assert outcome.final["model/norm/moving_mean"] == pytest.approx(0.25 * 0.25)
    assert outcome.logs["loss"] == pytest.approx(1 / (1 + 3))


@both_libraries
def test_a_keras_optimizer_and_schedule_can_be_bound(launch, library):
    found = launched(
        launch,
        library,
        "import controller.solver.keras_names",
        f"Solver.optimizer = @{library}.optimizers.SGD",
        f"{library}.optimizers.SGD.momentum = 0.9",
        "Solver.learning_policy = @ExponentialDecay()",
        "ExponentialDecay.initial_learning_rate = 0.02",
        "ExponentialDecay.decay_steps = 1",
        "ExponentialDecay.decay_rate = 0.5",
        "Solver.backbone_learning_rate_multiplier = 2",
    )
    assert found == pytest.approx(expected(4, rate=lambda t: 0.02 / 2**t, backbone=2), abs=2e-6)
    assert "already complete" in launch(gin_file=None).out


@pytest.mark.parametrize("policy", ["poly", "cosine"])
def test_schedules_match_deeplab2(policy):
    given = reference("learning_rate")
    names = (
        "base_learning_rate",
        "training_number_of_steps",
        "poly_learning_power",
        "poly_end_learning_rate",
    )
    schedule = schedules.WarmedUp(
        schedules.Decay(policy, *map(given.get, names)), given["warmup_steps"]
    )
    found = [float(schedule(tf.constant(step))) for step in given["steps"]]
    assert found == pytest.approx(given[policy], rel=1e-5, abs=1e-9)


@pytest.mark.launches
@pytest.mark.parametrize(("library", "feed"), [("keras", "source"), ("tf_keras", "dataset")])
def test_accumulating_4_times_8_matches_a_batch_of_32(library, feed):
    def in_parts(count):
        task = toy.Toy(library, feed, stochastic=False, train_size=67, eval_splits=())
        solver = {"optimizer": "sgd", **CLIPPING, "clip_gradient_norm": 0.2}
        return train(task, solver=solver | {"accumulation_steps": count}, batch_size=32)

    whole, accumulated = in_parts(1), in_parts(4)
    assert_close(accumulated.final, whole.final)
    assert accumulated.logs == pytest.approx(whole.logs)


def test_a_custom_step_with_two_optimizers_accumulates(launch):
    launch("Experiment.task = @Gan()", "Solver.accumulation_steps = 2")
    found = tensors()
    assert found["optimizer/critic/iterations"] == found["optimizer/generator/iterations"] == 30
    assert found["model/generator/bias"].any() and not any(key.startswith("other") for key in found)


# The other two pairs resume, in tests/engine/training/test_replicas.py.
@pytest.mark.launches
@pytest.mark.parametrize(("library", "precision"), [("keras", "bfloat16"), ("tf_keras", "float16")])
def test_mixed_precision_learns(library, precision):
    full = train(toy.Toy(library))
    mixed = train(toy.Toy(library), precision=precision)
    assert not mixed.err and mixed.final.keys() == full.final.keys()
    assert full.scores["loss"] != mixed.scores["loss"] < 0.6


@both_libraries
def test_an_update_skipped_for_overflow_still_counts(launch, library):
    # The body kernel's gradient is 3, which overflows float16 when scaled by 2^15.
    dense = ("CheckpointHook.every_steps = 1", "Experiment.batch_size = 1")
    found = launched(launch, library, "Experiment.precision = 'float16'", *dense)
    assert [tensors(step=step)["optimizer/iterations"] for step in saved()] == [1, 2, 3, 4]
    assert tensors(step=1)["model/body/kernel"] == FIRST["body/kernel"]
    assert rows()[-1]["metrics"]["loss_scale"] == 2**14
    assert found == pytest.approx(expected(3), abs=1e-3)


@pytest.mark.parametrize(
    ("bindings", "words"),
    [
        (["Solver.accumulation_steps = 3"], "multiple of 3"),
        (["Solver.adamw_weight_decay = 0.1"], "'adamw'"),
        (["Solver.backbone_learning_rate_multiplier = 0.1"], "backbone_variables"),
        (["Solver.batchnorm_momentum = 1.5"], "at most 1"),
        (["Experiment.precision = 'bf16'"], "'bfloat16'"),
        (
            ["import controller.solver.keras_names", "Solver.optimizer = @tf_keras.optimizers.SGD"],
            "must be from keras.optimizers",
        ),
    ],
)
def test_bad_settings(launch, bindings, words):
    assert words in launch(*bindings, expect=2).err


def test_a_setting_cannot_be_assigned_where_that_would_have_no_effect():
    experiment = controller.Experiment(task=toy.Toy(), train_steps=1)
    for owner, name in [(experiment.solver, "base_learning_rate"), (experiment, "batch_size")]:
        with pytest.raises(AttributeError, match=f"{name} cannot be changed"):
            setattr(owner, name, 4)
