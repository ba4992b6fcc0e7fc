import itertools

import pytest
import tensorflow as tf

from controller.checkpoints.tensors import TensorReader, write_tensors
from controller.engine.inputs.dataset_position import DatasetPosition
from controller.engine.inputs.recent_position import RecentPosition


def _pair(item):
    return tf.data.Dataset.from_tensors(item).repeat(2)


PIPELINES = {
    "partial batch": lambda items: items.shuffle(9).batch(4),
    "prefetch": lambda items: items.shuffle(5).map(tf.square, 2).batch(4).prefetch(2),
    "own repeat": lambda items: items.shuffle(9).batch(4).repeat().prefetch(5),
    "repeat first": lambda items: items.shuffle(9).repeat().batch(4),
    "interleave": lambda items: items.shuffle(9).interleave(_pair, 2).shuffle(7).batch(7),
    "two shuffles": lambda items: items.shuffle(9).batch(2).shuffle(3).batch(2),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_shuffled_pipeline_resumes_exactly_from_every_step_of_an_epoch(name):
    def start():
        tf.random.set_seed(0)
        position = DatasetPosition(PIPELINES[name](tf.data.Dataset.range(10)))
        position.probe(next)
        return position

    def take(position, count):
        return [batch.numpy().tolist() for batch in itertools.islice(position.iterator, count)]

    expected = take(start(), 20)
    assert expected[:3] != expected[3:6]
    for step in range(8):
        before, after = start(), start()
        assert take(before, step) == expected[:step]
        write_tensors(f"ckpt-{step}", before.save())
        after.restore(TensorReader(f"ckpt-{step}"), step)
        after.catch_up()
        assert take(after, 20 - step) == expected[step:]


def test_a_changed_pipeline_starts_afresh(caplog):
    before, after = (DatasetPosition(tf.data.Dataset.range(99).shuffle(size)) for size in (40, 10))
    next(before.iterator)
    write_tensors("ckpt", before.save())
    after.restore(TensorReader("ckpt"), 1)
    assert "starts afresh" in caplog.text
    assert sorted(map(int, itertools.islice(after.iterator, 99))) == list(range(99))


def test_a_cache_file_is_saved_only_once_it_is_filled(caplog):
    for is_filled in (False, True):
        position = DatasetPosition(tf.data.Dataset.range(200).cache("items").shuffle(5).batch(50))
        position.probe(next)
        assert len(list(itertools.islice(position.iterator, 6))) == 6
        assert bool(position.save()) == is_filled
    assert caplog.text.count("not yet filled") == 1


def test_a_slow_position_serves_for_ten_times_its_cost():
    now, taken = [0.0], []

    def take():
        now[0] += 1
        taken.append(step)
        return {"step": step}

    recent = RecentPosition(lambda: now[0])
    for step in range(100, 2600, 100):
        now[0] += 1
        position, behind = recent.for_step(step, take)
        assert position["step"] + behind == step
    assert taken == [100, 1100, 2100]
    recent.start_at(step := 2200)  # An earlier checkpoint.
    assert recent.for_step(step, take) == ({"step": 2200}, 0)


def test_a_position_that_is_behind_resumes_exactly():
    def start():
        position = DatasetPosition(tf.data.Dataset.range(10).shuffle(9, seed=1).batch(4))
        position.recent = RecentPosition(itertools.count().__next__)
        position.probe(next)
        return position

    before, after = start(), start()
    for step in range(1, 9):
        next(before.iterator)
        write_tensors("ckpt", position := before.save_for(step))
    assert position["input/batches_behind"] == 7
    after.restore(TensorReader("ckpt"), 8)
    after.catch_up()
    for _ in range(9):
        assert next(after.iterator).numpy().tolist() == next(before.iterator).numpy().tolist()


def test_a_pipeline_that_reads_a_variable_is_never_behind():
    offset = tf.Variable(0, dtype=tf.int64)
    position = DatasetPosition(tf.data.Dataset.range(10).map(lambda item: item + offset))
    position.recent = RecentPosition(itertools.count().__next__)
    position.probe(next)
    assert all("input/batches_behind" not in position.save_for(step) for step in (1, 2, 3))
