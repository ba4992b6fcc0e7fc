"""A checkpoint holds all that the model computes with, and every load checks that it does."""

import functools
import types

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.checkpoints.tensors import TensorReader, write_tensors
from controller.engine.model import adaptation, leftovers
from controller.engine.parts import ModelParts
from controller.records.acceptance import Acceptance
from tests import toy
from tests.helpers import assert_identical, contents, history, rows, saved, tensors
from tests.trainers import (
    PLAIN,
)

in_both = pytest.mark.parametrize("library", toy.LIBRARIES)
COLOURS = {"red": 0, "green": 1, "blue": 2, "grey": 0}
DRIFTED = "Colours.counts = (10, 20, 30, 40)"


@gin.configurable
class Colours(toy.Toy):
    """The commonest word gets the first id, so other `counts` give another vocabulary."""

    def __init__(self, where="model", counts=(30, 20, 10, 0), **options):
        super().__init__(**options)
        self.where, self.seen = where, np.repeat(list(COLOURS), counts)
        self.lookup = self.adapted() if where in ("pipeline", "encoded once") else None
        self.words = np.array(["red", "green", "blue"] * 8)
        self.ids = self.lookup(self.words).numpy() if where == "encoded once" else None

    def adapted(self):
        lookup = self.library.layers.StringLookup()
        lookup.adapt(self.seen)
        return lookup

    def build_inputs(self, split, context):
        features = self.words if self.ids is None else self.ids
        labels = [COLOURS[word] for word in self.words]
        batches = tf.data.Dataset.from_tensor_slices((features, labels)).batch(context.batch_size)
        if self.where not in ("pipeline", "nowhere"):
            return batches
        lookup = self.lookup or self.adapted()
        return batches.map(lambda words, labels: (lookup(words), labels))

    def build_model(self):
        k = self.library
        if self.where in ("pipeline", "encoded once", "nowhere"):
            return k.Sequential([k.layers.Embedding(9, 3)])
        lookup = self.adapted()
        size = len(set(self.seen)) + 1 if self.where == "sized by hand" else None
        table = k.layers.Embedding(size or lookup.vocabulary_size(), 3, name="table")
        word = k.Input((), dtype="string")
        return k.Model(word, table(lookup(word)))


def colours(library, where="model"):
    settings = f"Colours.library = {library!r}", f"Colours.where = {where!r}"
    return "Experiment.task = @Colours()", "Solver.base_learning_rate = 0.1", *settings


