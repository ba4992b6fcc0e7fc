"""Each private API that we use, so that an upgrade which moves one fails here by name."""

import ast
import inspect
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import gin
import keras
import orbit
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.python.framework import ops

from controller.compat import (
    gin_private,
    graphs,
    keras_compat,
    keras_private,
    optimizers_private,
    tf_data_private,
    tf_private,
)
from controller.compat.variables import tf_variable
from tests import toy
from tests.engine import test_multi_worker
from tests.helpers import ROOT, events


def test_a_step_is_traced_before_its_writer_opens():
    writer = tf_private.DeferredSummaryWriter()
    with writer.as_default(step=3):
        step = tf.function(lambda: tf.summary.scalar("x", 1.0)).get_concrete_function()
    assert not any(Path().iterdir())
    writer.open("run/train")
    step()
    writer.close()
    assert events("x") == [3]


def test_autograph_reaches_into_a_function_that_has_it_off():
    def magnitude(value):
        if value < 0:
            value = -value
        return value

    traced = tf.function(lambda x: tf_private.with_autograph(magnitude)(x), autograph=False)
    assert traced(tf.constant(-2)) == 2


def test_a_mixed_precision_variable_is_unwrapped():
    layer = tf_keras.layers.Dense(1, dtype="mixed_float16")
    layer.build([1, 1])
    (used,) = tf.function(lambda: layer.kernel + 0).get_concrete_function().variables
    assert keras_private.without_autocast(layer.kernel) is used is not layer.kernel


def test_variables_are_read_together_and_keep_their_values():
    mirrored = tf.distribute.MirroredStrategy(["cpu:0", "cpu:1"])
    with mirrored.scope():
        variables = [tf.Variable(1.0)]
    with tf.device("cpu:1"):
        variables += [tf.Variable([2, 3])]
    variables += [tf.Variable([[4.0]]), tf.Variable([5.0, 6.0])]
    variables[3].scatter_add(tf.IndexedSlices([1.0], [0]))  # It is now updated in place.
    values = tf_private.reader_of(variables)()
    variables[3].scatter_add(tf.IndexedSlices([1.0], [0]))
    for variable in variables[1:]:
        variable.assign_add(tf.ones_like(variable))
    assert [each.numpy().tolist() for each in values] == [1, [2, 3], [[4]], [6, 6]]


def test_a_variable_is_read_to_the_host_and_the_value_stays():
    with tf.device("cpu:1"):
        variable = tf.Variable([5.0, 6.0])
    variable.scatter_add(tf.IndexedSlices([1.0], [0]))  # It is now updated in place.
    value = tf_private.read_to_host(variable)
    variable.scatter_add(tf.IndexedSlices([1.0], [0]))
    assert value.backing_device.endswith("CPU:0") and value.numpy().tolist() == [6, 6]


def test_a_function_runs_on_other_variables():
    first, second = tf.Variable(1.0), tf.Variable(10.0)
    function = tf.function(lambda: first.assign_add(1.0), autograph=False).get_concrete_function()
    other = tf_private.with_variables_replaced(function, {id(first.handle): second})
    assert [float(each()) for each in (other, function, other)] == [11, 2, 12]


def test_replicas_update_their_copies_apart():
    mirrored = tf.distribute.MirroredStrategy(["cpu:0", "cpu:1"])
    with mirrored.scope():
        variable = tf.Variable(0.0, aggregation=tf.VariableAggregation.MEAN)

    def add_own_number():
        number = tf.distribute.get_replica_context().replica_id_in_sync_group
        variable.assign_add(tf.cast(number, tf.float32))

    with tf_private.updated_apart([variable]):
        mirrored.run(add_own_number)
    mirrored.run(add_own_number)
    assert list(map(float, variable.values)) == [0.5, 1.5]


def test_determinism_is_seen_and_switched_off():
    tf.config.experimental.enable_op_determinism()
    assert tf_private.is_deterministic()
    tf_private.disable_determinism()
    assert not tf_private.is_deterministic()


def test_slurms_lists_are_expanded():
    hosts, counts = tf_private.expand_slurm_lists("n[08-10]", "2(x2),1")
    assert (hosts, counts) == (["n08", "n09", "n10"], [2, 2, 1])


