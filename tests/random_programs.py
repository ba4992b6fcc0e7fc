"""Random pipelines and steps, as the guides of TensorFlow, Keras and TFDS write them.

Each of `PIPELINES` returns batches of (images, labels) from the twelve `IMAGES`, in three batches a
pass. Each of `DRAWS` is what a model or a training step may do to a batch of vectors.
"""

import functools
import os
import random
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

AUTOTUNE = tf.data.AUTOTUNE
IMAGES = np.random.default_rng(0).random((12, 4, 4, 3), np.float32)
LABELS = np.arange(12, dtype=np.float32)
SPECS = tf.TensorSpec([4, 4, 3]), tf.TensorSpec([])
WORDS = IMAGES.reshape(-1, 2)[:99]
PIPELINES = {}


def pipeline(function):
    PIPELINES[function.__name__] = function
    return function


def rows():
    return tf.data.Dataset.from_tensor_slices((IMAGES, LABELS))


def noisy(image, label):
    return image + tf.random.normal(tf.shape(image)), label


@pipeline
def image_ops_in_a_parallel_map():
    def augment(image, label):
        image = tf.image.random_flip_left_right(image)
        image = tf.image.random_crop(tf.image.resize(image, [6, 6]), [4, 4, 3])
        return tf.image.random_brightness(image, 0.5), label

    return rows().cache().shuffle(12).map(augment, AUTOTUNE).batch(4).prefetch(AUTOTUNE)


@pipeline
def keras_layers_on_batches():
    layers = keras.layers.RandomFlip(), keras.layers.RandomRotation(0.2)
    augment = keras.Sequential([*layers, keras.layers.GaussianNoise(0.1)])
    return rows().batch(4).map(lambda x, y: (augment(x, training=True), y), AUTOTUNE).prefetch(2)


@pipeline
def tf_keras_layers_on_batches():
    layers = tf_keras.layers.RandomZoom(0.2), tf_keras.layers.RandomContrast(0.5)
    augment = tf_keras.Sequential([*layers, tf_keras.layers.Dropout(0.1)])
    return rows().batch(4).map(lambda x, y: (augment(x, training=True), y))


@pipeline
def a_generator_of_seeds():
    seeds = tf.random.Generator.from_non_deterministic_state()

    def augment(image, label):
        return tf.image.stateless_random_brightness(image, 0.5, seeds.make_seeds(1)[:, 0]), label

    return rows().map(augment, AUTOTUNE).batch(4)


@pipeline
def a_traced_function_with_a_branch_and_a_loop():
    @tf.function
    def jitter(image):
        if tf.random.uniform([]) > 0.5:
            image += tf.random.uniform(tf.shape(image))
        return tf.map_fn(lambda row: row + tf.random.truncated_normal([]), image)

    jitter(IMAGES[0])
    return rows().map(lambda x, y: (jitter(x), y)).batch(4)


@pipeline
def mixup_of_two_shuffles():
    def mix(first, second):
        share = tf.random.gamma([4], 2.0)[:, None, None, None] / 4
        return share * first[0] + (1 - share) * tf.random.shuffle(second[0]), first[1]

    return tf.data.Dataset.zip(rows().shuffle(12).batch(4), rows().shuffle(12).batch(4)).map(mix)


@pipeline
def an_unordered_interleave_as_in_tfds():
    def read(shard):
        return rows().shard(3, shard).shuffle(4).map(noisy, 2, deterministic=False)

    shards = tf.data.Dataset.range(3).shuffle(3)
    examples = shards.interleave(read, 3, num_parallel_calls=3, deterministic=False)
    options = tf.data.Options()
    options.deterministic = False
    counted = examples.apply(tf.data.experimental.assert_cardinality(12))
    return counted.with_options(options).map(lambda x, y: (x / 2, y), AUTOTUNE).batch(4)


