"""A pipeline gives the same batches after a restart, and is as random as it was."""

import contextlib
import functools
import itertools
import queue
import random
import sys
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from controller.checkpoints import positions
from controller.checkpoints.tensors import TensorReader, write_tensors
from controller.compat import tf_private
from controller.data.sampling import Sampler
from controller.engine.inputs.pipelines import PipelineInput
from controller.exact import stages
from controller.task import InputContext
from tests.random_programs import IMAGES, LABELS, PIPELINES, SPECS, noisy, rows

pytestmark = pytest.mark.launches


@pytest.fixture(autouse=True)
def no_seed():
    """Each build of a pipeline then has other seeds, as in a script that sets none."""
    tf.random.set_seed(None)


def reader_of(dataset, seed=0, first_step=0, sampler=None, **context):
    context = InputContext(batch_size=4, seed=seed, training=True, **context)
    return PipelineInput(dataset).for_training(context, sampler or Sampler(), first_step)


def take(reader, count):
    """Reads as a step does, and returns the images."""
    batches = itertools.islice(reader.iterator, count)
    return [reader.remember(batch)[0].numpy() for batch in batches]


def save(reader, step, folder, *, with_position=True):
    tensors = reader.save_position(step)
    private = {
        key.removeprefix(positions.PRIVATE): tensors.pop(key)
        for key in list(tensors)
        if key.startswith(positions.PRIVATE)
    }
    if private and with_position:
        positions.save(folder, step, private)
    write_tensors(f"{folder}/ckpt", tensors)


def resumed(dataset, step, folder):
    reader = reader_of(dataset)
    reader.restore_position(TensorReader(f"{folder}/ckpt"), step, 4)
    reader.catch_up()
    return reader


@pytest.mark.parametrize("name", PIPELINES)
def test_it_resumes_within_an_epoch_at_its_end_and_without_a_position(name, caplog):
    unbroken = reader_of(PIPELINES[name]())
    expected = []
    stops = {4: True, 6: True, 8: False}
    for step, with_position in stops.items():
        expected += take(unbroken, step - len(expected))
        save(unbroken, step, f"at{step}", with_position=with_position)
    expected += take(unbroken, 5)
    unbroken.close()
    for step in stops:
        with contextlib.closing(resumed(PIPELINES[name](), step, f"at{step}")) as reader:
            np.testing.assert_equal(take(reader, 13 - step), expected[step:])
    assert "may differ" not in caplog.text
    images = np.concatenate(expected)
    assert len(np.unique(images, axis=0)) == len(images)


def test_draws_are_independent_of_example_epoch_stage_worker_seed_and_call():
    def draw(*_):
        return tf.random.normal([2]), 0.0

    def both(first, second):
        return tf.concat([first[0], second[0]], 0), 0.0

    def draws(**settings):
        tf.random.set_seed(1)  # TensorFlow itself then gives the two maps the same draws.
        zeros = tf.data.Dataset.range(200)
        dataset = tf.data.Dataset.zip(zeros.map(draw), zeros.map(draw)).map(both).batch(200)
        return np.hstack(take(reader_of(dataset, **settings), 2))

    others = [{"seed": 1}, {"first_step": 9}, {"shard_index": 1, "num_shards": 2}]
    columns = np.hstack([draws(), *(draws(**settings) for settings in others)])
    correlations = np.corrcoef(columns.T) - np.eye(columns.shape[1])
    assert np.abs(correlations).max() < 0.3
    assert abs(columns.mean()) < 0.05 and abs(columns.std() - 1) < 0.05


FLIPS = {
    "ops": lambda: lambda x: tf.image.random_flip_left_right(x, seed=42),
    "keras": lambda: keras.layers.RandomFlip("horizontal", seed=42),
    "tf_keras": lambda: tf_keras.layers.RandomFlip("horizontal", seed=42),
}


@pytest.mark.parametrize("are_zipped", [False, True])
@pytest.mark.parametrize("kind", FLIPS)
def test_an_image_and_its_mask_with_one_seed_are_flipped_alike(kind, are_zipped):
    flip_image, flip_mask = FLIPS[kind](), FLIPS[kind]()
    images = tf.data.Dataset.from_tensor_slices(IMAGES).repeat(3)
    if are_zipped:
        pairs = tf.data.Dataset.zip(images.map(flip_image), images.map(flip_mask))
    else:
        pairs = images.map(lambda image: (flip_image(image), flip_mask(image)), 2)
    flipped, masks = next(iter(stages.made_exact(pairs.batch(36), seed=0)))
    np.testing.assert_array_equal(flipped, masks)
    assert 8 < (flipped.numpy() == np.tile(IMAGES, (3, 1, 1, 1))).all(axis=(1, 2, 3)).sum() < 28