@pytest.mark.launches
def test_a_worker_starts_without_its_peer():
    program = (
        "from controller.compat import tf_private; assert not tf_private.has_started(); "
        "from controller.cluster.strategies import communication_options; "
        "strategy = tf_private.multi_worker_strategy_that_does_not_wait(communication_options()); "
        "assert tf_private.has_started(); print(strategy.num_replicas_in_sync, flush=True); "
        "import os; os._exit(0)"
    )
    environment = os.environ | test_multi_worker.environments(2)[0]
    command = [sys.executable, "-c", program]
    assert subprocess.check_output(command, env=environment, cwd=ROOT, timeout=240) == b"2\n"


def test_a_functions_custom_gradients_are_forgotten():
    before = set(ops.gradient_registry.list())
    identity = tf.custom_gradient(lambda x: (x + 0, lambda upstream: upstream))
    function = tf.function(identity, autograph=False).get_concrete_function(tf.TensorSpec([]))
    assert set(ops.gradient_registry.list()) > before
    tf_private.forget_custom_gradients(function)
    assert set(ops.gradient_registry.list()) == before and function(tf.constant(2.0)) == 2


@pytest.mark.parametrize("library", toy.LIBRARIES.values(), ids=toy.LIBRARIES)
def test_only_the_models_own_calls_are_recorded(library):
    model = library.Sequential([library.Sequential([library.layers.ReLU()])])
    model(features := tf.ones([1, 2]))
    with keras_private.recording_inputs(model) as calls:
        model(features)
    model(features)
    [((recorded,), _, _)] = calls
    assert recorded is features


def test_a_scatter_can_be_wrapped():
    variable, wrapped = tf.Variable([0.0]), []

    def wrap(op_type, make_op):
        return lambda *given, **named: wrapped.append(op_type) or make_op(*given, **named)

    with tf_private.wrapping_scatters(["ResourceScatterAdd"], wrap):
        variable.scatter_add(tf.IndexedSlices([1.0], [0]))
        tf.raw_ops.ResourceScatterAdd(resource=variable.handle, indices=[0], updates=[1.0])
    variable.scatter_add(tf.IndexedSlices([1.0], [0]))
    assert (len(wrapped), variable.numpy()) == (2, [3.0])


def test_a_graph_tells_the_time():
    stamp = tf.function(lambda: tf_private.timestamp(), autograph=False)
    assert time.time() - 0.01 < float(stamp()) < time.time() + 0.01


def test_adagrad_shows_its_accumulator():
    optimizer, weight = keras.optimizers.Adagrad(initial_accumulator_value=1.0), tf.Variable(0.0)
    optimizer.apply([tf.constant(2.0)], [weight])
    assert optimizers_private.adagrad_slot(optimizer, weight) == 5


def test_a_closed_iterator_lets_go_of_its_cache_file(tmp_path):
    dataset = tf.data.Dataset.range(99).cache(str(tmp_path / "items"))
    next(iterator := iter(dataset))
    assert list(tmp_path.glob("*.lockfile"))
    tf_data_private.close_iterator(iterator, dataset)
    assert not list(tmp_path.iterdir()) and not list(iterator)


def test_an_iterator_goes_back_to_where_it_was_serialized():
    iterator = iter(tf.data.Dataset.range(9).shuffle(9))
    position = tf_data_private.serialize_iterator(iterator)
    first = list(iterator)
    tf_data_private.restore_iterator(iterator, position)
    assert list(iterator) == first


def test_a_stage_shows_its_kind_its_seeds_and_its_order():
    source = tf.data.Dataset.random(rerandomize_each_iteration=True)
    with tf_private.with_global_seed(3):
        shuffle = source.shuffle(2, seed=4, reshuffle_each_iteration=False)
    assert tf_data_private.kind_of(shuffle) == "Shuffle"
    assert tf_data_private.seeds_of(shuffle) == (3, 4)
    assert tf_data_private.inputs_of(shuffle) == [source]
    assert tf_data_private.stages_in(shuffle) == [shuffle, source]
    assert not tf_data_private.changes_each_epoch(shuffle)
    assert tf_data_private.epoch_counters_in(shuffle) == [shuffle, source]
    assert tf_data_private.unwrapped(tf.compat.v1.data.Dataset.range(2)).element_spec.shape == []
    for deterministic in (None, False):
        options = {"num_parallel_calls": 2, "deterministic": deterministic}
        stages = source.map(tf.square, **options), source.interleave(lambda _: source, **options)
        assert all(
            tf_data_private.is_unordered(each) == (deterministic is False) for each in stages
        )


