"""Sources over objects with `len` and `[]`."""

import collections
import errno
import io
import random
import sys
import threading
import time

import gin
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from PIL import Image

from controller import ConfigError, Hook
from controller.data import from_arrays, from_indexable, held_out, indexable, mix, pipelines
from controller.data.holdout import Holdouts
from controller.errors import RunError
from tests import toy
from tests.data.batches import assert_same_batches, fingerprint, stream, whole
from tests.helpers import assert_identical, history, tensors

X = np.random.RandomState(0).normal(size=(10, 3))
Y = np.arange(10) % 3
TEXT = np.array([f"café {number}" for number in range(10)], object)
PIXELS = np.random.RandomState(0).randint(256, size=(10, 2, 5, 3)).astype(np.uint8)
Pair = collections.namedtuple("Pair", "x y")


class Lazy:
    """Is shaped like a map-style PyTorch dataset."""

    def __init__(self, get, size=10):
        self.get, self.size = get, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert type(index) is int
        return self.get(index)


def in_one_buffer(index, buffer=np.zeros(3)):  # noqa: B008
    buffer[:] = X[index]
    return buffer


@pytest.mark.parametrize(
    ("get", "arrays"),
    [
        (lambda i: (X[i], int(Y[i])), (X, Y)),
        (lambda i: [X[i].tolist(), Y[i], 0.5], (X, Y, np.full(10, 0.5))),
        (lambda i: Pair(tf.constant(X[i]), bool(Y[i])), (X, Y > 0)),
        (lambda i: collections.UserDict(x=X[i], text=TEXT[i]), ({"text": TEXT, "x": X},)),
        (lambda i: (Image.fromarray(PIXELS[i]), b"\0"), (PIXELS, np.array([b"\0"] * 10, object))),
        (lambda i: [1, 2.5, None][i % 3], (np.array([1, 2.5, np.nan])[Y],)),
        (in_one_buffer, (X,)),
    ],
)
def test_it_gives_the_batches_of_from_arrays(get, arrays):
    assert_same_batches(from_indexable(Lazy(get)), from_arrays(*arrays))


def test_single_values_are_paired_with_their_labels_and_others_are_not():
    with h5py.File("data.h5", "w") as file:
        file["x"], file["y"] = X.astype(">f8"), Y
    with h5py.File("data.h5") as file:
        source = from_indexable(file["x"], labels=file["y"])
        assert_same_batches(source.subset([7, 2, 5]), from_arrays(X, Y).subset([7, 2, 5]))
        assert_same_batches(mix([source, source], [1, 0]), mix([from_arrays(X, Y)] * 2, [1, 0]))
    of_dicts = from_indexable([{"x": row} for row in X], labels=Y.tolist())
    assert list(whole(of_dicts)) == ["x"]
    assert source.labels.tolist() == of_dicts.labels.tolist() == Y.tolist()


def test_a_map_makes_examples_of_varying_shapes_alike():
    def get(index):
        photo = Image.new(["L", "RGB", "CMYK"][index % 3], (index + 1, 4))
        return {"photo": photo, "boxes": [[1, 2]] * index, "words": ["a"] * index}

    def summarise(example, seed):
        assert example["photo"].shape == (4, None, 3) and example["boxes"].shape[1] == 2
        words = tf.strings.length(tf.strings.reduce_join(example["words"]))
        return tf.stack([tf.shape(example["photo"])[1] - 1, len(example["boxes"]), words])

    source = from_indexable(Lazy(get))
    (batch,) = pipelines.one_pass(source.map(summarise), 10)
    assert batch.numpy().tolist() == [[index] * 3 for index in range(10)]
    with pytest.raises(ConfigError, match=r"example 1 has .* pad them in `map`"):
        whole(source)


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("odd", "kind", "words"),
    [
        (lambda: {}["age"], ConfigError, r"KeyError: 'age' \(in .*test_indexable.py, line"),
        (lambda: next(iter(())), ConfigError, "StopIteration"),
        (lambda: fail(OSError(errno.EIO, "The disk")), RunError, "OSError"),
        (lambda: {"x": [1, 2], "y": 0.5}, ConfigError, r"its \['y'\] is float64, where .* int64"),
        (lambda: {"x": [1, 2], "y": None}, ConfigError, r"its \['y'\] is missing"),
        (lambda: {"x": [1], "y": 0}, ConfigError, r"its \['x'\] has the shape \(1,\)"),
        (lambda: {"x": [1, "a"], "y": 0}, ConfigError, r"its \['x'\] cannot be an array"),
        (lambda: {"x": [1, 2]}, ConfigError, r"it has \['x'\], where others have \['x'\], \['y'\]"),
    ],
)
def test_a_bad_example_is_named(odd, kind, words):
    source = from_indexable(Lazy(lambda i: odd() if i == 7 else {"x": [1, 2], "y": 0}, 200))
    with pytest.raises(kind, match=f"Cannot read example 7: {words}"):
        whole(source)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((iter(X),), "len and"),
        ((pd.Series(Y),), "Use from_arrays"),
        (({"train": X},), "Pass one of its splits"),
        (([],), "no examples"),
        ((range(sys.maxsize),), "never ends"),
        ((X, Y[:9]), "10 examples, but labels"),
        (([{"day": pd.Timestamp(0)}],), r"example 0: its \['day'\] cannot be an array"),
    ],
)
def test_what_is_no_data_set_is_refused(arguments, words):
    with pytest.raises(ConfigError, match=words):
        from_indexable(*arguments)