def test_each_pass_of_a_loop_and_each_call_of_a_function_has_other_draws():
    draw = tf.function(lambda: tf.random.uniform([], seed=5))

    def draws(_):
        return tf.concat([[draw(), draw()], tf.map_fn(lambda _: draw(), tf.zeros(3))], 0)

    found = list(stages.made_exact(tf.data.Dataset.range(4).map(draws), seed=0))
    assert np.unique(found).size == 20


def test_a_pipeline_that_is_exact_is_left_as_it_is_and_a_seeded_shuffle_keeps_its_order():
    files = tf.data.Dataset.range(3).interleave(lambda _: rows(), num_parallel_calls=2)
    plain = files.cache().shuffle(5, seed=1).map(lambda x, y: (x / 2, y)).batch(4)
    assert stages.made_exact(plain, seed=0) is plain

    def labels(make):
        return [float(label) for _, label in make(rows().map(noisy).shuffle(12, seed=3))]

    assert labels(lambda each: stages.made_exact(each, seed=0)) == labels(lambda each: each)


def test_a_long_chain_of_concatenations_is_made_again():
    one = tf.data.Dataset.range(1)
    chain = functools.reduce(tf.data.Dataset.concatenate, [one] * 400, one.shuffle(1))
    assert stages.made_exact(chain, seed=0).cardinality() == 401


def split_by_number(dataset):
    numbered = dataset.enumerate()
    parts = numbered.filter(lambda n, _: n % 3 > 0), numbered.filter(lambda n, _: n % 3 == 0)
    return [part.map(lambda _, example: example) for part in parts]


def split_by_window(dataset):
    parts = dataset.window(2, 3), dataset.skip(2).window(1, 3)
    return [part.flat_map(lambda *columns: tf.data.Dataset.zip(columns)) for part in parts]


@pytest.mark.parametrize(
    "split", [lambda each: (each.skip(4), each.take(4)), split_by_number, split_by_window]
)
@pytest.mark.parametrize("is_cached", [False, True])
def test_splits_of_one_shuffle_with_no_seed_stay_apart(is_cached, split):
    shuffled = rows().shuffle(12, reshuffle_each_iteration=is_cached)
    if is_cached:
        shuffled = shuffled.cache()
        list(shuffled)
    training, validation = split(shuffled)
    training = stages.made_exact(training.map(noisy), seed=0)
    validation = stages.made_exact(validation, seed="evaluation")
    labels = [float(label) for _, label in [*training, *validation]]
    assert sorted(labels) == list(range(12))


def test_splits_of_a_cache_of_a_generator_that_shuffles_stay_apart():
    spec = tf.TensorSpec([])
    drawn = tf.data.Dataset.from_generator(lambda: np.random.permutation(12), output_signature=spec)
    cached = drawn.cache()
    list(cached)
    training = stages.made_exact(cached.skip(4), seed=0)
    validation = stages.made_exact(cached.take(4), seed="evaluation")
    assert sorted(map(float, [*training, *validation])) == list(range(12))


def test_each_evaluation_has_the_same_draws():
    reader = PipelineInput(PIPELINES["a_numpy_function"]().map(noisy)).one_pass("validation", 4)
    first, second = ([images.numpy() for images, _ in reader] for _ in range(2))
    np.testing.assert_equal(first, second)


def test_a_generator_is_read_again_only_within_the_epoch_and_hears_a_stop():
    yielded = []

    def dataset():
        def generate():
            for image in IMAGES:
                yielded.append(1)
                yield image + np.random.normal(), 0.0

        return tf.data.Dataset.from_generator(generate, output_signature=SPECS).batch(4)

    unbroken = reader_of(dataset())
    take(unbroken, 32)
    save(unbroken, 32, "run")
    expected = take(unbroken, 2)
    unbroken.close()
    reader = reader_of(dataset())
    reader.restore_position(TensorReader("run/ckpt"), 32, 4)
    reader.wait.request_stop()
    reader.catch_up()
    assert reader.count_batches_reread() == 0
    reader.wait.clear_stop()
    yielded.clear()
    reader.catch_up()
    assert reader.count_batches_reread() == 2 and len(yielded) < 40
    np.testing.assert_equal(take(reader, 2), expected)