def test_a_ragged_batch_decodes_what_the_stage_within_it_has_encoded():
    (encoding,) = tf_data_private.inputs_of(tf.data.Dataset.range(3).map(tf.range).ragged_batch(3))
    decoded = tf_data_private.with_spec(tf_data_private.unwrapped(encoding), encoding.element_spec)
    assert next(iter(decoded.batch(3))).to_list() == [[], [0], [0, 1]]


def test_a_data_set_within_another_is_known_to_be_hidden():
    two = tf.data.Dataset.range(2)
    assert tf_data_private.hides_stages(two.flat_map(lambda _: two))
    assert tf_data_private.hides_stages(tf.data.Dataset.from_tensor_slices([two, two]))
    assert tf_data_private.holds_datasets(tf.data.Dataset.from_tensors(two))
    assert two in tf_data_private.stages_in(tf_data_private.also_reading(two.range(1), [two]))
    assert not tf_data_private.hides_stages(two.window(1).flat_map(lambda window: window))


def test_a_stages_function_is_found_by_its_name_while_the_stage_lives():
    stage = tf.data.Dataset.range(1).map(tf.negative)
    name = tf_data_private.own_functions(stage)[0].name.decode()
    assert tf_data_private.live_functions([name]) == {name: tf_data_private.own_functions(stage)[0]}
    del stage
    assert not tf_data_private.live_functions([name])


def test_a_mixture_is_known_to_end_only_if_all_of_its_inputs_do():
    two = tf.data.Dataset.range(2)
    mix = tf.data.Dataset.sample_from_datasets
    assert tf_data_private.mixes_until_all_end(mix([two, two]))
    assert not tf_data_private.mixes_until_all_end(mix([two, two.repeat()]))
    assert not tf_data_private.mixes_until_all_end(mix([two, two], stop_on_empty_dataset=True))


def test_a_stage_is_made_again_from_other_inputs_unless_it_has_lost_an_argument():
    def rebuilt(stage):
        return tf_data_private.rebuilt(
            stage,
            new_input=lambda dataset: dataset.skip(2),
            run=lambda function, arguments, key: function(*arguments),
            is_keyed=False,
            changes={},
        )

    squares = tf.data.Dataset.range(4).map(tf.square)
    assert len(tf_data_private.own_functions(squares)) == 1
    assert list(rebuilt(squares).as_numpy_iterator()) == [4, 9]
    reducer = tf.data.experimental.Reducer(tf.identity, tf.add, tf.identity)
    grouped = squares.apply(tf.data.experimental.group_by_reducer(tf.identity, reducer))
    assert list(rebuilt(grouped).as_numpy_iterator()) == [8, 18]
    del squares._map_func
    with pytest.raises(tf_data_private.CannotRebuild):
        rebuilt(squares)


def test_an_op_is_copied_with_the_function_that_it_calls():
    inner = tf.function(lambda x: tf.random.uniform([]) * 0 + tf.numpy_function(abs, [x], x.dtype))
    with tf_private.with_global_seed(1):
        outer = tf.function(lambda x: inner(x)).get_concrete_function(tf.TensorSpec([]))
    (call,) = (op for op in outer.graph.get_operations() if op.type.endswith("Call"))
    name = call.get_attr("f").name
    graph = tf_private.graph_of_function(call, name)
    assert tf_private.count_automatic_seeds(graph) == 1
    (python_call,) = (op for op in graph.get_operations() if op.type == "PyFunc")
    assert tf_private.python_function_of(python_call)(-3) == 3

    @tf.function(autograph=False)
    def copied(x):
        tf_private.declare_function(call, name)
        (output,) = tf_private.copy_op(call, [x]).outputs
        tf_private.describe_alike(x, output)
        assert output.shape == []
        return output

    assert copied(tf.constant(-2.0)) == 2


