"""Models and inputs that XLA takes in blocks train as they do without it, and as under Keras."""

import functools
import json
import re
import time

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.compat import lookups, tf_private
from controller.engine.inputs import blocks
from controller.engine.step import compilation, multi_step, vectorising
from controller.solver import sparse_updates
from tests import toy
from tests.helpers import AS_BY_DEFAULT, assert_close, history
from tests.trainers import (
    PLAIN,
    UNSCORED,
    assert_resumes_exactly,
    experiment_of,
    train,
)

TOKENS, WORDS = 5, 20


@gin.configurable
class Words(toy.Toy):
    def __init__(self, body="flat", bad_id=None, **options):
        super().__init__(**options)
        self.body, self.bad_id = body, bad_id

    def build_model(self):
        k = self.library
        tokens = k.Input((TOKENS,), dtype="int32")
        x = k.layers.Embedding(WORDS, 4)(tokens)
        if self.body == "attention":
            x = k.layers.MultiHeadAttention(2, 2, use_bias=False)(x, x)
        x = k.layers.GRU(3)(x) if self.body == "gru" else k.layers.Flatten()(x)
        return k.Model(tokens, k.layers.Dense(2)(x))

    def build_inputs(self, split, context):
        ids = np.random.RandomState(0).randint(WORDS, size=(50, TOKENS)).astype(np.int32)
        labels = ids[:, 0].astype(np.int64) % 2
        if context.training and self.bad_id is not None:
            ids[37, 2] = self.bad_id
        if self.feed == "dataset":
            return tf.data.Dataset.from_tensor_slices((ids, labels)).batch(context.batch_size)
        source = controller.data.from_arrays(ids, labels)
        return source.map(self._checked) if self.feed == "map" else source

    def _checked(self, ids, label, seed):
        tf.debugging.assert_less(ids, WORDS, "no such word")
        return ids, label


@pytest.mark.launches
@pytest.mark.parametrize(
    ("library", "body", "feed"),
    [("keras", "gru", "dataset"), ("keras", "attention", "map"), ("tf_keras", "flat", "source")],
)
def test_weights_and_curves_are_those_of_the_plain_graph(library, body, feed):
    task = functools.partial(Words, body, library=library, feed=feed, eval_splits=())
    compiled, plain = train(task(), jit_compile="auto"), train(task())
    assert "XLA is on" in compiled.out
    assert_close(compiled.final, plain.final, 1e-4)
    assert compiled.logs == pytest.approx(plain.logs, abs=1e-4)


def test_a_pipeline_with_short_batches_resumes_exactly_for_any_loop_length(launch):
    same = ("Toy.feed = 'dataset'", "Experiment.train_steps = 120", AS_BY_DEFAULT, UNSCORED)
    assert_resumes_exactly(launch, *same, step=48, then=["Controller.steps_per_loop = 5"])
    assert history() == history(run="straight")


@pytest.mark.parametrize(
    ("library", "feed", "bad_id", "message"),
    [
        ("keras", "source", WORDS, "The id 20 in example 37 is out of range"),
        ("tf_keras", "dataset", -1, "The id -1 in row 5 of the training batch"),
        ("keras", "map", WORDS, "Cannot read example 37: no such word"),
    ],
)
def test_a_bad_id_is_named_and_not_clamped(launch, library, feed, bad_id, message):
    settings = {"library": library, "feed": feed, "bad_id": bad_id}
    bindings = (f"Words.{name} = {value!r}" for name, value in settings.items())
    result = launch("Experiment.task = @Words()", *bindings, AS_BY_DEFAULT, UNSCORED, expect=2)
    assert "XLA is on" in result.out and message in result.err


@pytest.mark.parametrize("bad", [-1, 3])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, ids: tf.gather(table, ids),
        lambda table, ids: tf.gather(tf.transpose(table), ids, axis=-1),
        lambda table, ids: tf.gather_nd(table + 0, ids[:, None]),
        lambda table, ids: table.scatter_add(tf.IndexedSlices(tf.ones([2, 5]), ids)),
        lambda table, ids: tf.math.unsorted_segment_sum(tf.ones([2]), ids, 3),
    ],
)
def test_an_id_is_out_of_range_just_where_tensorflow_refuses_it(look_up, bad):
    table = tf.Variable(tf.zeros([3, 5]))

    @tf.function(jit_compile=True, autograph=False)
    def passes(ids):
        return lookups.ids_are_in_range(tf.convert_to_tensor(look_up(table, ids)))

    try:
        is_taken = look_up(table, tf.constant([0, bad])) is not None
    except tf.errors.InvalidArgumentError:
        is_taken = False
    assert passes(tf.constant([0, 2])) and bool(passes(tf.constant([0, bad]))) == is_taken