@pytest.mark.parametrize(("library", "where"), [("keras", "model"), ("tf_keras", "pipeline")])
def test_the_checkpoints_vocabulary_wins_in_every_mode(launch, library, where):
    task = colours(library, where)
    launch(*task, "Experiment.train_steps = 40", model_dir="straight")
    launch(*task)
    assert rows("validation")[-1]["metrics"]["accuracy"] == 1

    result = launch(*task, DRIFTED, mode="eval")
    assert "takes the checkpoint's vocabulary of 3 tokens" in result.out and not result.err
    assert history("validation", "run/evaluations/1") == history("validation")

    launch(*task, DRIFTED, "Experiment.train_steps = 40", mode="train")
    assert_identical(tensors(), tensors("straight"))
    launch(*task, DRIFTED, "Experiment.train_steps = 40", mode="continuous_eval")
    assert history("validation")[-1] == history("validation", "straight")[-1]

    if where == "model":
        launch(*task, DRIFTED, mode="export", checkpoint=40)
        exported = tf.saved_model.load("run/export/40")
        logits = exported.serve(["red", "green", "blue"])
        assert np.argmax(logits, axis=1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(("library", "where"), [("tf_keras", "model"), ("keras", "pipeline")])
def test_a_warm_start_brings_the_vocabulary_or_is_refused(launch, trained, library, where):
    trained(*colours(library, where))
    warm = *colours(library, where), "WarmStart.checkpoint = 'run'"
    assert not launch(*warm, "Solver.base_learning_rate = 0.0", DRIFTED, model_dir="warm").err
    assert history("validation", "warm") == history("validation")

    if where == "model":
        part = *warm, "Colours.counts = (10, 20, 30, 0)", "WarmStart.include = ['table']"
        assert "would get other ids" in launch(*part, model_dir="part", expect=2).err


@pytest.mark.parametrize(
    ("library", "where", "named"),
    [("keras", "sized by hand", "vocabulary_size()"), ("tf_keras", "encoded once", "task/lookup")],
)
def test_a_vocabulary_that_cannot_win_is_refused_by_name(launch, library, where, named):
    launch(*colours(library, where))
    before = contents()
    for mode in ("eval", "export", "train_and_eval"):
        result = launch(*colours(library, where), DRIFTED, mode=mode, expect=2)
        assert named in result.err and "string_lookup" in result.err
    assert contents() == before


@pytest.mark.parametrize(
    ("tokens", "loads_table", "is_refused"),
    [("ba", True, True), ("ba", False, False), ("ab", True, False), ("abc", True, False)],
)
@pytest.mark.parametrize("size", [None, 9])
def test_a_warm_start_may_load_what_does_not_depend_on_ids(tokens, loads_table, is_refused, size):
    lookup = keras.layers.StringLookup(vocabulary=list(tokens))
    table = keras.layers.Embedding(size or lookup.vocabulary_size(), 2)
    model = keras.Sequential([keras.Input((), dtype="string"), lookup, table])
    parts = ModelParts(model, toy.Toy())
    (path,) = parts.adaptable
    write_tensors("ckpt", {f"{path}/vocabulary": tf.constant(["a", "b"])})
    loaded = set(parts.model_weights()) if loads_table else set()
    acceptance = Acceptance(is_given=True)
    adaptation.require_same_ids(parts, TensorReader("ckpt"), loaded, acceptance)
    assert bool(acceptance.changes) == is_refused


def test_an_adapted_layer_that_nothing_keeps_must_learn_the_same_again(launch):
    task = colours("keras", "nowhere")
    assert not launch(*task, "Experiment.train_steps = 2").err + launch(*task).err
    for mode in ("eval", "train"):
        result = launch(*task, DRIFTED, "Experiment.train_steps = 40", mode=mode, expect=2)
        assert "was adapted to other data" in result.err
    assert "a layer that build_inputs adapts" in launch(*task, mode="export").err
    assert not any(b"green" in content for content in contents().values())


def test_an_export_without_the_tasks_vocabulary_says_so(launch, trained):
    task = colours("keras", "pipeline")
    trained(*task)
    for kind in ("keras", "saved_model"):
        result = launch(*task, mode="export", export_format=kind)
        assert "does not hold task/lookup" in result.err and "serving_signature" in result.err


@pytest.mark.launches
def test_an_export_without_the_tasks_statistics_is_refused():
    task = toy.Toy(stochastic=False)
    task.scale = keras.layers.Normalization()
    task.scale.adapt(np.arange(8.0).reshape(2, 4))
    run = controller.train(
        controller.Experiment(task=task, train_steps=1, jit_compile=False), "run"
    )
    for kind in ("keras", "saved_model"):
        with pytest.raises(controller.ConfigError, match=r"task/scale.*serving_signature"):
            run.export(format=kind)
    assert not any("export" in str(path) for path in contents())


@pytest.mark.launches
def test_an_export_says_nothing_of_a_decoder_or_a_teacher(capsys):
    task = toy.Toy(stochastic=False)
    task.classes = keras.layers.StringLookup(vocabulary=["cat", "dog"], invert=True)
    layers = keras.layers.Normalization(), keras.layers.Dense(2)
    task.teacher = keras.Sequential([keras.Input((4,)), *layers])
    experiment = controller.Experiment(task=task, train_steps=1, jit_compile=False)
    controller.train(experiment, "run").export()
    assert "does not hold" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("before", "now", "is_refused"),
    [
        ({"task/a": 5.0}, {"task/a": 0.0, "task/new": 0.0}, False),
        ({"task/a": 5.0, "task/gone": 5.0}, {"task/a": 0.0}, False),
        ({"task/gone": 5.0}, {"task/new": [0.0, 0.0]}, False),
        ({"task/constant": 5.0}, {"task/renamed": 5.0}, False),
        ({"other/0": [1, 2]}, {"other/0": [0, 0], "other/1": 0.0}, False),
        ({"task/a": 5.0}, {"task/renamed": 0.0}, True),
        ({"task/a": 5.0}, {"other/0": 0.0}, True),
        ({"task/helper/a": [5.0]}, {"task/helper/a": [0.0, 0.0]}, True),
        ({"other/0": 5.0}, {"other/0": 0.0, "other/1": 0.0}, True),
        ({"other/0": 5.0, "other/1": 6.0}, {"other/0": 0.0}, True),
    ],
)
def test_variables_may_come_and_go_but_no_value_is_lost(before, now, is_refused):
    write_tensors("ckpt", {key: tf.constant(value) for key, value in before.items()})
    variables = {key: tf.Variable(value) for key, value in now.items()}
    unknown = {key for key in before.keys() - now.keys() if key.startswith("task/")}
    acceptance = Acceptance(is_given=True)
    leftovers.require_none_lost(TensorReader("ckpt"), variables, unknown, acceptance)
    assert bool(acceptance.changes) == is_refused