def test_a_graph_is_imported_with_functions_that_can_be_looked_into():
    inner = tf.function(lambda x: x + tf.random.uniform([]), autograph=False)
    outer = tf.function(lambda x: inner(x), autograph=False).get_concrete_function(
        tf.TensorSpec([])
    )
    graph = tf_private.imported(outer.graph.as_graph_def(), inputs=["x:0"], outputs=["Identity:0"])
    call = graph.outputs[0].op.inputs[0].op
    assert len(list(tf_private.functions_named_by(call))) == 1
    assert tf_private.runs_any(call, {"RandomUniform"}) and not tf_private.runs_any(call, {"Exp"})


def test_a_pipeline_shows_its_shuffles_and_functions():
    dataset = tf.data.Dataset.range(9).shuffle(9).map(tf.square).shuffle(2).batch(2)
    assert len(tf_data_private.shuffles_in(dataset)) == 2
    assert "Square" in graphs.ops_in(*tf_data_private.functions_in(dataset))


def test_a_shuffle_has_a_seed_of_its_own_or_the_global_one():
    items = tf.data.Dataset.range(9)
    tf.random.set_seed(None)
    assert tf_data_private.has_unseeded_shuffle(items.shuffle(9).shuffle(9, seed=1).batch(2))
    assert not tf_data_private.has_unseeded_shuffle(items.shuffle(9, seed=0))
    tf.random.set_seed(0)
    assert not tf_data_private.has_unseeded_shuffle(items.shuffle(9))


def test_a_legacy_optimizer_is_built_and_its_state_named():
    optimizer = tf_keras.optimizers.legacy.Adam(0.5)
    optimizers_private.build_legacy_optimizer(optimizer, [tf.Variable([1.0, 2.0])])
    state = optimizers_private.legacy_optimizer_state(optimizer)
    assert state["m"][0].shape == state["v"][0].shape == [2]
    assert len(optimizers_private.optimizer_variables(optimizer)) == 3


@pytest.mark.parametrize(
    "kind", [keras.optimizers.SGD, tf_keras.optimizers.SGD, tf_keras.optimizers.legacy.SGD]
)
def test_the_configured_rate(kind):
    assert float(optimizers_private.configured_learning_rate(kind(0.5))) == 0.5


def test_tf_keras_dropout_has_a_generator():
    keras_compat.seed_everything(0)
    layer = tf_keras.layers.Dropout(0.5)
    layer(tf.ones([2]))
    assert isinstance(keras_private.tf_keras_generator(layer), tf.random.Generator)


def test_gin_tells_what_is_registered_bound_and_used():
    (selector,) = gin_private.matching_selectors("Sleep")
    assert gin_private.short_name(selector) == "Sleep" and "Sleep" in gin_private.registered_names()
    known, takes_more = gin_private.parameters(selector)
    assert (list(known), takes_more) == (["secs", "every_steps", "every_secs", "at_steps"], False)
    gin.bind_parameter("Sleep.secs", 2)
    assert (gin_private.bound(), gin_private.used()) == ({("", selector, "secs"): 2}, {})
    toy.Sleep()
    assert gin_private.used() == gin_private.bound()
    assert [gin_private.as_text(each) for each in ([1], toy.Sleep, object())] == [
        "[1]",
        "@Sleep",
        None,
    ]
    assert gin_private.is_constant("gin.REQUIRED")


def test_the_framework_never_imports_the_tasks_which_use_only_its_public_names():
    for path in (ROOT / "controller").rglob("*.py"):
        assert not re.search(r"(?m)^\s*(from|import) tasks\b", path.read_text()), path
    for path in (ROOT / "tasks").rglob("*.py"):
        assert not re.search(r"(?m)^\s*(from|import) controller\.\w+[. ]", path.read_text()), path