@pytest.mark.launches
def test_a_look_up_that_cannot_be_checked_keeps_xla_off():
    task = Words(library="tf_keras", eval_splits=())
    outcome = train(task, 1, {"accumulation_steps": 2}, jit_compile="auto")
    assert "XLA is off: the step has" in outcome.out


def traced(function):
    return tf.function(function).get_concrete_function(tf.TensorSpec([None], tf.int32))


def test_a_look_up_that_tensorflow_would_not_run_is_not_checked():
    def step(ids):
        tf.gather([1.0, 2.0], ids)
        return lookups.ids_are_in_range(tf.gather([1.0, 2.0, 3.0], ids))

    assert [bool(traced(step)(tf.constant([each]))) for each in (2, 3)] == [True, False]


def test_a_look_up_in_a_called_function_is_unchecked_unless_its_ids_are_constants():
    by_ids = tf.function(lambda ids: tf.gather([1.0, 2.0], ids))
    of_ids = tf.function(lambda ids: tf.gather(ids, [0, 1]))
    assert lookups.unchecked_in(traced(lambda ids: by_ids(ids))) == {"GatherV2"}
    assert not lookups.unchecked_in(traced(lambda ids: of_ids(ids)))


@pytest.mark.launches
@pytest.mark.parametrize("is_called", [False, True])
def test_draws_from_a_seed_that_does_not_advance_keep_xla_off(is_called):
    seeds, generator = keras.random.SeedGenerator(0), tf.random.Generator.from_seed(0)
    stored = tf.Variable([1, 2])
    fixed = [
        lambda ids: keras.random.normal([3], seed=7),
        lambda ids: tf.random.stateless_uniform([3], ids[:2]),
        lambda ids: tf.random.stateless_categorical([[0.0, 0.0]], 3, stored),
    ]
    advancing = [
        lambda ids: keras.random.dropout(tf.ones([3]), 0.5, seed=seeds),
        lambda ids: generator.normal([3]),
        lambda ids: tf.random.stateless_uniform([3], generator.make_seeds(1)[:, 0]),
    ]
    for draw in fixed + advancing:
        inner = tf.function(draw) if is_called else draw
        step = traced(lambda ids, inner=inner: inner(ids))
        why_not = compilation.why_uncompilable(step, tf.range(4))
        assert "fixed seed" in why_not if draw in fixed else why_not is None


def test_a_pipeline_that_turns_slow_is_not_read_far_ahead():
    def slow(number):
        time.sleep(0.3 * (number > 0))
        return number

    numbers = tf.data.Dataset.range(32).map(
        lambda number: tf.ensure_shape(tf.numpy_function(slow, [number], tf.int64), [])
    )
    arguments = iter(numbers), tf.constant(0, tf.int64), tf.constant(32, tf.int64), 32
    is_halted = tf.Variable(False)
    assert tf.function(lambda: blocks.read(*arguments, is_halted).length, autograph=False)() <= 2


@pytest.mark.launches
@pytest.mark.parametrize("feed", ["source", "dataset"])
def test_it_trains_with_op_determinism(feed, request):
    tf.config.experimental.enable_op_determinism()
    request.addfinalizer(tf_private.disable_determinism)
    outcome = train(toy.Toy(feed=feed, stochastic=False), jit_compile="auto")
    assert "XLA is on" in outcome.out and tf_private.is_deterministic()


@pytest.mark.launches
def test_adagrad_trains_on_two_replicas_as_on_one():
    class WithAdagrad(Words):
        def build_optimizer(self, model):
            return keras.optimizers.Adagrad(0.1)

    two = tf.distribute.MirroredStrategy(["cpu:0", "cpu:1"])
    on_two = train(WithAdagrad(eval_splits=()), 5, strategy=two)
    on_one = train(WithAdagrad(eval_splits=()), 5, strategy="default")
    assert on_two.logs == pytest.approx(on_one.logs, abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"clipvalue": 0.5}, {"global_clipnorm": 1.0}])
@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_sparse_updates_are_those_of_the_stock_optimizer(library, options):
    k = toy.LIBRARIES[library]
    kind = keras.optimizers.Adagrad if k is keras else k.optimizers.legacy.Adam
    draws = np.random.RandomState(0)
    start = draws.normal(size=(6, 3)).astype(np.float32)
    (ours, mine), (stock, theirs) = ((kind(0.1, **options), tf.Variable(start)) for _ in range(2))
    for _ in range(5):  # Seven rows of six, so that some repeat.
        values, rows = draws.normal(size=(7, 3)).astype(np.float32), draws.randint(5, size=7)
        gradient = tf.IndexedSlices(tf.constant(values), tf.constant(rows), tf.constant([6, 3]))
        sparse_updates.apply_gradients(ours, [(gradient, mine)])
        stock.apply_gradients([(gradient, theirs)])
    np.testing.assert_allclose(mine, theirs, atol=1e-5)
    assert not np.allclose(mine, start) and "update_step" not in vars(ours)