def test_a_seed_that_a_generator_sets_holds_for_its_whole_pass():
    def generate():
        np.random.seed(5)
        for _ in range(3):
            yield np.random.randint(1000)

    dataset = tf.data.Dataset.from_generator(generate, output_signature=tf.TensorSpec([]))
    found = stages.made_exact(dataset.repeat(2), seed=0)
    assert list(found.as_numpy_iterator()) == list(generate()) * 2


def flattened(inner, times=1):
    return tf.data.Dataset.range(times).flat_map(lambda _: inner)


def values_of(dataset, seed=0):
    return np.array(list(stages.made_exact(dataset, seed=seed).as_numpy_iterator()))


def test_a_captured_data_set_is_left_as_it_is_if_it_draws_nothing():
    scale = tf.Variable(1.0)
    plain = flattened(rows().map(lambda image, label: (image * scale, label)))
    assert stages.made_exact(plain, seed=0) is plain


def test_a_captured_data_set_follows_its_variable_and_its_mutable_table():
    offset = tf.Variable(0.0)
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    inner = tf.data.Dataset.range(1).map(lambda n: tf.random.uniform([]) + offset + table.lookup(n))
    exact = stages.made_exact(flattened(inner), seed=0)
    offset.assign(10.0)
    table.insert(np.int64(0), 100.0)
    assert int(next(iter(exact))) == 110


def test_captured_layers_draw_alike_if_they_have_one_seed_but_not_if_they_are_one():
    first, second = (keras.layers.GaussianNoise(1.0, seed=1) for _ in range(2))
    zeros = tf.data.Dataset.from_tensor_slices(tf.zeros([3]))
    views = [zeros.map(functools.partial(each, training=True)) for each in (first, second, first)]
    image, mask, other_view = values_of(flattened(tf.data.Dataset.zip(*views), times=2)).T
    assert list(image) == list(mask) and np.unique([image, other_view]).size == 12


def test_layers_in_data_sets_that_are_elements_are_exact_while_python_holds_those():
    layer = keras.layers.GaussianNoise(0.1)
    parts = [rows().map(lambda x, y: (layer(x, training=True), y)) for _ in range(2)]
    dataset = tf.data.Dataset.from_tensor_slices(parts).flat_map(lambda part: part).batch(4)
    assert not reader_of(dataset).inexact
    parts.clear()
    assert "other examples" in reader_of(dataset).inexact


@pytest.mark.parametrize(
    "keep",
    [
        lambda numbers: numbers.shuffle(20, reshuffle_each_iteration=False),
        lambda numbers: numbers.shuffle(20).cache(),
        lambda numbers: numbers.map(lambda _: tf.random.uniform([])).cache(),
        lambda numbers: numbers.map(lambda _: tf.random.uniform([])).cache("file"),
    ],
)
def test_what_a_captured_data_set_drew_once_is_the_same_in_each_use(keep):
    inner = keep(tf.data.Dataset.range(20))
    uses = values_of(flattened(inner.concatenate(inner), times=2).repeat(2)).reshape(8, 20)
    assert (uses == uses[0]).all() and np.unique(uses).size == 20
    assert list(uses[0]) != sorted(uses[0])


CUTS = {
    "before": lambda inner, cut: flattened(cut(inner)),
    "within": lambda inner, cut: tf.data.Dataset.range(1).flat_map(lambda _: cut(inner)),
    "after": lambda inner, cut: cut(flattened(inner)),
    "an element": lambda inner, cut: tf.data.Dataset.from_tensors(inner).flat_map(cut),
}


@pytest.mark.parametrize("place", CUTS)
@pytest.mark.parametrize("is_cached", [False, True])
def test_splits_of_an_inner_shuffle_with_no_seed_stay_apart_and_are_warned_of(is_cached, place):
    shuffled = tf.data.Dataset.range(20).shuffle(20, reshuffle_each_iteration=is_cached)
    inner = shuffled.cache() if is_cached else shuffled
    order = list(inner.as_numpy_iterator())
    training = CUTS[place](inner, lambda each: each.skip(5))
    assert list(values_of(training)) == order[5:]
    assert "no seed" in reader_of(training.batch(4)).inexact