def test_a_variable_that_only_initialize_makes_is_not_dropped(launch):
    @gin.configurable
    class MadeByInitialize(toy.Toy):
        def __init__(self):
            super().__init__(stochastic=False, eval_splits=())
            self.extras = []

        def initialize(self, model):
            self.extras.append(tf.Variable(2.0))

    launch("Experiment.task = @MadeByInitialize()", "Experiment.train_steps = 1", mode="train")
    assert "no place for 1 tensor" in launch("Experiment.task = @MadeByInitialize()", expect=2).err


def test_a_counter_may_be_added_to_a_task_but_not_renamed(launch):
    @gin.configurable
    class Counted(toy.Toy):
        def __init__(self, names):
            super().__init__(stochastic=False, eval_splits=())
            self.counts = {name: tf.Variable(0.0, trainable=False) for name in names}

        def train_step(self, inputs, model, optimizer):
            for count in self.counts.values():
                count.assign_add(1.0)
            return super().train_step(inputs, model, optimizer)

    def train(names, steps, **flags):
        settings = f"Counted.names = {names!r}", f"Experiment.train_steps = {steps}"
        return launch("Experiment.task = @Counted()", *settings, mode="train", **flags).err

    assert not train("a", 2) + train("ab", 3)
    assert tensors(under="task/") == {"task/counts/a": 3, "task/counts/b": 1}
    assert "(task/counts/a)" in train("cb", 4, expect=2)


@in_both
def test_statistics_boundaries_and_idf_weights_win_over_fresh_ones(launch, library):
    @gin.configurable
    class Mixed(toy.Toy):
        def __init__(self, shift=0):
            super().__init__(library)
            self.shift = shift

        def table(self, shift):
            x, y = toy.examples(40, 0)
            texts = np.array(["a b", "a", "a c", "b a"] * 9 + ["c b"] * 4)
            return {"x": x * 50 + 1000 + shift, "text": texts[: 40 - shift, None]}, y

        def build_inputs(self, split, context):
            return controller.data.from_arrays(*self.table(0))

        def build_model(self):
            k, (table, _) = self.library, self.table(self.shift)
            x, text = k.Input((4,), name="x"), k.Input((1,), dtype="string", name="text")
            scale, buckets = k.layers.Normalization(), k.layers.Discretization(num_bins=4)
            words = k.layers.TextVectorization(output_mode="tf_idf")
            for layer, name in ((scale, "x"), (buckets, "x"), (words, "text")):
                layer.adapt(table[name])
            embedded = k.layers.Flatten()(k.layers.Embedding(4, 2)(buckets(x)))
            joined = k.layers.Concatenate()([scale(x), embedded, k.layers.Flatten()(words(text))])
            return k.Model({"x": x, "text": text}, k.layers.Dense(2)(joined))

    launch("Experiment.task = @Mixed()")
    kept = {key.rpartition("/")[2] for key in tensors()}
    assert {"mean", "variance", "bin_boundaries", "vocabulary", "idf_weights"} <= kept
    assert not launch("Experiment.task = @Mixed()", "Mixed.shift = 20", mode="eval").err
    assert history("validation", "run/evaluations/1") == history("validation")


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def in_closure(variable):
    return lambda: variable