@pytest.mark.launches
def test_a_pipeline_that_reads_a_variable_sees_each_step():
    class Counting(toy.Toy):
        def __init__(self):
            super().__init__(stochastic=False, eval_splits=())
            self.taken = tf.Variable(0.0, trainable=False)

        def build_inputs(self, split, context):
            options = tf.data.Options()
            options.experimental_optimization.inject_prefetch = False
            batches = tf.data.Dataset.from_tensors(toy.examples(8, 0))
            return batches.map(lambda x, y: (x * 0 + self.taken, y)).with_options(options)

        def train_step(self, inputs, model, optimizer):
            lag = self.taken.assign_add(1) - 1 - inputs[0][0, 0]
            return super().train_step(inputs, model, optimizer) | {"lag": lag}

    outcome = train(Counting(), jit_compile="auto")
    assert "XLA is on" in outcome.out and outcome.logs["lag"] == 0


@pytest.mark.parametrize("setting", ["'auto'", "False"])
def test_status_gives_the_wait_for_input(launch, setting):
    launch(*PLAIN, "Toy.feed = 'dataset'", f"Experiment.jit_compile = {setting}")
    share = json.loads(launch(mode="status", json=True).out)["input_wait_share"]
    assert 0 < share < 1
    assert f"spent {share:.0%} of its time waiting for input" in launch(mode="status").out


@pytest.mark.launches
@pytest.mark.parametrize("feed", ["source", "dataset"])
def test_a_compiled_evaluation_scores_as_keras_does(feed):
    task = toy.Toy(feed=feed, eval_size=8 * 40 + 3)
    experiment = controller.Experiment(task=task, batch_size=8, train_steps=1)
    trainer = experiment.build_trainer("run")
    evaluator = experiment.build_evaluators(trainer)["validation"]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    trainer.model.compile(loss=loss, metrics=["accuracy"], run_eagerly=True)
    x, y = toy.examples(8 * 40 + 3, len("validation"))
    for num_steps, size in ((-1, len(x)), (35, 8 * 35)):
        expected = trainer.model.evaluate(x[:size], y[:size], 1000, verbose=0, return_dict=True)
        assert evaluator.evaluate(num_steps) == pytest.approx(expected, abs=1e-5)
    assert evaluator._multi_batch.is_compiled


@pytest.mark.launches
@pytest.mark.parametrize("feed", ["source", "dataset"])
@pytest.mark.parametrize(
    ("fault", "message"), [("id", "The id 20 in"), ("label", "The label 2 of")]
)
def test_a_compiled_evaluation_names_a_bad_example(feed, fault, message):
    class LateFault(Words):
        def build_inputs(self, split, context):
            ids, labels = np.zeros((400, TOKENS), np.int32), np.zeros(400, np.int64)
            if not context.training:
                ids[301], labels[301] = (WORDS, 0) if fault == "id" else (0, 2)
            if feed == "source":
                return controller.data.from_arrays(ids, labels)
            return tf.data.Dataset.from_tensor_slices((ids, labels)).batch(8)

    experiment = controller.Experiment(task=LateFault(), batch_size=8, train_steps=1)
    evaluator = experiment.build_evaluators(experiment.build_trainer("run"))["validation"]
    where = "example 301" if feed == "source" else "row 5 of batch 37"
    with pytest.raises(controller.ConfigError, match=f"{message} {where}"):
        evaluator.evaluate(-1)
    assert evaluator._multi_batch.is_compiled


@pytest.mark.launches
def test_a_split_that_is_scored_again_starts_from_the_same_state():
    class Counting(toy.Toy):
        seen = tf.Variable(0.0)

        def validation_step(self, inputs, model):
            logs = {"seen": self.seen.assign_add(1), "perplexity": tf.constant(np.inf)}
            return super().validation_step(inputs, model) | logs

    task = Counting(eval_size=8 * 41, stochastic=False)
    experiment = controller.Experiment(task=task, batch_size=8, train_steps=1)
    evaluator = experiment.build_evaluators(experiment.build_trainer("run"))["validation"]
    assert evaluator.evaluate(-1)["seen"] == 21 and evaluator._multi_batch.is_compiled