@pytest.mark.parametrize("place", [*CUTS, "with no inner data set"])
def test_splits_that_are_filtered_by_a_cached_draw_stay_apart(place):
    inner = tf.data.Dataset.range(20).map(lambda _: tf.random.uniform([])).cache()
    drawn = list(inner.as_numpy_iterator())
    apply = CUTS.get(place, lambda dataset, cut: cut(dataset))
    training = apply(inner, lambda each: each.filter(lambda share: share > 0.2))
    assert list(values_of(training)) == [share for share in drawn if share > 0.2]
    assert reader_of(training.batch(4)).inexact


def test_a_captured_data_set_keeps_its_table_its_python_and_its_pairs():
    entries = tf.lookup.KeyValueTensorInitializer(np.arange(200), np.arange(200) * 2)
    table = tf.lookup.StaticHashTable(entries, -1)
    numbers = tf.data.Dataset.from_tensor_slices(np.arange(200))
    negated = numbers.map(lambda n: tf.numpy_function(np.negative, [n], tf.int64))
    doubled = numbers.map(table.lookup)
    pairs = tf.data.Dataset.zip(negated.shuffle(200, seed=1), doubled.shuffle(200, seed=1))
    both = tf.data.Dataset.range(2).flat_map(lambda _: pairs).batch(200)
    first, second = stages.made_exact(both, seed=0).as_numpy_iterator()
    np.testing.assert_array_equal(first[0] * -2, first[1])
    assert sorted(first[1]) == sorted(second[1]) and list(first[1]) != list(second[1])


def test_a_grouping_stage_draws_anew_in_each_epoch_and_loses_no_example():
    batches = PIPELINES["windows_that_are_grouped_at_random"]().unbatch().batch(12)
    exact = stages.made_exact(batches, seed=0)
    first, second = (next(iter(exact))[1].numpy().tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(12))


def flip_by(generator):
    return lambda x: x[:, ::-1] if generator.random() < 0.5 else x


def flip_by_a_late_generator():
    kept = []

    def flip(image):
        kept[:] = kept or [np.random.RandomState(42)]
        return flip_by(kept[0])(image)

    return flip


EAGER_FLIPS = {
    "keras": FLIPS["keras"],
    "tf_keras": FLIPS["tf_keras"],
    "numpy": lambda: flip_by(np.random.RandomState(42)),
    "numpy, made in the first call": flip_by_a_late_generator,
    "a traced layer": lambda: tf.function(FLIPS["keras"]().__call__, autograph=False),
}


@pytest.mark.parametrize("kind", EAGER_FLIPS)
def test_python_calls_draw_alike_from_two_generators_with_one_seed_but_not_from_one(kind):
    of_image, of_mask = EAGER_FLIPS[kind](), EAGER_FLIPS[kind]()

    def flipped(image):
        flips = (of_image, of_mask, of_image)
        return [tf.py_function(lambda x, f=f: f(x), [image], tf.float32) for f in flips]

    images = tf.data.Dataset.from_tensor_slices(IMAGES).repeat(2)
    first, mask, second = next(iter(stages.made_exact(images.map(flipped).batch(24), seed=0)))
    np.testing.assert_array_equal(first, mask)
    assert not np.array_equal(first, second)


class TorchGenerator:
    """Has what Epicycle uses of a `torch.Generator`, since PyTorch is not installed."""

    __slots__ = ("seed",)  # As with PyTorch's, nothing can refer to it weakly.

    def __init__(self):
        self.seed = random.SystemRandom().getrandbits(60)

    def manual_seed(self, seed):
        self.seed = seed // 16

    def get_state(self):
        with tf.init_scope():
            return tf.constant([self.seed])

    def set_state(self, state):
        self.seed = int(state[0])

    def draw(self):
        self.seed += 1
        return random.Random(self.seed).random()


def test_pytorchs_generators_are_seeded_for_each_call_and_put_back(monkeypatch):
    def launch():
        torch = types.SimpleNamespace(default_generator=TorchGenerator())
        monkeypatch.setitem(sys.modules, "torch", torch)
        own = TorchGenerator()
        before = torch.default_generator.seed, own.seed

        def draw():
            return np.array([torch.default_generator.draw(), own.draw()])

        dataset = tf.data.Dataset.range(3).map(lambda _: tf.numpy_function(draw, [], tf.float64))
        values = values_of(dataset.repeat(2))
        assert (torch.default_generator.seed, own.seed) == before
        return values

    first, second = launch(), launch()
    assert (first == second).all() and np.unique(first).size == 12