HOLDERS = {
    "object": (lambda v: types.SimpleNamespace(inner=[Slotted(v)]), lambda h: h.inner[0].value),
    "closure": (in_closure, lambda holder: holder()),
    "partial": (lambda v: functools.partial(max, default=v), lambda holder: holder([])),
}


def test_a_variable_on_any_helper_is_saved_and_loaded(launch):
    outside = []

    def counter():
        return tf.Variable([0.0], shape=[None], trainable=False)

    @gin.configurable
    class Counting(toy.Toy):
        def __init__(self, **options):
            super().__init__(**options)
            outside[:] = [counter()]
            self.holders = {kind: hold(counter()) for kind, (hold, _) in HOLDERS.items()}

        def build_model(self):
            return self.library.Sequential([self.library.Input((4,)), self.library.layers.Dense(2)])

        def counters(self):
            held = {kind: get(self.holders[kind]) for kind, (_, get) in HOLDERS.items()}
            return held | {"global": outside[0]}

        def train_step(self, inputs, model, optimizer):
            for each in self.counters().values():
                each.assign_add([1.0])
            return super().train_step(inputs, model, optimizer)

        def validation_step(self, inputs, model):
            counts = {kind: each[0] for kind, each in self.counters().items()}
            return super().validation_step(inputs, model) | counts

    task = "Experiment.task = @Counting()"
    assert not launch(task).err + launch(task, "Experiment.train_steps = 40").err
    assert not launch(task, mode="eval", checkpoint="latest").err
    scores = rows("validation", "run/evaluations/1")[0]["metrics"]
    expected = dict.fromkeys([*HOLDERS, "global"], 40)
    assert {kind: scores[kind] for kind in expected} == expected


def test_every_load_notices_when_the_model_gives_something_else(launch):
    @gin.configurable
    class Edited(toy.Toy):
        def __init__(self, factor=1.0):
            super().__init__("tf_keras")
            self.factor = factor

        def build_model(self):
            layers = self.library.layers
            return self.library.Sequential([layers.Dense(2), layers.Rescaling(self.factor)])

    task = "Experiment.task = @Edited()"
    launch(task)
    assert not launch(task, "Edited.factor = 1.00001", mode="eval").err
    edited = task, "Edited.factor = 1.05"
    for mode in ("eval", "export", "train_and_eval"):
        assert "an output that was" in launch(*edited, mode=mode, expect=2).err, mode
    warm = launch(*edited, "WarmStart.checkpoint = 'run'", model_dir="warm")
    assert warm.err.count("an output that was") == 1


@gin.configurable
class Twins(toy.Toy):
    def __init__(self, frozen=(), by_initialize=(), **options):
        super().__init__(eval_splits=(), **options)
        self.frozen, self.by_initialize = frozen, by_initialize

    def build_model(self):
        k = self.library
        layers = [k.layers.Dense(4, "tanh", trainable=n not in self.frozen) for n in range(2)]
        return k.Sequential([*layers, k.layers.Dense(2, name="head")])

    def initialize(self, model):
        for place in self.by_initialize:
            model.layers[place].set_weights([np.ones((4, 4)), np.zeros(4)])
            model.layers[place].trainable = False


