"""A seed that Python code was given keeps its meaning, and validation has draws of its own."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf

from controller.engine.inputs.seeded_batches import SeededBatches
from controller.exact import stages
from controller.keras_fit.readers.generators import GeneratorBatches
from tests.fitting import assert_resumes, by_us, network

pytestmark = pytest.mark.launches


def batches_from(generator):
    while True:
        yield np.array([generator.random()]), np.zeros(1)


def read(generator):
    batches = GeneratorBatches(batches_from(generator), seed=0, batches_wanted=3)
    return [batches[index][0].item() for index in range(3)]


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_keeps_the_seed_that_it_was_given(kind):
    twin = kind(20240101)
    assert read(kind(20240101)) == pytest.approx([twin.random() for _ in range(3)])


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState])
def test_a_generator_with_no_seed_gets_one(kind):
    assert read(kind()) == read(kind())


class MadeUp(keras.utils.PyDataset):
    def __init__(self, seed=0, rewinds=False):
        super().__init__()
        self.generator, self.rewinds = np.random.RandomState(seed), rewinds

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.generator.rand(8, 4), self.generator.randint(3, size=8)

    def on_epoch_end(self):
        if self.rewinds:
            self.generator.seed(0)


@pytest.mark.parametrize(("rewinds", "count"), [(True, 2), (False, 6)])
def test_a_py_dataset_that_rewinds_its_generator_has_the_same_epochs(rewinds, count):
    batches = SeededBatches(MadeUp(rewinds=rewinds), "train", seed=0).for_ever()
    assert len({float(next(batches)[0][0, 0]) for _ in range(6)}) == count


class Renewed(MadeUp):
    """Makes a new generator as each epoch begins, with the next of its seeds."""

    def __init__(self, seeds):
        super().__init__()
        self.seeds = iter(seeds)

    def on_epoch_begin(self):
        self.generator = np.random.RandomState(next(self.seeds))


class Late(MadeUp):
    def __init__(self):
        super().__init__()
        self.generator = None

    def __getitem__(self, index):
        self.generator = self.generator or np.random.RandomState()
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("make", "count"),
    [(Late, 6), (lambda: Renewed([1, 2, 3]), 6), (lambda: Renewed([5, 5, 5]), 2)],
)
def test_a_py_dataset_that_makes_a_generator_later_resumes_within_an_epoch(make, count):
    def read_from(first):
        batches = SeededBatches(make(), "train", seed=0)
        assert batches.repeats_itself()
        reading = batches.for_ever(first)
        return [float(next(reading)[0][0, 0]) for _ in range(first, 6)]

    unbroken = read_from(0)
    assert read_from(3) == unbroken[3:] and len(set(unbroken)) == count


def test_made_up_validation_examples_are_not_those_of_training():
    def endless():
        while True:
            yield np.random.rand(8, 4), np.random.randint(3, size=8)

    for place, (train, validation) in enumerate([(MadeUp(1), MadeUp(2)), (endless(), endless())]):
        steps = {"steps_per_epoch": 2, "validation_steps": 2, "model_dir": f"run{place}"}
        logs = by_us(network(rate=0.0), train, validation_data=validation, **steps).history
        assert logs["loss"] != pytest.approx(logs["val_loss"])


def test_generators_that_share_a_seeded_one_resume_exactly():
    def program(fit):
        shared = np.random.default_rng(0)

        def endless():
            while True:
                yield shared.random((8, 4)), shared.integers(3, size=8)

        model = network()
        steps = {"epochs": 3, "steps_per_epoch": 3, "validation_steps": 2}
        return model, fit(model, endless(), validation_data=endless(), **steps)

    assert_resumes(program, 5)


def cached(examples):
    return tf.data.Dataset.from_generator(examples, tf.int64).cache()


def read_both(training, validation):
    """Returns the examples of two pipelines, as a run reads them."""
    training = stages.made_exact(training, seed=0, is_for_training=True)
    validation = stages.made_exact(validation, seed="evaluation", is_afresh=True)
    next(iter(training))  # A launch first looks at a batch.
    return [list(each.as_numpy_iterator()) for each in (training, validation)]


def test_cached_splits_that_are_cut_by_one_seed_stay_apart():
    def part(rows):
        held = np.random.RandomState(0)
        return cached(lambda: iter(held.permutation(20)[rows]))

    order = list(np.random.RandomState(0).permutation(20))
    assert read_both(part(slice(15)), part(slice(15, None))) == [order[:15], order[15:]]


def test_cached_splits_that_share_a_generator_have_other_examples():
    shared = np.random.default_rng(0)

    def examples():
        yield from shared.integers(10**9, size=5)

    training, validation = read_both(cached(examples), cached(examples))
    assert training == list(np.random.default_rng(0).integers(10**9, size=5))
    assert not set(training) & set(validation)


@pytest.mark.parametrize(
    "twice",
    [
        lambda make: make().repeat(2),
        lambda make: make().concatenate(make()),
        lambda make: tf.data.Dataset.range(2).flat_map(lambda _: make()),
    ],
)
def test_passes_that_fill_one_cache_have_other_draws(twice):
    def launch():
        shared = np.random.default_rng(0)

        def make():
            return tf.data.Dataset.from_generator(lambda: shared.random(3), tf.float64)

        exact = stages.made_exact(twice(make).cache(), seed=0, is_for_training=True)
        return list(exact.as_numpy_iterator())

    values = launch()
    assert len(set(values)) == 6 and launch() == values


def test_an_epoch_does_not_search_all_that_a_py_dataset_holds():
    looks = []

    class Counted(list):
        def __iter__(self):
            looks.append(None)
            return super().__iter__()

    dataset = MadeUp()
    dataset.records = [[[Counted()] for _ in range(100)] for _ in range(50)]
    batches = SeededBatches(dataset, "train", seed=0).for_ever()
    looks.clear()
    next(batches)
    assert not looks