@pytest.mark.parametrize("library", toy.LIBRARIES.values(), ids=toy.LIBRARIES)
class TestEitherKeras:
    def test_a_lookup_takes_tokens_of_any_number(self, library):
        lookup = library.layers.StringLookup(
            vocabulary=["a"], idf_weights=[1], output_mode="tf_idf"
        )
        keras_private.set_lookup_tokens(lookup, tf.constant(["c", "b"]), tf.constant([0.0, 2, 3]))
        assert keras_private.lookup_tokens(lookup).numpy().tolist() == [b"c", b"b"]
        assert lookup([["b", "b"]]).numpy().tolist() == [[0, 0, 6]]
        keras_private.allow_another_size(lookup)
        lookup.set_vocabulary(["x", "y", "z"], idf_weights=[1, 1, 1])
        assert len(keras_private.idf_weights(lookup)) == 4

    def test_a_feature_space_can_be_marked_as_adapted(self, library):
        space = library.utils.FeatureSpace({"size": "float_normalized"})
        assert keras_private.awaits_adapt(space)
        keras_private.mark_adapted(space)
        assert not keras_private.awaits_adapt(space)

    def test_a_layer_is_frozen_without_what_it_holds(self, library):
        model = library.Sequential([library.layers.Dense(1)])
        keras_private.set_trainable_alone(model, False)
        assert not model.trainable and model.layers[0].trainable

    def test_a_mask_is_read_and_passed_on(self, library):
        masked, other = library.layers.Masking()(tf.constant([[[1.0], [0.0]]])), tf.zeros([1, 2])
        keras_private.copy_mask(masked, other)
        assert keras_private.mask_of(other).numpy().tolist() == [[True, False]]

    def test_what_a_model_was_compiled_with(self, library):
        model = library.Sequential([library.layers.Dense(1)])
        assert not keras_private.is_compiled(model)
        for metrics in (None, ["mae"]):
            model.compile("sgd", "mse", metrics=metrics)
            assert keras_private.is_compiled(model)
            assert keras_private.has_compiled_metrics(model) == bool(metrics)

    def test_the_order_of_an_optimizers_slots(self, library):
        layer, optimizer = library.layers.Dense(1), library.optimizers.Adam()
        layer.build([1, 1])
        optimizer.build([layer.bias, layer.kernel])
        keyed = {"kernel": tf_variable(layer.kernel), "bias": tf_variable(layer.bias)}
        assert optimizers_private.slot_order(optimizer, keyed) == ["bias", "kernel"]


def test_a_functions_variables_come_in_order_of_first_use():
    read, written, generator = tf.Variable(1.0), tf.Variable(2.0), tf.random.Generator.from_seed(0)
    function = tf.function(
        lambda: written.assign(read * generator.normal([]))
    ).get_concrete_function()
    for only_written, expected in (
        (False, [generator.state, read, written]),
        (True, [generator.state, written]),
    ):
        found = tf_private.variables_used_by(function, written=only_written)
        assert [id(each.handle) for each in found] == [id(each.handle) for each in expected]


def test_any_nest_of_specs_is_serialized():
    specs = {"a": (tf.RaggedTensorSpec([2, None]), None), "b": tf.SparseTensorSpec([None, 3])}
    assert tf_private.parse_specs(tf_private.serialize_specs(specs)) == specs


def test_a_pipeline_shows_its_cache_file_and_outline():
    cached = tf.data.Dataset.range(9).cache("kept").shuffle(3)
    assert tf_data_private.cache_files(cached) == ["kept"]
    assert tf_data_private.outline(cached) != tf_data_private.outline(cached.shuffle(3))


def test_a_mirrored_variable_has_a_copy_for_each_replica():
    with tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"]).scope():
        assert len(tf_private.copies_of(tf.Variable(0.0))) == 2


def test_adams_slots_and_settings():
    variable, adam = keras.Variable([1.0]), keras.optimizers.Adam()
    adam.apply([tf.constant([2.0])], [variable])
    slots = optimizers_private.adam_slots(adam, variable)
    assert [each.numpy()[0] for each in slots] == pytest.approx([0.2, 0.004], rel=1e-3)
    assert optimizers_private.is_optimizer_setting("optimizer/learning_rate", tf.Variable(0.1))


@pytest.mark.parametrize("library", toy.LIBRARIES.values())
def test_sgd_shows_its_momentum(library):
    variable, sgd = tf.Variable([1.0]), library.optimizers.SGD(0.5, momentum=0.9)
    sgd.apply_gradients([(tf.constant([2.0]), variable)])
    assert optimizers_private.momentum_slot(sgd, variable).numpy() == [-1.0]


def test_batch_norm_shows_whether_it_is_plain_and_can_be_wrapped():
    batch_norm = keras.layers.BatchNormalization
    assert keras_private.is_plain_batch_norm(batch_norm())
    assert not keras_private.is_plain_batch_norm(batch_norm(synchronized=True))
    layer, inputs = batch_norm(), tf.ones([1, 1])
    with keras_private.wrapping_batch_norm(lambda call: lambda *given, **_: -call(*given)):
        assert layer(inputs) < 0
    assert layer(inputs) > 0


