"""The checks of ids that a GPU needs. An op in a `jit_scope` refuses nothing, just as on a GPU."""

import numpy as np
import pytest
import tensorflow as tf

from controller.compat import lookups
from controller.support import tf_errors

GOOD = tf.constant([1, 4, 2])
BAD = tf.constant([1, 7, 2])


def look_up(table, ids):
    rows = table + 0
    with tf.xla.experimental.jit_scope():
        found = tf.gather(tf.stop_gradient(rows), ids)
    return tf.reduce_sum(found * rows[1])


def in_a_function(table, ids):
    return tf.function(look_up, autograph=False)(table, ids)


def in_a_compiled_function(table, ids):
    return tf.function(look_up, autograph=False, jit_compile=True)(table, ids)


def in_a_branch(table, ids):
    return tf.cond(ids[0] > 0, lambda: look_up(table, ids), lambda: look_up(table, ids + 9))


def in_a_case(table, ids):
    return tf.switch_case(ids[0], [lambda: look_up(table, ids + 9), lambda: look_up(table, ids)])


def in_a_loop(table, ids):
    """Looks up one id in each pass, and the bad one is not the last."""
    found = tf.map_fn(lambda id_: look_up(table, id_), ids, fn_output_signature=tf.float32)
    return tf.reduce_sum(found)


def deep_inside(table, ids):
    inner = tf.function(in_a_loop, autograph=False)
    return tf.cond(ids[0] > 0, lambda: inner(table, ids), lambda: 0.0)


def traced(function):
    return tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([3], "int32"))


@pytest.mark.parametrize(
    "model",
    [in_a_function, in_a_compiled_function, in_a_branch, in_a_case, in_a_loop, deep_inside],
)
def test_a_look_up_within_another_function_is_checked(model):
    table = tf.Variable(tf.range(5.0))

    def step(ids):
        with tf.GradientTape() as tape:
            loss = model(table, ids)
        return loss, tf.convert_to_tensor(tape.gradient(loss, table))

    @traced
    def checked(ids):
        results = step(ids)
        return results, lookups.all_ids_are_in_range(*results)

    @traced
    def refusing(ids):
        results = step(ids)
        lookups.refuse_out_of_range(results)
        return results

    results, is_in_range = checked(GOOD)
    assert is_in_range and not checked(BAD)[1]
    for found in (results, refusing(GOOD)):
        tf.nest.map_structure(np.testing.assert_array_equal, found, traced(step)(GOOD))
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        refusing(BAD)
    assert "An id is out of range" in caught.value.message
    assert tf_errors.bad_index(caught.value) == (7, 5)


def test_a_checked_function_still_writes_its_variables_once_and_in_order():
    table = tf.Variable(tf.range(5.0))
    total = tf.Variable(1.0)

    @tf.function(autograph=False)
    def update(ids):
        total.assign_add(tf.reduce_sum(tf.gather(table, ids)))
        total.assign(total * 2)

    @traced
    def step(ids):
        update(ids)
        return lookups.all_ids_are_in_range()

    assert step(GOOD) and total == 16


def is_in_range_under_xla(use, ids):
    table = tf.Variable(tf.range(5.0))

    @tf.function(jit_compile=True, autograph=False)
    def step(ids):
        return lookups.all_ids_are_in_range(use(table, ids))

    return bool(step(ids))


@pytest.mark.parametrize(
    "use",
    [
        deep_inside,
        lambda table, ids: tf.gather_nd(table + 0, ids[:, None]),
        lambda table, ids: tf.scatter_nd(ids[:, None], table[:3], [5]),
        lambda table, ids: tf.tensor_scatter_nd_add(table, ids[:, None], table[:3]),
        lambda table, ids: tf.gather(tf.stack([table] * 3), ids, batch_dims=1),
    ],
)
def test_the_check_compiles_with_the_step(use):
    assert is_in_range_under_xla(use, GOOD)
    assert not is_in_range_under_xla(use, BAD)


@pytest.mark.parametrize(
    "use",
    [
        lambda table, ids: tf.one_hot(ids, 5) * table,
        lambda table, ids: table.gather_nd(ids[:, None] % 5),
        lambda table, ids: tf.sparse.segment_sum(table, ids % 5, [0, 0, 9]),
        lambda table, ids: tf.math.unsorted_segment_sum(table[:3], -ids, 5),
        lambda table, ids: tf.gather_nd(table + 0, ids[:, None], bad_indices_policy="IGNORE"),
    ],
)
def test_what_a_cpu_allows_is_allowed(use):
    table = tf.Variable(tf.range(5.0))

    @traced
    def step(ids):
        result = use(table, ids)
        lookups.refuse_out_of_range(result)
        return result, lookups.all_ids_are_in_range(result)

    assert step(BAD)[1]