@pipeline
def a_crop_as_in_model_garden():
    def crop(image, label):
        box = tf.zeros([1, 0, 4])
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            tf.shape(image), box, use_image_if_no_bounding_boxes=True
        )
        image = tf.image.resize(
            tf.ensure_shape(tf.slice(image, begin, size), [None, None, 3]), [4, 4]
        )
        choice = tf.random.categorical([[0.0, 0.0]], 1, tf.int32)[0, 0]
        branches = [
            lambda: noisy(image, label)[0],
            lambda: image * tf.random.poisson([], 99.0) / 99,
        ]
        return tf.switch_case(choice, branches), label

    return rows().map(crop, AUTOTUNE).batch(4, drop_remainder=True)


@pipeline
def classes_that_are_sampled():
    halves = [rows().take(6).repeat(), rows().skip(6).repeat()]
    mixed = tf.data.Dataset.sample_from_datasets(
        halves, [0.3, 0.7], rerandomize_each_iteration=True
    )
    return mixed.map(noisy).batch(4).take(3)


@pipeline
def sets_that_are_sampled_until_both_end():
    return (
        tf.data.Dataset.sample_from_datasets([rows().take(1), rows().skip(1)]).map(noisy).batch(4)
    )


@pipeline
def a_random_filter_and_a_repeat():
    kept = rows().repeat().filter(lambda x, y: tf.random.uniform([]) < 0.7)
    return kept.map(noisy).batch(4)


@pipeline
def sequences_in_buckets():
    def shorten(image, label):
        return noisy(image[: tf.random.uniform([], 1, 5, tf.int32)], label)

    buckets = (
        rows().map(shorten).bucket_by_sequence_length(lambda x, y: tf.shape(x)[0], [3], [2, 2])
    )
    padded = buckets.unbatch().padded_batch(4, ([4, 4, 3], []))
    return padded.apply(tf.data.experimental.assert_cardinality(3))


@pipeline
def classes_that_are_repeated_and_sampled_in_a_function():
    def read(label):
        pair = rows().skip(2 * label).take(2)
        return tf.data.Dataset.sample_from_datasets([pair.map(noisy).repeat() for _ in range(2)])

    return tf.data.Dataset.range(2).interleave(read, 2).batch(4)


@pipeline
def ragged_batches_on_a_device():
    def shorten(image, label):
        return noisy(tf.reshape(image, [-1])[: tf.random.uniform([], 9, 49, tf.int32)], label)

    def pad(values, labels):
        return tf.reshape(values.to_tensor(shape=[4, 48]), [4, 4, 4, 3]), labels

    batches = rows().map(shorten).ragged_batch(4).map(pad)
    return batches.apply(tf.data.experimental.prefetch_to_device("/cpu:0"))


def example_at(index):
    return noisy(tf.gather(IMAGES, index), tf.gather(LABELS, index))


def written_shards():
    """Writes the examples' indices to three files of text and three of records, if need be."""
    for shard, indices in enumerate(np.arange(12).reshape(3, 4)):
        if Path(f"shard{shard}.txt").exists():
            continue
        with tf.io.TFRecordWriter(f"shard{shard}.tfrec") as writer:
            for index in indices:
                example = tf.train.Example()
                example.features.feature["index"].int64_list.value.append(index)
                writer.write(example.SerializeToString())
        np.savetxt(f"shard{shard}.txt", indices, "%d")
    return "shard*"


@pipeline
def lines_of_listed_files():
    lines = tf.data.TextLineDataset(tf.data.Dataset.list_files(f"{written_shards()}.txt"))
    return lines.map(lambda line: example_at(tf.strings.to_number(line, tf.int32))).batch(4)


@pipeline
def records_of_listed_files_with_errors_ignored():
    files = tf.data.Dataset.list_files(f"{written_shards()}.tfrec")
    records = tf.data.TFRecordDataset(files, num_parallel_reads=2).batch(2)
    features = {"index": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)}
    parsed = records.apply(tf.data.experimental.parse_example_dataset(features)).unbatch()
    return parsed.map(lambda record: example_at(record["index"][0])).ignore_errors().batch(4)


@pipeline
def fused_stages_of_older_programs():
    shuffled = rows().apply(tf.data.experimental.shuffle_and_repeat(12, count=1))
    return shuffled.apply(tf.data.experimental.map_and_batch(noisy, 4))