def test_each_name_that_is_taken_for_keras_bookkeeping_is_in_a_keras():
    models = []
    for library in toy.LIBRARIES.values():
        models += [library.Sequential([library.Input((1,)), library.layers.Dense(1)])]
        models += [library.Model(models[-1].inputs, models[-1].outputs)]
    checkpointed = tf_keras.optimizers.SGD()
    tf.train.Checkpoint(optimizer=checkpointed).write("optimizer")
    found = {
        name
        for model in [*models, keras.optimizers.SGD(), checkpointed]
        for name in vars(model)
        if keras_private.is_bookkeeping(name)
    }
    assert found >= keras_private._BOOKKEEPING


def test_gins_statements_references_and_state():
    (statement,) = gin_private.statements("Sleep.secs = @Crash\n")
    assert gin_private.resolve(statement.value).selector == "Crash"
    assert not gin_private.inherits_from("tests.toy.Toy", "tests.toy.Scripted")
    assert gin_private.inherits_from("tests.toy.Scripted", "tests.toy.Toy")
    state = gin_private.copy_of_state()
    with gin_private.swapped_in(state):
        gin.bind_parameter("Sleep.secs", 2)
    assert not gin_private.bound()
    with gin_private.swapped_in(state):
        assert gin_private.value_of("tests.toy.Sleep.secs", None) == toy.Sleep()._secs == 2


def test_orbits_controller_has_the_private_methods_that_ours_uses():
    source = ast.parse((ROOT / "controller/interop/orbit_controller.py").read_text())
    stock = orbit.Controller(global_step=tf.Variable(0), evaluator=object())
    inherited = private_names(source, on_self=True) - defined_names(source)
    assert inherited and all(hasattr(stock, name) for name in inherited)


@pytest.mark.parametrize("k", [keras, tf_keras])
def test_the_stock_callbacks_have_the_attributes_that_are_saved(k):
    missing = {
        name
        for kind, names in keras_private.CALLBACK_STATE.items()
        if hasattr(k.callbacks, kind)
        for name in set(names) - keras_private.attributes_set_by_keras(getattr(k.callbacks, kind))
    }
    of_keras3_alone = {"_global_test_batch", "_batches_seen_since_last_saving", "_last_batch_seen"}
    assert missing == (
        {"epochs_since_last_save", "_batches_count"} if k is keras else of_keras3_alone
    )
    assert not keras_private.profiles_batches(k.callbacks.TensorBoard())


def test_what_tf_keras_keeps_for_its_own_fit():
    tf_keras.backend.experimental.disable_tf_random_generator()
    model = tf_keras.Sequential([tf_keras.Input((9,)), dropout := tf_keras.layers.Dropout(0.5)])
    model.compile()
    model.trainable = False
    assert (dropout, True) in keras_private.trainable_as_compiled(model)
    keras_private.set_batch_count(model, 7)
    assert model._train_counter == 7
    keras_private.give_saveable_generator(dropout, 1)
    before = (state := keras_private.tf_keras_generator(dropout).state).numpy().tolist()
    model(tf.ones((1, 9)), training=True)
    assert state.numpy().tolist() != before


def test_global_seeds_go_on_from_where_they_were():
    def draws(interrupt):
        keras_compat.seed_everything(5)
        found = []
        for _ in range(2):
            of_keras, of_tf_keras = keras.random.normal([]), tf_keras.initializers.HeNormal()([1])
            found += [float(of_keras), float(of_tf_keras[0]), float(tf.random.normal([]))]
            with keras_private.global_seeds_preserved(), tf_private.global_seed_preserved():
                interrupt()
        return found

    assert draws(lambda: keras_compat.seed_everything(0)) == draws(lambda: None)


@pytest.mark.parametrize("library", [keras, tf_keras, tf_keras.optimizers.legacy])
def test_an_optimizer_takes_another_schedule_for_a_while(library):
    schedules = (keras if library is keras else tf_keras).optimizers.schedules
    own, other = schedules.CosineDecay(1.0, 9), schedules.CosineDecay(0.5, 9)
    optimizer = getattr(library, "optimizers", library).SGD(own)
    with optimizers_private.using_schedule(optimizer, other):
        assert keras_compat.learning_rate(optimizer) == 0.5
    assert keras_compat.learning_rate(optimizer) == 1


