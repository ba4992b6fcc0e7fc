import itertools

import pytest
import tensorflow as tf

from controller.checkpoints.tensors import TensorReader, write_tensors
from controller.engine.dataset_position import DatasetPosition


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
        after.restore(TensorReader(f"ckpt-{step}"))
        assert take(after, 20 - step) == expected[step:]


def test_a_changed_pipeline_starts_afresh(caplog):
    before, after = (DatasetPosition(tf.data.Dataset.range(99).shuffle(size)) for size in (40, 10))
    next(before.iterator)
    write_tensors("ckpt", before.save())
    after.restore(TensorReader("ckpt"))
    assert "starts afresh" in caplog.text
    assert sorted(map(int, itertools.islice(after.iterator, 99))) == list(range(99))


def test_a_cache_file_is_saved_only_once_it_is_filled(caplog):
    for is_filled in (False, True):
        position = DatasetPosition(tf.data.Dataset.range(200).cache("items").shuffle(5).batch(50))
        position.probe(next)
        assert len(list(itertools.islice(position.iterator, 6))) == 6
        assert bool(position.save()) == is_filled
    assert caplog.text.count("not yet filled") == 1
