import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from controller.checkpoints.tensors import TensorReader, write_tensors
from controller.data.sampling import Sampler
from controller.engine.inputs.dataset_position import DatasetPosition
from controller.engine.inputs.pipelines import PipelineInput
from controller.engine.inputs.py_datasets import PyDatasetInput
from controller.engine.inputs.recent_position import RecentPosition
from controller.task import InputContext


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


@pytest.mark.launches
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
    before = start()
    for step in range(8):
        write_tensors(f"ckpt-{step}", before.save())
        assert take(before, 1) == [expected[step]]
    for step in range(8):
        after = start()
        after.restore(TensorReader(f"ckpt-{step}"), step)
        after.catch_up()
        assert take(after, 20 - step) == expected[step:]


def resumed(before, steps, after, sizes=(4, 4), workers=1):
    """Returns the next examples of the pipeline `after`, from a checkpoint of `before`."""

    def reader_of(dataset, size, count):
        context = InputContext(batch_size=size, seed=0, num_shards=count, training=True)
        return PipelineInput(dataset.batch(size)).for_training(context, Sampler(), 0)

    first = reader_of(before, sizes[0], workers)
    list(itertools.islice(first.iterator, steps))
    position = first.save_position(steps)
    others = {f"input/worker_{number}/outline": tf.constant("") for number in range(1, workers)}
    write_tensors("ckpt", position | others)
    first.close()
    second = reader_of(after, sizes[1], 1)
    second.restore_position(TensorReader("ckpt"), steps, sizes[0])
    second.catch_up()
    return next(second.iterator).numpy().tolist()


@pytest.mark.parametrize("steps", [3, 13])
def test_a_changed_pipeline_goes_on_after_as_many_examples(steps):
    items = tf.data.Dataset.range(40)
    assert resumed(items, steps, items.map(tf.identity)) == [12, 13, 14, 15]
    assert resumed(items, steps, items, sizes=(4, 2)) == [12, 13]
    assert resumed(items.shard(2, 0), steps, items, sizes=(2, 4), workers=2) == [12, 13, 14, 15]


@pytest.mark.parametrize("steps", [3, 13])
def test_a_pipeline_with_no_position_is_read_again(steps):
    spec = tf.TensorSpec([], tf.int64)
    generated = tf.data.Dataset.from_generator(lambda: range(40), output_signature=spec)
    assert resumed(generated, steps, generated) == [12, 13, 14, 15]
    cached = (tf.data.Dataset.range(40).cache("items") for _ in range(2))
    assert resumed(next(cached), steps, next(cached)) == [12, 13, 14, 15]


def test_each_pass_over_a_py_dataset_that_shuffles_has_the_same_examples():
    class Shuffling(keras.utils.PyDataset):
        num_batches = 2
        order = np.arange(11)

        def __getitem__(self, index):
            return self.order[index * 4 :][:4]

        def on_epoch_end(self):
            np.random.shuffle(self.order)

    reader = PyDatasetInput(Shuffling()).one_pass("validation", 4)
    for _ in range(3):
        assert np.concatenate(list(reader)).tolist() == list(range(8))


def test_a_cache_file_is_saved_only_once_it_is_filled(caplog):
    caplog.set_level("INFO", "epicycle")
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
    for step in range(100, 8600, 100):
        now[0] += 1
        position, behind = recent.for_step(step, take)
        assert position["step"] + behind == step
    assert taken == [100, 4100, 8100]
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