def test_a_mask_that_is_set_reaches_a_layer():
    keras_private.set_mask(x := tf.constant([[[1.0], [9.0]]]), tf.constant([[True, False]]))
    assert keras.layers.GlobalAveragePooling1D()(x) == 1


def private_names(tree, *, on_self):
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    private = (node for node in nodes if re.fullmatch(r"_[^_]\w*", node.attr))
    return {node.attr for node in private if (ast.unparse(node.value) == "self") == on_self}


def defined_names(tree):
    nodes = list(ast.walk(tree))
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    return (
        {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        | {node.id for node in stored if isinstance(node, ast.Name)}
        | {
            n.attr
            for n in stored
            if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "self"
        }
    )


@pytest.mark.launches
def test_every_private_use_is_in_a_private_module_and_named_in_this_folder():
    trees = {path: ast.parse(path.read_text()) for path in (ROOT / "controller").rglob("*.py")}
    public = {"_exit", "_asdict", "_fields", "_make", "_replace"}  # Of os, and of a NamedTuple.
    ours = public.union(*map(defined_names, trees.values()))
    for path, tree in trees.items():
        if path.stem.endswith("_private"):
            for node in tree.body:
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name[0] != "_":
                    is_class_of_ours = node.name in (
                        "CannotRebuild",
                        "GinState",
                        "Key",
                        "LoggedOp",
                        "Reference",
                        "VariableUse",
                    )
                    assert is_class_of_ours or f"{path.stem}.{node.name}(" in THIS_FOLDER, node.name
        else:
            assert private_names(tree, on_self=False) <= ours, path
            assert not re.search(r"tensorflow\.python|keras\.src", path.read_text()), path


THIS_FOLDER = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))


def test_a_trace_knows_whether_xla_will_compile_it():
    seen = []
    for jit_compile in (False, True):
        note = tf.function(
            lambda: seen.append(tf_private.is_traced_for_xla()), jit_compile=jit_compile
        )
        note.get_concrete_function()
    assert seen == [False, True]


def test_a_variable_can_be_read_by_its_handle_alone():
    handle = tf.Variable([1.0, 2.0]).handle
    assert tf_private.variable_of(handle).numpy().tolist() == [1.0, 2.0]


@pytest.mark.parametrize("k", [keras, tf_keras])
def test_the_calls_of_a_kind_of_layer_can_be_wrapped_for_a_while(k):
    layer = k.layers.ReLU()
    with keras_private.wrapping_layer_calls([k.layers.ReLU], lambda _, call: call() + 1):
        assert float(layer(tf.constant(2.0))) == 3.0
    assert float(layer(tf.constant(2.0))) == 2.0


def test_many_variables_of_mixed_types_are_read_in_their_order():
    variables = [tf.Variable(n, dtype=tf.float32 if n % 3 else tf.int64) for n in range(200)]
    assert [each.numpy() for each in tf_private.reader_of(variables)()] == list(range(200))


def test_a_pipelines_stages_are_described_from_the_last():
    rows = tf.data.Dataset.from_tensor_slices({"x": [1, 2, 3]})
    dataset = rows.shuffle(2, seed=5).map(lambda row: row["x"], num_parallel_calls=2).batch(2)
    batch, mapped, shuffle, slices = tf_data_private.describe_stages(dataset)
    assert batch == tf_data_private.Stage(
        "Batch", {"batch_size": 2, "drop_remainder": False}, [], None, [], None, None
    )
    assert mapped.kind == "Map" and len(mapped.functions) == 1
    assert shuffle.settings["buffer_size"] == 2 and shuffle.seeds[1] == 5
    assert slices.slices["x"].numpy().tolist() == [1, 2, 3]


def test_the_python_behind_an_op_is_found():
    def double(x):
        return 2 * x

    traced = tf.function(lambda: tf.py_function(double, [1], tf.int32), autograph=False)
    graph = traced.get_concrete_function().graph
    (op,) = (each for each in graph.get_operations() if each.type == "EagerPyFunc")
    found = [tf_private.python_function(op.get_attr("token").decode())]
    while wrapped := tf_private.functions_wrapped_by(found[-1]):
        found += wrapped
    assert inspect.unwrap(found[-1]) is double