@pytest.mark.launches
@pytest.mark.parametrize("stage", ["filter", "ignore_errors", "uneven"])
def test_a_compiled_evaluation_scores_each_example_once_whatever_the_length_seems(stage):
    class Numbered(toy.Toy):
        def build_inputs(self, split, context):
            if context.training:
                return super().build_inputs(split, context)
            x, y = toy.examples(1500, 0)
            x[:, 0] = np.arange(1500)
            rows = tf.data.Dataset.from_tensor_slices((x, y))
            if stage == "filter":
                return rows.filter(lambda x, y: x[0] < 1203).batch(8)
            if stage == "uneven":
                parts = rows.take(803).batch(8), rows.skip(803).take(400).batch(8)
                return parts[0].concatenate(parts[1])
            check = tf.debugging.check_numerics
            rows = rows.map(lambda x, y: (x + 0 * check(tf.sqrt(1202 - x[0]), "late"), y))
            return rows.ignore_errors().batch(8)

        def validation_step(self, inputs, model):
            return super().validation_step(inputs, model) | {"n": tf.reduce_mean(inputs[0][:, 0])}

    experiment = controller.Experiment(task=Numbered(stochastic=False), batch_size=8, train_steps=1)
    evaluator = experiment.build_evaluators(experiment.build_trainer("run"))["validation"]
    scores = [evaluator.evaluate(-1) for _ in range(3)]  # Each is cut into other spans.
    assert scores[0]["n"] == pytest.approx(601) and scores[0] == scores[1] == scores[2]
    assert evaluator._multi_batch.is_compiled


@pytest.mark.launches
def test_a_stop_in_a_long_block_leaves_the_pipeline_just_after_the_last_step():
    def halt_midway(number):
        if number == 1500:
            trainer.halt()

    class Halting(toy.Toy):
        def build_inputs(self, split, context):
            def batch(number):
                tf.numpy_function(halt_midway, [number], [])
                return tf.fill([8, 4], tf.cast(number, tf.float32) / 1024), tf.zeros(8, tf.int64)

            return tf.data.Dataset.range(9000).map(batch)

    trainer = experiment_of(Halting(stochastic=False), jit_compile="auto").build_trainer("run")
    trainer.train(tf.constant(5000))
    assert trainer._mode is compilation.Mode.BLOCK and 1400 < int(trainer.step) < 1600
    assert next(trainer.reader.iterator)[0][0, 0] * 1024 == int(trainer.step)


@pytest.mark.parametrize(("units", "reason"), [(32, None), (256, "the step is large")])
def test_a_wide_recurrent_layer_is_left_to_tensorflow(units, reason):
    layer, spec = keras.layers.LSTM(units), tf.TensorSpec([48, 20, 16])
    layer.build(spec.shape)
    step = tf.function(lambda x: layer(x)).get_concrete_function(spec)
    assert compilation.why_unsuited(step, spec, 48) == reason


@pytest.mark.launches
def test_microbatches_of_unknown_size_are_not_padded_where_examples_are_paired():
    class Pairing(toy.Toy):
        def build_model(self):
            paired = keras.layers.Lambda(lambda x: x + tf.roll(x, 1, 0) / 2)
            return keras.Sequential([keras.Input((4,)), paired, keras.layers.Dense(2)])

    def weights(jit_compile):
        task = Pairing(feed="dataset", eval_splits=())
        return train(task, solver={"accumulation_steps": 2}, jit_compile=jit_compile).final

    assert_close(weights(jit_compile=True), weights(jit_compile=False))


@pytest.mark.launches
@pytest.mark.parametrize(("optimizer", "is_copied"), [("Adam", True), ("SGD", False)])
def test_xla_takes_roots_from_a_copy_of_a_large_weight_with_the_same_result(optimizer, is_copied):
    def trained(wrap):
        weight, count = tf.Variable(tf.ones([64, 48])), tf.Variable(0, dtype=tf.int64)
        rule = getattr(keras.optimizers, optimizer)(0.1)
        rule.build([weight])

        def step(gradient):
            count.assign_add(1)
            rule.apply([gradient], [weight])
            return tf.cast(tf.norm(gradient), tf.float64), True  # A root, but of no weight.

        wrapped = wrap(tf.function(step).get_concrete_function(tf.TensorSpec([64, 48])), count)
        take = multi_step.compiled_steps(lambda batch: wrapped(batch)[0] != 0)
        block = tf.random.stateless_normal([3, 64, 48], [0, 1]), tf.constant(3, tf.int64)
        program = take.experimental_get_compiler_ir(*block)(stage="optimized_hlo")
        assert take(*block)[0] == 3
        return weight.numpy(), len(re.findall(r"f32\[64,48\]\S* copy\(", program))

    (plain, before), (weight, after) = map(
        trained, (lambda step, _: step, vectorising.with_copies_of_weights)
    )
    np.testing.assert_allclose(weight, plain, atol=1e-6)
    assert (after > before) == is_copied