@pipeline
def a_numpy_function():
    def rotate(image):
        return np.rot90(image, random.randrange(4)) * np.float32(np.random.uniform(0.5, 1))

    def augment(image, label):
        return tf.ensure_shape(tf.numpy_function(rotate, [image], tf.float32), image.shape), label

    return rows().shuffle(12).map(augment, 3).batch(4).prefetch(2)


@pipeline
def a_py_function():
    @tf.py_function(Tout=tf.float32)
    def brighten(image):
        return image + np.random.normal()

    return rows().map(lambda x, y: (tf.ensure_shape(brighten(x), x.shape), y), 2).batch(4)


@pipeline
def a_generator_that_draws():
    def generate():
        for index in np.random.permutation(12):
            yield IMAGES[index] + random.random(), LABELS[index]

    return tf.data.Dataset.from_generator(generate, output_signature=SPECS).batch(4).prefetch(2)


@pipeline
def a_generator_that_shuffles_in_place():
    order = list(range(12))

    def generate(scale):
        random.shuffle(order)
        for index in order:
            yield IMAGES[index] * scale, LABELS[index]

    generated = functools.partial(tf.data.Dataset.from_generator, generate, args=(2.0,))
    return generated((tf.float32, tf.float32), ([4, 4, 3], [])).map(noisy).batch(4)


def in_python(function, call=tf.py_function):
    def augment(image, label):
        return tf.ensure_shape(call(function, [image], tf.float32), image.shape), label

    return rows().map(augment, 3).batch(4)


@pipeline
def eager_ops_and_layers_in_a_py_function():
    layers = keras.Sequential([keras.layers.RandomFlip(), keras.layers.GaussianNoise(0.1)])
    older = tf_keras.layers.RandomContrast(0.5)
    seeds = tf.random.Generator.from_non_deterministic_state()

    def augment(image):
        image = layers(older(image[None], training=True), training=True)[0]
        return tf.image.random_brightness(image, 0.5) + keras.random.normal([]) + seeds.normal([])

    return in_python(augment)


@pipeline
def a_traced_function_in_a_py_function():
    layer = keras.layers.GaussianNoise(0.1)
    traced = tf.function(lambda x: layer(sample(x), training=True), autograph=False)
    return in_python(lambda image: traced(image))


class Jitter:
    def __init__(self):
        self.generators = {"old": np.random.RandomState(), "python": random.Random()}

    def __call__(self, image):
        held = self.generators["old"].rand() + self.generators["python"].random() + SHARED.random()
        return image + np.float32(
            held + np.random.default_rng().random() + random.Random().random()
        )


SHARED = np.random.default_rng()


@pipeline
def generators_that_a_numpy_function_holds_or_makes():
    jitter = Jitter()
    return in_python(lambda image: jitter(image), tf.numpy_function)


@pipeline
def a_generator_with_generators_of_its_own():
    draw = np.random.default_rng().normal

    def generate():
        for index in np.random.default_rng().permutation(12):
            yield noisy(IMAGES[index] + np.float32(draw()), LABELS[index])

    return tf.data.Dataset.from_generator(generate, output_signature=SPECS).batch(4)


class LateJitter:
    """Makes its generators in its first call, as code that is written for worker processes does."""

    generators = None

    def __call__(self, image):
        if self.generators is None:
            self.generators = np.random.default_rng(os.getpid()), random.Random()
            self.layer = keras.layers.GaussianNoise(0.1)
        shift = np.float32(sum(generator.random() for generator in self.generators))
        return self.layer(image + shift, training=True)


@pipeline
def generators_that_a_py_function_makes_and_keeps():
    jitter = LateJitter()
    return in_python(lambda image: jitter(image))


@pipeline
def a_generator_that_makes_generators_and_keeps_them():
    jitter = LateJitter()

    def generate():
        yield from zip(map(jitter, IMAGES), LABELS, strict=True)

    return tf.data.Dataset.from_generator(generate, output_signature=SPECS).batch(4)


@pipeline
def windows_that_are_grouped_at_random():
    layer = keras.layers.GaussianNoise(0.1)

    def toss(image, label):
        return tf.random.uniform([], 0, 2, tf.int64)

    def mix(group, window):
        offset = tf.random.normal([])
        return window.shuffle(3).map(noisy).map(lambda x, y: (layer(x, training=True) + offset, y))

    return rows().shuffle(12).group_by_window(toss, mix, window_size=3).batch(4).prefetch(2)