@in_both
def test_what_initialize_froze_is_still_frozen_after_a_restart(launch, library):
    task = "Experiment.task = @Twins()", f"Twins.library = {library!r}", "Twins.by_initialize = [0]"
    for steps in (10, 20):
        assert not launch(*task, f"Experiment.train_steps = {steps}").err
        assert (tensors()["model/layers/0/kernel"] == 1).all()


@pytest.mark.parametrize(
    ("library", "optimizer"),
    [("keras", "'adam'"), ("tf_keras", "'adam'"), ("tf_keras", "@tf_keras.optimizers.Adam")],
)
def test_slots_stay_with_their_variable_when_another_layer_is_frozen(launch, library, optimizer):
    task = "import controller.solver.keras_names", f"Solver.optimizer = {optimizer}"
    task += "Experiment.task = @Twins()", f"Twins.library = {library!r}"
    launch(*task, "Twins.frozen = [0]")
    result = launch(*task, "Twins.frozen = [1]", "Experiment.train_steps = 31")
    assert "start fresh: 2 variables (model/layers/0/bias, model/layers/0/kernel)" in result.out
    assert "slots dropped: 2 variables (model/layers/1/" in result.out

    before, after = tensors(step=30), tensors(step=31)
    assert np.array_equal(before["model/layers/1/kernel"], after["model/layers/1/kernel"])

    def moments(layer):
        return [after[key] for key in sorted(after) if key.endswith(f"/of/model/{layer}/kernel")]

    # One Adam step from zero leaves 0.1 g and 0.001 g².
    (first, second), (old_first, old_second) = moments("layers/0"), moments("layers/2")
    np.testing.assert_allclose(second, first**2 / 10, rtol=1e-3)
    assert not np.allclose(old_second, old_first**2 / 10, rtol=0.1) and not moments("layers/1")


def test_a_hook_that_freezes_stops_the_run_with_no_work_lost(launch):
    @gin.configurable
    class Freeze(controller.Hook):
        def __call__(self, state):
            state.model.layers[0].trainable = False

    task = "Experiment.task = @Twins()", "Twins.library = 'tf_keras'"
    task += "Experiment.hooks = [@Freeze()]", "Freeze.at_steps = [5]"
    for _ in range(2):  # The second launch begins after the hook was due.
        assert "changed `trainable`" in launch(*task, expect=2).err
        assert saved() == [5]
    launch(*task, "Twins.frozen = [0]")
    assert_identical(*(tensors(step=step, under="model/layers/0") for step in (5, 30)))


def test_a_hook_that_adapts_again_stops_the_run(launch):
    @gin.configurable
    class Readapt(controller.Hook):
        def __call__(self, state):
            state.model.layers[1].set_vocabulary(["blue", "green", "red"])

    hook = "Experiment.hooks = [@Readapt()]", "Readapt.at_steps = [5]"
    assert "Adapt it once" in launch(*colours("keras"), *hook, expect=2).err
    assert saved() == [5]


def test_a_warm_start_pattern_matches_a_layers_name(launch):
    task = ("Experiment.task = @Twins()",)
    launch(*task)
    warm = "WarmStart.checkpoint = 'run'", "Solver.base_learning_rate = 0.0"
    launch(*task, *warm, "WarmStart.exclude = ['hea*']", model_dir="warm")
    old, new = tensors(under="model/"), tensors("warm", under="model/")
    differing = {key for key in old if not np.array_equal(old[key], new[key])}
    assert differing == {"model/layers/2/kernel", "model/layers/2/bias"}