def test_a_table_is_told_from_a_variable_and_is_read():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), -1)
    assert tf_private.is_variable(tf.Variable(1).handle)
    assert not tf_private.is_variable(table.resource_handle)
    entries = tf_private.table_entries(table.resource_handle, tf.string, tf.int32)
    assert [each.numpy().tolist() for each in entries] == [[b"a"], [7]]


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_the_seeds_of_a_script_and_of_an_initializer_are_read(library):
    library.utils.set_random_seed(12)
    assert tf_private.global_seed() == 12
    assert keras_private.seed_of_initializer(library.initializers.HeNormal(seed=3)) == 3


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_what_a_model_was_compiled_with_is_copied(library):
    model, metric = library.Sequential([library.layers.Dense(1)]), library.metrics.AUC(name="area")
    model.compile("sgd", "mse", loss_weights=[2.0], metrics=[metric], weighted_metrics=["mae"])
    found = keras_private.compile_arguments(model)
    assert found["metrics"][0] is not metric and found["metrics"][0].name == "area"
    assert (found["loss_weights"], found["weighted_metrics"]) == ([2.0], ["mae"])


def test_eager_draws_are_kept_apart():
    def draws(draws_between):
        tf.random.set_seed(1)
        with tf_private.eager_draws_seeded(2):
            inner = [float(tf.random.normal([])) for _ in range(draws_between)]
        return inner, float(tf.random.normal([]))

    assert draws(2) == draws(2) and draws(2)[1] == draws(0)[1]


@pytest.mark.parametrize(
    "kind", [keras.optimizers.Adam, tf_keras.optimizers.Adam, tf_keras.optimizers.legacy.Adam]
)
def test_an_update_takes_a_variables_age_for_the_iterations(kind):
    variable, optimizer = tf.Variable(0.0), kind(1.0)
    optimizer.iterations.assign(1000)
    with optimizers_private.updating_by_age(optimizer, lambda _: tf.constant(0, tf.int64), None):
        tf.function(lambda: optimizer.apply_gradients([(tf.constant(5.0), variable)]) is None)()
    assert variable.numpy() == pytest.approx(-1, abs=1e-4) and optimizer.iterations.numpy() == 1001


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_the_function_of_a_wrapped_metric_is_found(library):
    assert keras_private.function_wrapped_by(library.metrics.MeanMetricWrapper(max)) is max


@pytest.mark.parametrize("library", toy.LIBRARIES.values(), ids=toy.LIBRARIES)
def test_a_layers_calls_are_reported_within_the_block(library):
    layer = library.layers.ReLU()
    called = []
    with keras_private.reporting_layer_calls(
        [library.layers.Layer], lambda *call: called.append(call[0])
    ):
        layer(tf.ones([1, 1]))
    layer(tf.ones([1, 1]))
    assert called == [layer]


@pytest.mark.parametrize("library", toy.LIBRARIES.values(), ids=toy.LIBRARIES)
def test_a_preprocessing_layers_methods_are_wrapped(library):
    kind = library.layers.Discretization
    events = []

    def wrap(method, event):
        def call(*args, **kwargs):
            events.append(event)
            return method(*args, **kwargs)

        call.__signature__ = inspect.signature(method)  # Keras 3 reads it.
        return call

    with keras_private.wrapping_preprocessing_methods([kind], wrap):
        layer = kind(num_bins=2)
        layer.adapt(tf.constant([1.0, 2, 3]).numpy())
        layer.call(tf.constant([1.0]))
    assert list(dict.fromkeys(events)) == ["given", "adapted", "called"]


def test_a_normalization_that_a_map_builds_has_variables_with_values():
    layer = keras.layers.Normalization()
    with keras_private.building_normalizations_eagerly():
        tf.data.Dataset.from_tensors(tf.ones([1, 2])).map(layer)
    assert layer.adapt_variance.numpy().tolist() == [1, 1]


def test_gins_wrappers_can_be_told_from_what_they_wrap():
    def plain(width=1):
        return width

    wrapper = gin.configurable("wrapped_by_gin")(plain)
    assert gin_private.is_wrapper(wrapper) and not gin_private.is_wrapper(plain)
    assert wrapper.__wrapped__ is plain and wrapper in gin_private.defined_in(__name__).values()