@pipeline
def groups_that_are_reduced_with_noise():
    reducer = tf.data.experimental.Reducer(
        lambda group: (tf.random.normal([4, 4, 3]), 0.0),
        lambda state, example: noisy(state[0] + example[0], example[1]),
        noisy,
    )
    grouping = tf.data.experimental.group_by_reducer(lambda x, y: tf.cast(y, tf.int64), reducer)
    return rows().concatenate(rows()).apply(grouping).batch(4)


@pipeline
def a_filter_a_scan_and_a_reduce_within_a_function():
    def read(shard):
        kept = rows().repeat(9).filter(lambda x, y: tf.random.uniform([]) < 0.7).take(4)
        offset = tf.data.Dataset.range(3).reduce(0.0, lambda total, _: sample(total))
        return kept.scan(offset, lambda drift, row: (sample(drift), (row[0] + drift, row[1])))

    return tf.data.Dataset.range(3).flat_map(read).batch(4)


@pipeline
def a_data_set_that_a_function_captures():
    inner = rows().cache().shuffle(12, seed=1).take(2).map(noisy, 2).repeat(2)
    return tf.data.Dataset.range(3).interleave(lambda _: inner, 2, num_parallel_calls=2).batch(4)


@pipeline
def data_sets_that_are_elements():
    parts = [rows().shard(3, shard).shuffle(4).map(noisy) for shard in range(3)]
    return tf.data.Dataset.from_tensor_slices(parts).interleave(lambda part: part, 3).batch(4)


@pipeline
def layers_and_a_variable_in_a_captured_data_set():
    layer = keras.layers.GaussianNoise(0.1)
    older = tf_keras.layers.RandomContrast(0.5)
    scale = tf.Variable(2.0)
    inner = rows().take(4).map(lambda x, y: (layer(older(x * scale, True), training=True), y))
    return tf.data.Dataset.range(3).interleave(lambda _: inner, 2).batch(4)


@pipeline
def a_captured_cache_of_draws_in_one_order():
    inner = rows().map(noisy).cache().shuffle(12, reshuffle_each_iteration=False).map(noisy)
    return tf.data.Dataset.range(1).flat_map(lambda _: inner).batch(4)


def sample(mean):
    return mean + tf.random.normal(tf.shape(mean))


def sometimes_masked(x):
    if tf.random.uniform([]) < 0.9:
        x *= tf.cast(tf.random.uniform(tf.shape(x), maxval=9, dtype=tf.int32), x.dtype) / 4
    return x + tf.random.uniform([])


DRAWS = {
    "a VAE's sample": lambda x: x + tf.exp(x / 9) * tf.random.normal(tf.shape(x)),
    "a traced sample": lambda x: tf.function(sample)(x),
    "a GAN's noisy labels": lambda x: x + 0.05 * tf.random.uniform(tf.shape(x), seed=7),
    "dropout": lambda x: tf.nn.dropout(x + tf.random.truncated_normal([]), 0.3),
    "mixup": lambda x: (
        x + tf.random.gamma([], 2.0) * tf.gather(x, tf.random.shuffle(tf.range(tf.shape(x)[0])))
    ),
    "a raw op": lambda x: x + tf.raw_ops.RandomUniform(shape=tf.shape(x), dtype=x.dtype),
    "word2vec's loss": lambda x: (
        x
        + tf.nn.nce_loss(WORDS, WORDS[:, 0], tf.ones_like(x[:, :1], tf.int64), x * [1, 1], 4, 99)[
            :, None
        ]
        / 99
    ),
    "classes by their counts": lambda x: (
        x
        + tf.cast(
            tf.random.fixed_unigram_candidate_sampler(
                [[0]], 1, 2, True, 99, unigrams=list(range(1, 100))
            ).sampled_candidates,
            x.dtype,
        )
        / 99
    ),
    "a branch": lambda x: tf.function(sometimes_masked)(x),
    "a loop": lambda x: tf.map_fn(lambda row: row + tf.random.normal([]), x),
}