def test_a_layer_frozen_before_it_was_built_is_still_frozen_after_a_restart(launch):
    @gin.configurable
    class Unbuilt(Colours):
        def build_model(self):
            layers = self.library.layers
            return self.library.Sequential(
                [layers.StringLookup(), layers.Embedding(9, 3), layers.Dense(3)]
            )

        def initialize(self, model):
            model.layers[0].adapt(self.seen)
            model.layers[1].trainable = False

    for steps in (2, 4):
        launch("Experiment.task = @Unbuilt()", f"Experiment.train_steps = {steps}")
    assert_identical(*(tensors(step=step, under="model/layers/1") for step in (2, 4)))


@gin.configurable
class Scaling(toy.Toy):
    """Its pipeline applies a Normalization, which is made and adapted in various places."""

    def __init__(self, habit, **options):
        super().__init__(**options)
        self.habit = habit
        self.scale = None if habit == "made late" else self.library.layers.Normalization()
        self.x, self.y = toy.examples(48, 0)[0] * 10 + 50, toy.examples(48, 0)[1]

    def initialize(self, model):
        self.scale = self.scale or self.library.layers.Normalization()
        if self.habit != "adapted to the training split":
            self.scale.adapt(self.x)

    def build_inputs(self, split, context):
        if context.training and self.habit == "adapted to the training split":
            self.scale.adapt(self.x)
        batches = tf.data.Dataset.from_tensor_slices((self.x, self.y)).batch(8)
        return batches.map(lambda x, y: (self.scale(x), y)) if self.scale else batches

    def build_model(self):
        model = toy.network(self.library, 4, stochastic=False)
        model.for_serving = self.scale if self.habit == "on the model too" else None
        return model


@pytest.mark.parametrize(
    ("library", "habit"),
    [("keras", "on the model too"), ("tf_keras", "adapted to the training split")],
)
def test_a_pipeline_follows_its_layer_wherever_that_is_kept_and_adapted(launch, library, habit):
    task = "Experiment.task = @Scaling()", f"Scaling.library = {library!r}"
    launch(*task, "Scaling.habit = 'plain'", model_dir="plain")
    task += (f"Scaling.habit = {habit!r}",)
    assert not launch(*task, "Experiment.train_steps = 10").err + launch(*task).err
    assert not launch(*task, mode="eval", checkpoint="latest").err
    assert history("validation", "run/evaluations/1") == history("validation", "plain")


def test_a_layer_that_only_initialize_makes_is_refused(launch):
    task = "Experiment.task = @Scaling()", "Scaling.habit = 'made late'"
    assert "initialize changed 1 setting (task/scale)" in launch(*task, expect=2).err


def test_a_metric_on_the_task_resumes_and_an_export_needs_no_training_data(launch):
    @gin.configurable
    class Summing(toy.Toy):
        def __init__(self, **options):
            super().__init__(**options)
            self.tracker = self.library.metrics.Sum()

        def build_model(self):
            return self.library.Sequential([self.library.Input((4,)), self.library.layers.Dense(2)])

        def train_step(self, inputs, model, optimizer):
            self.tracker.update_state(1)
            return super().train_step(inputs, model, optimizer)

        def validation_step(self, inputs, model):
            return {**super().validation_step(inputs, model), "steps": self.tracker.result() + 0}

    task = "Experiment.task = @Summing()"
    assert not launch(task, "Experiment.train_steps = 10").err + launch(task).err
    assert not launch(task, "Summing.train_size = 0", mode="eval", checkpoint=30).err
    assert rows("validation", "run/evaluations/1")[0]["metrics"]["steps"] == 30


@pytest.mark.launches
@pytest.mark.parametrize("needs", ["nothing", "a whole batch", "training"])
def test_the_probe_takes_the_first_inputs_that_the_model_runs_on(needs):
    class Part(keras.Model):
        def __init__(self):
            super().__init__()
            self.inputs = keras.layers.Dense(2)  # A functional model has its tensors there.

        def call(self, x, training=False):
            runs = training or needs == "nothing" or (needs != "training" and x.shape[0] == 16)
            if tf.is_symbolic_tensor(x):
                tf.debugging.Assert(tf.size(x) * int(runs) > 0, [needs])
            return self.inputs(x)

    class Whole(keras.Model):
        def call(self, x, training=False):
            return self.part(x, training=training)

    class Nested(toy.Toy):
        def build_model(self):
            model = Whole()
            model.part = Part()
            return model

    experiment = controller.Experiment(task=Nested(), batch_size=16, train_steps=1)
    experiment.build_trainer("run").snapshot().write("ckpt")  # Before any step is prepared.
    shapes = dict(tf.train.list_variables("ckpt"))
    assert shapes.get("probe/inputs/0") == {"nothing": [8, 4], "a whole batch": [16, 4]}.get(needs)