def test_a_cached_generator_keeps_the_seed_of_a_generator_of_pytorchs(monkeypatch):
    torch = types.SimpleNamespace(default_generator=TorchGenerator())
    monkeypatch.setitem(sys.modules, "torch", torch)
    own = TorchGenerator()
    dataset = tf.data.Dataset.from_generator(lambda: [own.draw()], tf.float64).cache()
    assert list(values_of(dataset)) == [own.draw()]


def test_a_generator_that_code_has_kept_since_an_earlier_run_draws_as_in_that_run():
    dataset = PIPELINES["generators_that_a_py_function_makes_and_keeps"]().map(lambda x, y: x)
    np.testing.assert_array_equal(values_of(dataset), values_of(dataset))


def test_seeds_that_python_code_sets_hold_and_its_generators_are_left_as_they_were():
    held = np.random.RandomState(1)
    traced = [tf.function(lambda: tf.random.uniform([], seed=3), autograph=False) for _ in range(2)]

    def generate():
        tf.random.set_seed(5)
        held.seed(5)
        own = tf.random.Generator.from_seed(5)
        for _ in range(3):
            assert traced[0]() == traced[1]()
            yield [
                tf.random.normal([]),
                held.rand(),
                own.normal([]),
                np.random.default_rng().random(),
            ]

    dataset = tf.data.Dataset.from_generator(generate, output_signature=tf.TensorSpec([4]))
    first, second = stages.made_exact(dataset.repeat(2).batch(3), seed=0).as_numpy_iterator()
    assert (first == second).all(axis=0).tolist() == [True, True, True, False]
    assert np.unique(first).size == 12 and held.rand() == np.random.RandomState(1).rand()


@pytest.mark.parametrize(
    ("sampler", "is_unique", "settings"),
    [
        *itertools.product(["uniform", "log_uniform"], [False, True], [{}]),
        (
            "fixed_unigram",
            True,
            {"unigrams": [1, 2, 3, 4, 5, 6, 7], "num_reserved_ids": 1, "distortion": 0.5},
        ),
        ("fixed_unigram", False, {"vocab_file": "counts", "num_shards": 2, "shard": 1}),
    ],
)
def test_a_candidate_sampler_has_the_distribution_of_tensorflows(sampler, is_unique, settings):
    tf.io.write_file("counts", "".join(f"word,{count}\n" for count in range(16)))

    def sample(_):
        function = getattr(tf.random, f"{sampler}_candidate_sampler")
        classes, expected, _ = function([[0, 7]], 2, 4, is_unique, 8, **settings)
        return tf.concat([tf.reduce_sum(tf.one_hot(classes, 8), 0), expected[0]], 0)

    dataset = tf.data.Dataset.range(2000).map(sample).batch(2000)
    usual, exact = (
        next(iter(each)).numpy() for each in (dataset, stages.made_exact(dataset, seed=0))
    )
    np.testing.assert_allclose(exact.mean(0), usual.mean(0), atol=0.12)
    np.testing.assert_allclose(exact.mean(0)[8:], usual.mean(0)[8:], atol=0.02)
    assert (exact[:, :8].max() == 1) == is_unique


def test_ops_that_only_raw_ops_offers_keep_their_distributions():
    def draw(_):
        limits = {"minvals": [-1.0, 9.0], "maxvals": [1.0, 11.0]}
        normal = tf.raw_ops.ParameterizedTruncatedNormal(
            shape=[2, 500], means=[0.0, 10.0], stdevs=1.0, **limits
        )
        box = tf.raw_ops.SampleDistortedBoundingBox(
            image_size=[999, 999, 3], bounding_boxes=[[[0.0, 0.0, 1.0, 1.0]]]
        )
        return tf.concat([tf.reduce_mean(normal, 1), box.bboxes[0, 0]], 0)

    dataset = tf.data.Dataset.range(2).map(draw)
    found = values_of(dataset)
    assert (found == values_of(dataset)).all() and (found[0] != found[1]).any()
    np.testing.assert_allclose(found[0, :2], [0, 10], atol=0.3)


def windows(k):
    return k.utils.timeseries_dataset_from_array(LABELS, LABELS, 2, batch_size=4, shuffle=True)


def images(k):
    return k.utils.image_dataset_from_directory("images", batch_size=4, image_size=(2, 2))


