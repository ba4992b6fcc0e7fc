"""Fingerprints follow what code computes and what data holds, and nothing else."""

import gc
import shutil
import textwrap
from pathlib import Path

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from sklearn import pipeline, preprocessing

import controller
from controller.fingerprints import graphs, inputs, python_code
from controller.hooks import steering

X = np.random.RandomState(0).normal(size=(3000, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int64)
ORDER = np.random.RandomState(1).permutation(len(X))


def edited(array, row=1777):
    array = array.copy()
    array[row] = 1 - array[row]
    return array


def step_digest(loss_of, **options):
    weight = tf.Variable([1.0, 2.0])

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(loss_of(x, weight))
        weight.assign_sub(tape.gradient(loss, weight))
        return loss

    function = tf.function(step).get_concrete_function(tf.TensorSpec([2]))
    return graphs.describe(function, {"w": weight}, **options).whole


def printing(x, w):
    tf.print(x)
    tf.debugging.assert_all_finite(x, "x")
    unused = tf.exp(x)  # noqa: F841
    return tf.identity(x - w) ** 2


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, b: tf.square(b - a),
        lambda a, b: tf.math.squared_difference(a, b),
        lambda a, b: (a - b) * (a - b),
        printing,
    ],
)
def test_other_ways_to_write_one_loss_have_one_digest(loss):
    plain = step_digest(lambda x, w: (x - w) ** 2, skips_gradients=True)
    assert step_digest(loss, skips_gradients=True) == plain


def test_the_order_of_a_sum_makes_no_difference():
    def digest(loss):
        return step_digest(loss, skips_gradients=True)

    plain = digest(lambda x, w: x + w + x * w)
    assert (
        digest(lambda x, w: x * w + w + x) == digest(lambda x, w: tf.add_n([w, x * w, x])) == plain
    )
    assert digest(lambda x, w: x + w + x * w + w) != plain


def scaled_gradient(factor):
    @tf.custom_gradient
    def passing(x):
        return tf.identity(x), lambda gradient: factor * gradient

    return lambda x, w: (x - passing(w)) ** 2


def looped(count):
    return lambda x, w: tf.while_loop(lambda n, _: n < count, lambda n, y: (n + 1, y * w), (0, x))[
        1
    ]


def penalised(power):
    def loss(x, w):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = w * x**power
        return tape.gradient(y, x) ** 2

    return loss


def looked_up(words):
    lookup = keras.layers.StringLookup(vocabulary=words)
    return lambda x, w: w * tf.cast(lookup(tf.strings.as_string(x)), tf.float32)


@pytest.mark.launches
def test_losses_that_differ_have_digests_that_differ():
    losses = [
        lambda x, w: (x - w) ** 2,
        lambda x, w: (x - w) ** 4,
        lambda x, w: (x + w) ** 2,
        lambda x, w: (x - w) ** 2 * 1.001,
        lambda x, w: tf.minimum((x - w) ** 2, 1e6),
        lambda x, w: tf.minimum((x - w) ** 2, 2e6),
        lambda x, w: (x - w) * tf.stop_gradient(x - w),
        lambda x, w: tf.cond(x[0] > 0, lambda: w, lambda: 2 * w),
        lambda x, w: tf.cond(x[0] > 0, lambda: w, lambda: 3 * w),
        lambda x, w: w * [1.0, 2.0],
        lambda x, w: w * [2.0, 1.0],
        *map(scaled_gradient, (1.0, -1.0)),
        *map(looped, (2, 3)),
        *map(penalised, (3, 4)),
        *map(looked_up, (["a", "b"], ["b", "a"])),
    ]
    found = [step_digest(each, skips_gradients=True) for each in losses]
    assert len(set(found)) == len(losses)
    assert found == [step_digest(each, skips_gradients=True) for each in losses]


