"""Orders, mixes and episodes, on arrays."""

import collections
import itertools

import gin
import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import controller
from controller.data import pipelines, shuffling
from controller.data.sampling import Sampler
from controller.data.source import order_of
from tests import toy
from tests.helpers import assert_identical, tensors

SIZES = (3, 10, 27)


def numbered(sizes=SIZES, first=0):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return controller.data.from_arrays(first + np.arange(len(labels)), labels)


def stream(source, batch_size, seed=0, **sampling):
    return pipelines.Stream(source, order_of(source, Sampler(**sampling)), batch_size, seed)


def drawn(source, count, start=0, **sampling):
    return order_of(source, Sampler(**sampling))(start + np.arange(count), 0)


@pytest.mark.launches
@hypothesis.given(st.integers(1, 3000), st.integers(0, 2**32), st.integers(0, 10**9))
@hypothesis.example(1, 0, 0)
@hypothesis.example(65_537, 1, 7)
@hypothesis.example(262_145, 2, 0)
@hypothesis.example(1_048_577, 3, 10**9)
def test_every_epoch_is_a_permutation(size, seed, epoch):
    indices = shuffling.shuffled(epoch * size + np.arange(size), size, seed)
    np.testing.assert_array_equal(np.sort(indices), np.arange(size))


def test_permutations_are_well_mixed():
    epochs = shuffling.shuffled(np.arange(4 * 24_000), 4, 0).reshape(-1, 4)
    counts = collections.Counter(map(tuple, epochs.tolist()))
    assert len(counts) == 24 and max(abs(count - 1000) for count in counts.values()) < 150
    order = shuffling.shuffled(np.arange(60_000), 60_000, 0)
    for other in (np.arange(60_000), np.roll(order, 1)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.02


@hypothesis.given(
    st.lists(st.floats(0.01, 100) | st.just(0.0), min_size=1, max_size=30).filter(any),
    st.integers(0, 10**12),
    st.integers(1, 299),
)
def test_an_interleaving_can_be_entered_anywhere_and_keeps_its_weights(weights, start, cut):
    weights, positions = np.array(weights), start + np.arange(300)
    streams, turns = shuffling.interleave(positions, weights, 5)
    pieces = [shuffling.interleave(part, weights, 5) for part in np.split(positions, [cut])]
    np.testing.assert_array_equal(np.concatenate(pieces, axis=1), [streams, turns])
    for number, share in enumerate(weights / weights.sum()):
        own = turns[streams == number]
        assert (np.diff(own) == 1).all()
        assert abs(len(own) - 300 * share) <= 2 + 2 * share * len(weights)


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        ({"policy": "proportional"}, np.divide(SIZES, 40)),
        ({"policy": "uniform"}, [1 / 3] * 3),
        ({"policy": "weighted", "class_weights": [3, 1, 0]}, [0.75, 0.25, 0]),
        ({"policy": "weighted", "class_weights": {2: 2, 0: 1, 1: 1}}, [0.25, 0.25, 0.5]),
    ],
)
def test_each_class_repeats_by_itself_at_its_share(sampling, shares):
    source = numbered()
    indices = drawn(source, 1200, **sampling)
    labels = source.labels[indices]
    assert np.bincount(labels, minlength=3) == pytest.approx(np.multiply(shares, 1200), abs=2)
    for label, size in enumerate(SIZES):
        own = indices[labels == label]
        for epoch in own[: len(own) // size * size].reshape(-1, size):
            assert sorted(epoch) == list(np.flatnonzero(source.labels == label))


@pytest.mark.parametrize(
    ("bindings", "words"),
    [
        (["Sampler.policy = 'weighted'"], "go together"),
        (["Sampler.policy = 'weighted'", "Sampler.class_weights = [1]"], "2 weights"),
        (["Sampler.policy = 'weighted'", "Sampler.class_weights = {0: 1}"], "1 has no weight"),
        (["Sampler.policy = 'weighted'", "Sampler.class_weights = {'cat': 1}"], "is no class"),
        (["Sampler.policy = 'uniform'", "Toy.feed = 'dataset'"], "has no effect"),
        (["Sampler.policy = 'uniform'", "Experiment.task = @Gan()"], "examples have classes"),
    ],
)
def test_bad_sampling(launch, bindings, words):
    assert words in launch(*bindings, expect=2).err


@pytest.mark.launches
def test_a_mix_keeps_its_weights_for_ever_and_evaluates_everything_once():
    mixed = controller.data.mix([numbered((2,)), numbered((50,), first=100)], [3, 1])
    for step in (0, 10**9):
        values, _ = next(iter(stream(mixed, 400).batches(step)))
        assert np.sum(values < 100) == pytest.approx(300, abs=2)
        assert set(values.numpy()) == {0, 1, *range(100, 150)}
        np.testing.assert_array_equal(stream(mixed, 400).read(step, 1)[0], values)
    seen = [value for values, _ in pipelines.one_pass(mixed, 8) for value in values.numpy()]
    assert seen == [0, 1, *range(100, 150)]


def test_unlike_sources_do_not_mix():
    mixed = controller.data.mix([numbered(), controller.data.from_arrays([[1.0]], [0])])
    with pytest.raises(controller.ConfigError, match="must yield alike"):
        stream(mixed, 4).read(0, 1)


def noise(value, label, seed):
    return tf.random.stateless_uniform([], seed), label


@pytest.mark.launches
def test_map_seeds_are_new_in_training_and_fixed_in_evaluation():
    def more_noise(value, label, seed):
        return tf.stack([value, noise(value, label, seed)[0]]), label

    source = numbered((4,)).map(noise).map(more_noise)
    first = [values.numpy() for values, _ in stream(source, 4).batches(0).take(3)]
    assert len(np.unique(first)) == 24
    np.testing.assert_array_equal(next(iter(stream(source, 2).batches(4)))[0], first[2][:2])
    passes = [[x.numpy() for x, _ in pipelines.one_pass(source, size).unbatch()] for size in (3, 4)]
    np.testing.assert_array_equal(*passes)


@gin.configurable
class Augmented(toy.Toy):
    def build_inputs(self, split, context):
        source = super().build_inputs(split, context)
        return source.map(lambda x, y, seed: (x + tf.random.stateless_normal([4], seed), y))


def test_augmented_balanced_input_resumes_exactly(launch):
    settings = ("Experiment.task = @Augmented()", "Sampler.policy = 'uniform'")
    assert launch(*toy.BARE, *settings, model_dir="straight").err == ""
    launch(*toy.BARE, *settings, *toy.stop_at(13), expect=143)
    launch(*toy.BARE, *settings)
    assert_identical(tensors(), tensors("straight"))


@pytest.mark.launches
@pytest.mark.parametrize(("ways", "shots", "queries"), [(3, 2, 4), ((2, 4), (1, 3), (1, 3))])
def test_episodes(ways, shots, queries):
    source = numbered((6, 7, 8, 9, 30), first=1)
    episodes = controller.data.episodes(source, ways, shots, queries, count=200)
    evaluated = list(pipelines.one_pass(episodes, 7).unbatch().as_numpy_iterator())
    assert repr(evaluated) == repr(
        list(pipelines.one_pass(episodes, 9).unbatch().as_numpy_iterator())
    )
    shapes, seen = set(), set()
    for episode, query_labels in evaluated:
        values = np.concatenate([episode["support"], episode["query"]])
        labels = np.concatenate([episode["support_labels"], query_labels])
        assert ((values == 0) == (labels == -1)).all()
        values, labels = values[labels >= 0], labels[labels >= 0]
        assert len(set(values)) == len(values)
        pairs = set(zip(labels, source.labels[values - 1], strict=True))
        assert len(pairs) == len({real for _, real in pairs}) == labels.max() + 1
        counts = (np.sum(part == 0) for part in (episode["support_labels"], query_labels))
        shapes.add((len(pairs), *counts))
        seen.update(values)
    spans = (range(np.min(each), np.max(each) + 1) for each in (ways, shots, queries))
    assert shapes == set(itertools.product(*spans))
    assert len(seen) == len(source)


@pytest.mark.launches
def test_training_episodes_do_not_repeat():
    episodes = controller.data.episodes(numbered((20,) * 9), 3, 2, 2, count=1)
    batch, _ = next(iter(stream(episodes, 50).batches(0)))
    assert len(np.unique(batch["support"], axis=0)) == 50


@pytest.mark.parametrize(
    ("ways", "shots", "words"),
    [
        (4, 1, "only 3 classes"),
        (2, 3, "class 0, which starts with example 0"),
        (2, (2, 1), "a range"),
    ],
)
def test_impossible_episodes(ways, shots, words):
    with pytest.raises(controller.ConfigError, match=words):
        controller.data.episodes(numbered(), ways, shots, 1)


def test_the_order_of_format_1_never_changes():
    assert drawn(numbered(), 6, start=10**9).tolist() == [28, 27, 23, 1, 8, 26]
    assert drawn(numbered(), 6, start=10**9, policy="uniform").tolist() == [3, 1, 2, 33, 4, 35]