def test_a_data_set_with_one_open_file_is_read_ahead_by_one_thread_at_a_time():
    file = io.BytesIO(bytes(range(40)))
    readers = set()

    def get(index):
        readers.add(threading.get_ident())
        file.seek(index)
        time.sleep(1e-4)
        return file.read(1)[0]

    batches = pipelines.one_pass(from_indexable(Lazy(get, 40)), 4)
    assert np.concatenate(list(batches)).tolist() == list(range(40))
    assert readers - {threading.get_ident()}


def test_global_draws_differ_by_example_epoch_and_seed_and_leave_the_generators_alone():
    before = random.getstate(), np.random.get_state()[1].tolist()
    source = from_indexable(Lazy(lambda i: [random.random(), np.random.rand()], 4))
    draws = [stream(source, seed=seed).read(0, 2) for seed in (1, 2)]
    assert len(np.unique(draws)) == 2 * 8 * 2
    np.testing.assert_array_equal(stream(source).read(1, 1), draws[0][4:])
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


def test_generators_of_its_own_are_seeded_for_each_example(caplog):
    def draws():
        held = np.random.default_rng()
        source = from_indexable(
            Lazy(lambda i: [held.random(), np.random.default_rng().random()], 4)
        )
        return stream(source).read(0, 2)

    np.testing.assert_array_equal(draws(), draws())
    assert len(np.unique(draws())) == 16 and not caplog.text


def test_examples_that_differ_at_each_reading_are_told_of_and_are_no_edit(caplog):
    noisy = Lazy(lambda i: (X[i] + random.SystemRandom().random(), Y[i]))
    assert fingerprint(from_indexable(noisy)) == fingerprint(from_indexable(noisy))
    assert "a restart cannot repeat it" in caplog.text


@pytest.mark.parametrize("wrap", [list, np.array, lambda rows: Lazy(rows.__getitem__, len(rows))])
def test_one_edited_cell_changes_the_fingerprint(wrap, monkeypatch):
    rows = np.zeros((200, 2))
    if wrap in (list, np.array):  # These are compared whole, however many rows they have.
        monkeypatch.setattr(indexable, "_MAX_EXAMPLES_COMPARED", 10)
    before = fingerprint(from_indexable(wrap(rows)))
    assert fingerprint(from_indexable(wrap(rows.copy()))) == before
    rows[101, 1] = 1
    assert fingerprint(from_indexable(wrap(rows))) != before


def test_held_out_examples_are_found_again_in_a_list_that_has_grown():
    examples = list(zip(X, Y, strict=True))
    with Holdouts().in_force():
        held_out(from_indexable(examples[2:]), [0, 4])
        assert np.flatnonzero(held_out(from_indexable(examples), [0])).tolist() == [2, 6]


@gin.configurable
class OfIndexable(toy.Toy):
    def __init__(self, bad_example=None, **settings):
        super().__init__(train_size=200, **settings)
        self.bad_example = bad_example

    def build_inputs(self, split, context):
        features, labels = toy.examples(self.sizes[context.training], seed=len(split))

        def get(index):
            assert index != self.bad_example, "It is torn"
            if self.bad_example:
                return features[index], labels[index]
            return features[index] * random.random() + np.random.normal(size=4), labels[index]

        return from_indexable(Lazy(get, len(labels)))


@gin.configurable
class GlobalReseeder(Hook):
    def on_summary(self, state):
        np.random.seed(random.getrandbits(32))


def test_a_data_set_that_draws_resumes_exactly(launch):
    settings = (*toy.BARE, "Experiment.task = @OfIndexable()")
    assert launch(*settings, "Experiment.train_steps = 30", model_dir="unbroken").err == ""
    launch(*settings, "Experiment.train_steps = 13", "Experiment.hooks = [@GlobalReseeder()]")
    launch(*settings, "Experiment.train_steps = 30", "Experiment.hooks = [@GlobalReseeder()]")
    assert_identical(tensors(), tensors("unbroken"))
    assert history("validation")[-1] == history("validation", "unbroken")[-1]


def test_a_launch_names_an_example_that_raises_while_it_is_read_ahead(launch, monkeypatch):
    monkeypatch.setattr(indexable, "_MAX_EXAMPLES_COMPARED", 2)
    settings = ("Experiment.task = @OfIndexable()", "OfIndexable.bad_example = 77")
    message = launch(*toy.BARE, *settings, "Experiment.train_steps = 100", expect=2).err
    assert "Cannot read example 77: AssertionError: It is torn" in message


def test_columns_are_never_taken_for_examples():
    with pytest.raises(ConfigError, match="columns of a Table"):
        from_indexable(pa.table({"a": [1, 2], "b": [3, 4]}))
    with pytest.raises(ConfigError, match="two arguments"):
        from_indexable((np.ones(9), np.arange(9)))
    with h5py.File("a.h5", "w") as file:
        file["x"] = np.ones(3)
        with pytest.raises(ConfigError, match="'x'"):
            from_indexable(file)