CODE = """
LIMIT, OPTIONS, seen = 3, {"factor": 0.5, "epochs": 9}, []
def decayed(rate):
    return rate * OPTIONS["factor"]
def schedule(epoch, rate):
    seen.append(epoch)
    late = epoch > LIMIT
    return decayed(rate) if late else rate
"""


def code_digest(text):
    exec(textwrap.dedent(text), names := {"__name__": "users"})
    return python_code.read(names["schedule"]).digest()


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("late", "is_late", True),
        ("LIMIT", "THRESHOLD", True),
        ("decayed", "lowered", True),
        (
            "    late =",
            '    """Says more."""\n    # A comment.\n    print(epoch)\n    late =',
            True,
        ),
        ("    late =", "    if epoch % 5 == 0 and rate:\n        print(1)\n    late =", True),
        ("    late =", "    shown = epoch + 1\n    print(shown)\n    late =", True),
        ("seen.append(epoch)", "now = epoch\n    seen.append(now)\n    print(now)", True),
        ("return rate * ", "factor = rate\n    print(factor)\n    return factor * ", True),
        ("    late =", "    if epoch % 5 == 0:\n        rate = 0\n    late =", False),
        ("    late =", "    if seen.pop():\n        print(1)\n    late =", False),
        ("    late =", "    shown = seen.pop()\n    print(shown)\n    late =", False),
        ('"epochs": 9', '"epochs": 99', True),
        ("[]", "[1, 2]", True),
        ("= 3", "= 4", False),
        ("0.5", "0.25", False),
        ("epoch > LIMIT", "epoch < LIMIT", False),
        ("rate * OPTIONS", "rate / OPTIONS", False),
    ],
)
def test_python_code_is_judged_by_what_it_does(old, new, is_same):
    assert old in CODE
    assert (code_digest(CODE.replace(old, new)) == code_digest(CODE)) == is_same


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.epoch = x, y, 0
        self.order = np.random.default_rng().permutation(len(x))

    def __len__(self):
        return len(self.x) // 10

    def __getitem__(self, index):
        chosen = self.order[index * 10 : index * 10 + 10]
        return self.x[chosen] + np.random.default_rng().normal(), self.y[chosen]

    def on_epoch_end(self):
        self.epoch += 1
        np.random.shuffle(self.order)


def generated(x, y):
    while True:
        yield x[:10], y[:10]


def of_pipeline(dataset):
    return inputs.of_pipeline(dataset, is_for_training=True)


def sliced(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays[0] if len(arrays) == 1 else arrays)


def in_hdf5(array):
    file = h5py.File(str(len(list(Path().iterdir()))), "w")
    return file.create_dataset("x", data=array)


def relayed(batches):
    yield from batches


SPECS = tf.TensorSpec([3]), tf.TensorSpec([], tf.int64)
KINDS = {
    "source": lambda x, y: inputs.of_source(controller.data.from_arrays(x, y)),
    "slices": lambda x, y: of_pipeline(sliced(x, y).shuffle(99).batch(8).prefetch(1)),
    "zipped": lambda x, y: of_pipeline(tf.data.Dataset.zip(sliced(x), sliced(y)).batch(8)),
    "ragged": lambda x, y: of_pipeline(sliced(tf.RaggedTensor.from_tensor(x), y).batch(8)),
    "sparse": lambda x, y: of_pipeline(sliced(tf.sparse.from_dense(x), y).batch(8)),
    "from_generator": lambda x, y: of_pipeline(
        tf.data.Dataset.from_generator(lambda: zip(x, y, strict=True), output_signature=SPECS)
    ),
    "py_dataset": lambda x, y: inputs.of_python(Batches(x, y)),
    "generator": lambda x, y: inputs.of_python(generated(x, y)),
}