@pytest.mark.launches
@in_both
@pytest.mark.parametrize("layer", ["stock", "any size", "one size", "stateful"])
def test_a_sequential_without_an_input_is_probed_on_few_examples(library, layer):
    class Stacked(toy.Toy):
        def build_model(self):
            layers = self.library.layers
            first = {
                "stock": [layers.Flatten()],
                "any size": [layers.Lambda(lambda x: x * 2)],
                "one size": [layers.Lambda(lambda x: x + tf.range(16.0)[:, None])],
                "stateful": [layers.Reshape((4, 1)), layers.SimpleRNN(2, stateful=True)],
            }
            return self.library.Sequential([*first[layer], layers.Dense(2)])

    task = Stacked(library, eval_splits=())
    experiment = controller.Experiment(task=task, batch_size=16, train_steps=1)
    experiment.build_trainer("run").snapshot().write("ckpt")
    rows = 16 if layer in ("one size", "stateful") else 8
    assert dict(tf.train.list_variables("ckpt"))["probe/inputs/0"] == [rows, 4]


def test_the_probe_leaves_the_global_generators_alone(launch):
    @gin.configurable
    class Drawing(controller.Hook):
        def on_start(self, state):
            draws.append((np.random.random(), float(tf.random.uniform([]))))

    draws, alone = [], (*PLAIN, "Experiment.train_steps = 1")
    for seed in (1, 2):
        launch(
            *alone, "Experiment.hooks = [@Drawing()]", f"Experiment.seed = {seed}", model_dir=seed
        )
    assert all(first != second for first, second in zip(*draws, strict=True))


def test_labels_from_a_teacher_are_those_of_its_loaded_weights(launch):
    @gin.configurable
    class Student(toy.Toy):
        def __init__(self):
            super().__init__(stochastic=False)
            self.teacher = self.library.Sequential(
                [self.library.Input((4,)), self.library.layers.Dense(2)]
            )

        def initialize(self, model):
            self.teacher.set_weights([np.ones((4, 2)), np.zeros(2)])

        def build_inputs(self, split, context):
            x = toy.examples(16, 0)[0]
            return controller.data.from_arrays(x, self.teacher.predict(x, verbose=0))

        def build_losses(self, labels, outputs):
            return tf.abs(labels) + 0 * outputs

        def build_metrics(self, training):
            return []

    task = "Experiment.task = @Student()"
    for steps in (2, 4):
        assert not launch(task, f"Experiment.train_steps = {steps}").err
    assert not launch(task, mode="eval").err
    found = [*rows(), *rows("validation"), *rows("validation", "run/evaluations/1")]
    expected = np.abs(toy.examples(16, 0)[0].sum(axis=1)).mean()
    assert [row["metrics"]["loss"] for row in found] == pytest.approx([expected] * 5)


def test_settings_that_initialize_changes_are_refused_by_name(launch):
    @gin.configurable
    class Tuning(toy.Toy):
        def initialize(self, model):
            self.class_weights = [1, 2]
            model.blocks[0].kernel.regularizer = self.library.regularizers.L2()
            model.blocks[2].rate = 0.0

    error = launch("Experiment.task = @Tuning()", "Experiment.train_steps = 1", expect=2).err
    assert "3 settings (task/class_weights, model/blocks/2/rate, model/blocks/0/kernel/re" in error