def texts(k):
    return k.utils.text_dataset_from_directory("texts", batch_size=4).cache().shuffle(3)


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
@pytest.mark.parametrize("loader", [windows, images, texts])
def test_a_loader_with_no_seed_gives_the_same_examples_in_each_launch(loader, k):
    for number in range(12):
        tf.io.write_file(f"texts/{number % 2}/{number}.txt", f"text {number}")
        pixels = tf.fill([2, 2, 3], tf.constant(number, tf.uint8))
        tf.io.write_file(f"images/{number % 2}/{number}.png", tf.io.encode_png(pixels))

    def made(loaders_draw):
        np.random.seed(loaders_draw)
        with tf_private.with_global_seed(None):
            return loader(k)

    def examples(dataset):
        return [repr(example) for example in dataset.unbatch().as_numpy_iterator()]

    first, second = (stages.made_exact(made(draw), seed=0) for draw in (1, 2))
    epochs = [examples(first), examples(first)]
    assert epochs == [examples(second), examples(second)] and epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(examples(made(3)))

    reader = reader_of(made(1))
    take(reader, 2)
    save(reader, 2, "run")
    again = resumed(made(2), 2, "run")
    assert not again.inexact and repr(take(again, 5)) == repr(take(reader, 5))


@pytest.mark.parametrize("second_seed", [123_456, 654_321])
def test_two_loaders_are_in_step_only_if_they_have_one_seed(second_seed):
    def numbers(seed):
        rows = np.arange(200)
        with tf_private.with_global_seed(None):
            return keras.utils.timeseries_dataset_from_array(
                rows, None, 1, batch_size=1, shuffle=True, seed=seed
            )

    pairs = tf.data.Dataset.zip(numbers(123_456), numbers(second_seed))
    first, second = np.squeeze(list(stages.made_exact(pairs, seed=0).as_numpy_iterator())).T
    if second_seed == 123_456:  # As images and their masks are.
        assert list(first) == list(second)
    else:  # As the two sides of a mixup are.
        assert len(set(first[:40]) & set(second[:40])) < 20


def test_a_restart_warns_if_the_script_has_drawn_another_seed(caplog):
    def shuffled(seed):
        return tf.data.Dataset.from_tensor_slices((LABELS, LABELS)).shuffle(9, seed).batch(4)

    reader = reader_of(shuffled(123_456))
    take(reader, 2)
    save(reader, 2, "run")
    assert not resumed(shuffled(123_456), 2, "run").inexact
    assert "set_random_seed" in resumed(shuffled(654_321), 2, "run").inexact
    assert caplog.text.count("may differ") == 1


def test_what_cannot_be_exact_says_so_once(caplog):
    waiting = queue.Queue()
    for number in range(999):
        waiting.put((IMAGES[0] + number, 0.0))
    drained = tf.data.Dataset.from_generator(
        lambda: iter(waiting.get, None), output_signature=SPECS
    )
    reader = reader_of(drained.take(12).batch(4))
    take(reader, 2)
    save(reader, 2, "run")
    assert caplog.text.count("may differ") == 1 and "other examples" in reader.inexact
    assert len(take(resumed(drained.take(12).batch(4), 2, "run"), 1)) == 1
    assert caplog.text.count("may differ") == 2
    learned = tf.data.Dataset.range(4).map(
        lambda _: tf.random.learned_unigram_candidate_sampler([[0]], 1, 2, False, 9)[0]
    )
    assert "LearnedUnigram" in reader_of(learned.batch(4)).inexact
    assert "unordered" in reader_of(rows().batch(4), sampler=Sampler(deterministic=False)).inexact


@pytest.mark.parametrize(("global_seed", "seed"), [(None, None), (1, None), (None, 3)])
def test_an_evaluation_has_the_same_batches_whoever_has_read_the_pipeline(global_seed, seed):
    def evaluated():
        reader = PipelineInput(dataset).one_pass("validation", 4)
        return [batch.numpy().tolist() for batch in itertools.islice(reader, 8)]

    tf.random.set_seed(global_seed)
    dataset = tf.data.Dataset.range(20).shuffle(20, seed).repeat().batch(4).prefetch(2)
    first = evaluated()
    assert evaluated() == first
    next(iter(dataset))
    assert evaluated() == first


def test_a_split_by_tensorflows_seed_is_the_one_that_the_script_sees():
    def generate():
        tf.random.set_seed(1)
        yield tf.random.shuffle(tf.range(9.0))
        yield tf.random.uniform([9])
        yield tf.random.normal([9], seed=4)

    dataset = tf.data.Dataset.from_generator(generate, output_signature=tf.TensorSpec([9]))
    found = list(stages.made_exact(dataset, seed=0).as_numpy_iterator())
    np.testing.assert_array_equal(found, list(generate()))