@pytest.mark.launches
@pytest.mark.parametrize("kind", KINDS)
def test_one_edited_cell_shows_and_another_order_does_not(kind):
    def is_same(x, y):
        return KINDS[kind](x, y).fingerprint.has_same_examples(KINDS[kind](X, Y).fingerprint)

    assert is_same(X.copy(), Y.copy()) and is_same(X[ORDER], Y[ORDER])
    assert not is_same(edited(X), Y) and not is_same(X, edited(Y))
    assert not is_same(X, Y[ORDER]) and not is_same(-X, Y) and not is_same(X[:, ::-1], Y)


def test_rounding_of_every_row_is_no_change_and_a_small_edit_of_one_is():
    def of(x):
        return inputs.of_source(controller.data.from_arrays(x, Y)).fingerprint

    nudged = X.copy()
    nudged[5, 0] += 1e-3
    assert of(np.nextafter(X, 9)).has_same_examples(of(X))
    assert not of(nudged).has_same_examples(of(X)) and not of(X * 1.01).has_same_examples(of(X))


class Caching(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__()
        self.x, self.cache = x, {}

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = self.x[index * 10 : index * 10 + 10] * 2
        return self.cache[index]


def test_a_peek_does_not_change_a_py_dataset_with_a_cache():
    peeked = Caching(X)
    assert peeked[0].shape == (10, 3)
    assert inputs.of_python(peeked).fingerprint == inputs.of_python(Caching(X)).fingerprint


def test_a_librarys_preparation_counts_by_what_it_is_and_by_what_it_was_fitted_to():
    def preparation(prepare):
        def generate():
            yield prepare(X) if callable(prepare) else prepare.transform(X)

        return inputs.of_python(generate()).fingerprint.preparation

    def ways(x):
        standard = preprocessing.StandardScaler().fit(x)
        return [
            keras.applications.vgg16.preprocess_input,
            keras.applications.mobilenet_v2.preprocess_input,
            np.abs,
            np.square,
            standard,
            standard.transform,
            standard.inverse_transform,
            preprocessing.StandardScaler().fit(x + 1),
            preprocessing.MinMaxScaler().fit(x),
            *(pipeline.make_pipeline(preprocessing.StandardScaler()).fit(x * n) for n in (1, 2)),
            preprocessing.MinMaxScaler((-1, 1)).fit(x),
        ]

    found = list(map(preparation, ways(X)))
    assert len(set(found)) == len(found)
    assert list(map(preparation, ways(X[ORDER]))) == found


def test_use_does_not_change_a_py_dataset():
    before = inputs.of_python(batches := Batches(X, Y)).fingerprint
    batches.on_epoch_end()
    assert inputs.of_python(batches).fingerprint == before


def test_stages_that_only_change_the_speed_make_no_difference():
    def preparation(dataset):
        return of_pipeline(dataset).fingerprint.preparation

    rows = sliced(X, Y)
    plain = preparation(rows.map(lambda x, y: (x / 2, y)).batch(8))
    quick = rows.cache().map(lambda a, b: (a * 0.5, b), tf.data.AUTOTUNE).batch(8).prefetch(2)
    assert preparation(quick) == plain
    assert preparation(rows.map(lambda x, y: (x / 3, y)).batch(8)) != plain
    assert preparation(rows.map(lambda x, y: (x / 2, y)).batch(4)) != plain


READERS = {
    "lines": lambda path: tf.data.TextLineDataset(path),
    "listed": lambda path: tf.data.Dataset.list_files(path).map(tf.io.read_file),
    "csv": lambda path: tf.data.experimental.make_csv_dataset(path, 4, label_name="y"),
    "generator": lambda path: tf.data.Dataset.from_generator(
        lambda: Path(path).read_text(), output_signature=tf.TensorSpec([], tf.string)
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_file_is_known_by_its_contents_and_not_by_its_place(reader):
    def of(path):
        found = of_pipeline(READERS[reader](str(Path(path).resolve()))).fingerprint
        return found.examples, found.preparation

    Path("old").mkdir()
    pd.DataFrame({"x": X[:50, 0], "y": Y[:50]}).to_csv("old/a.csv", index=False)
    before = of("old/a.csv")
    shutil.move("old", "new")
    assert of("new/a.csv") == before
    pd.DataFrame({"x": X[:50, 0], "y": edited(Y, 7)[:50]}).to_csv("new/a.csv", index=False)
    assert of("new/a.csv") != before


HOLDERS = {
    "a sparse matrix": lambda x, y: Batches(np.arange(len(y)), (scipy.sparse.csr_matrix(x), y)),
    "HDF5": lambda x, y: Batches(in_hdf5(x), y),
    "pairs of tensors": lambda x, y: relayed(list(sliced(x[1770:1790], y[1770:1790]))),
    "zipped generators": lambda x, y: zip(relayed(x), relayed(y), strict=True),
    "a pipeline": lambda x, y: relayed(sliced(x, y).batch(8)),
    "a PyDataset": lambda x, y: relayed(Batches(x, y)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_data_is_found_in_whatever_python_code_holds_it(holder):
    def of(x, y):
        return inputs.of_python(HOLDERS[holder](x, y)).fingerprint.examples

    assert of(X, Y) == of(X.copy(), Y.copy())
    assert len({of(X, Y), of(edited(X), Y), of(X, edited(Y))}) == 3


def loading(folder, names):
    for name in names:
        yield np.load(f"{folder}/{name}.npy")


@pytest.mark.parametrize("is_pipeline", [True, False])
def test_files_are_found_by_a_folder_and_their_names(is_pipeline):
    names = [f"id{number}" for number in range(20)]

    def of(folder, rows):
        Path(folder).mkdir()
        for name, row in zip(names, rows, strict=False):
            np.save(Path(folder, name), row)
        root = str(Path(folder).resolve()) + "/"
        if is_pipeline:
            found = of_pipeline(sliced(names).map(lambda n: tf.io.read_file(root + n + ".npy")))
        else:
            found = inputs.of_python(loading(root, names))
        return found.fingerprint

    assert of("raw", X) == of("moved", X) != of("clean", edited(X, 7))


def test_a_cache_counts_where_it_freezes_draws_and_a_filter_makes_another_part():
    def flip(x, y):
        return x * tf.random.uniform([]), y

    rows = sliced(X, Y)
    frozen, fresh = of_pipeline(rows.map(flip).cache()), of_pipeline(rows.cache().map(flip))
    assert frozen.fingerprint.preparation != fresh.fingerprint.preparation
    parts = [of_pipeline(rows.filter(lambda x, y, n=n: y == n)).fingerprint.part for n in (0, 1)]
    assert parts[0] != parts[1]


def test_moved_columns_and_a_typed_seed_show():
    def of(x, seed=12345):
        return of_pipeline(sliced(x, Y).shuffle(9, seed=seed)).fingerprint

    assert of(X[:, [0, 2, 1]]).moved_columns(of(X)) == {1: 2, 2: 1}
    assert not of(X[ORDER]).moved_columns(of(X)) and not of(2 * X).moved_columns(of(X))
    assert of(X, 42).has_other_typed_seed(of(X)) and not of(X, 765_432).has_other_typed_seed(of(X))


CALLBACK = """
import logging, sys, time, keras, numpy as np, tensorflow as tf
class Config(dict):
    __getattr__ = dict.get
config, rates, seen = Config(decay=0.9), np.linspace(0.5, 0.1, 9), {"loss": []}
class Own(keras.callbacks.Callback):
    def __init__(self, rate):
        self.base, self.began, self.log = rate, time.perf_counter(), "log-20260101.txt"
    def on_epoch_end(self, epoch, logs):
        seen["loss"].append(time.perf_counter() - self.began)
        open(self.log, "a")
        self.count += self.model.predict(rates)
        if epoch > 2:
            self.model.optimizer.learning_rate = self.base * config.decay * rates[epoch]
        # The end.
callback = Own(0.1)
"""


def callback_digest(text):
    exec(text, names := {"__name__": "users"})
    return steering.digest_of_callback(names["callback"])


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("# The end.", "print(epoch)", True),
        ("# The end.", "now = time.strftime('%X'); print(now, epoch)", True),
        ("predict(rates)", "predict(rates, verbose=0)", True),
        ("predict(rates)", "predict(rates, verbose=1 if epoch % 5 == 0 else 0)", True),
        ("predict(rates)", "predict(rates, verbose=epoch > 1 and (2 if logs else 1))", True),
        (
            "self.count += self.model.predict(rates)",
            "shown = 1 if epoch else 0; self.count += self.model.predict(rates, verbose=shown)",
            True,
        ),
        ("# The end.", "unused = logs.pop('loss') if epoch else 0; return 1", False),
        ("predict(rates)", "predict(rates if epoch else 0, verbose=0)", False),
        ("predict(rates)", "predict(rates, verbose=logs or 0, steps=1 if logs else 2)", False),
        ("predict(rates)", "predict(rates, batch_size=2, verbose=0)", False),
        ("self.count", "self.calls", True),
        ("# The end.", "tf.print(epoch); sys.stdout.write('.'); sys.stdout.flush()", True),
        ("# The end.", "for name, value in sorted(logs.items()): print(name, value)", True),
        (
            "if epoch > 2",
            "for name in logs:\n            if name: print(1)\n        if epoch > 2",
            True,
        ),
        ("if epoch > 2", "for epoch in range(3): print(epoch)\n        if epoch > 2", False),
        ("# The end.", "for name in logs.pop('loss'): print(name)", False),
        ("# The end.", "log = logging.getLogger(); self.model.stop_training = True", False),
        ("20260101", "20261231", True),
        ('"loss": []', '"loss": [1]', True),
        ("Own(0.1)", "Own(0.2)", False),
        ("decay=0.9", "decay=0.8", False),
        ("0.5, 0.1", "0.1, 0.5", False),
        ("# The end.", "return 2**2000", False),
    ],
)
def test_a_callback_is_judged_by_the_values_that_steer(old, new, is_same):
    assert old in CALLBACK
    assert (callback_digest(CALLBACK.replace(old, new)) == callback_digest(CALLBACK)) == is_same


@pytest.mark.parametrize(
    "call", ["predict(rates if logs else 0, {}steps=epoch or 1)", "predict(rates, {}steps=1)"]
)
def test_verbosity_counts_for_nothing_among_arguments_that_branch(call):
    verbosities = ("", "verbose=0, ", "verbose=0 if epoch else 1, ", "verbose=0 < epoch < 3, ")
    texts = [CALLBACK.replace("predict(rates)", call.format(each)) for each in verbosities]
    assert len(set(map(callback_digest, texts))) == 1


@pytest.mark.parametrize(
    ("statement", "steers"),
    [
        ("self.model.stop_training = True", True),
        ("logs['val_f1'] = 0.5", True),
        ("batches.noise *= 2", True),
        ("self.lr = float(self.model.optimizer.learning_rate)", False),
        ("auc.reset_state()", False),
    ],
)
def test_a_callback_that_only_watches_has_no_digest(statement, steers):
    text = f"""
        import keras
        auc, batches = keras.metrics.AUC(), keras.utils.PyDataset()
        class Own(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs):
                {statement}
        callback = Own()
    """
    assert (callback_digest(textwrap.dedent(text)) is not None) == steers


def test_a_pipeline_may_outlive_the_layer_that_it_calls():
    layers = [keras.layers.Dense(2)]
    layers[0].build((None, 3))
    dataset = sliced(X, Y).batch(8).map(lambda x, y: (layers[0](x), y))
    layers.clear()
    gc.collect()
    assert [variable.shape.rank for variable in of_pipeline(dataset).variables] == [2, 1]
