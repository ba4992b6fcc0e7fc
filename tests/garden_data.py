"""Writes small TFRecords in Model Garden's formats, from the panoptic task's digit scenes."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from controller.data import pipelines
from tasks.panoptic import Scenes


def example(features):
    result = tf.train.Example()
    for key, values in features.items():
        values = values if isinstance(values, list) else [values]
        kind = {bytes: "bytes_list", float: "float_list"}.get(type(values[0]), "int64_list")
        getattr(result.features.feature[key], kind).value.extend(values)
    return result.SerializeToString()


def describe(number, image, semantic, instance):
    """One record that the classification, detection, segmentation and BERT readers all take."""
    size = len(image)
    things = [np.nonzero(instance == each) for each in np.unique(instance) if each]
    boxes = {
        f"image/object/bbox/{axis}{end}": [float(pick(at[index]) + extra) / size for at in things]
        for index, axis in enumerate("yx")
        for end, pick, extra in (("min", np.min, 0), ("max", np.max, 1))
    }
    digits = [int(semantic[at][0]) for at in things]
    return {
        "image/encoded": tf.io.encode_jpeg(np.uint8(image * 255), quality=98).numpy(),
        "image/height": size,
        "image/width": size,
        "image/source_id": str(number + 1).encode(),
        "image/class/label": digits[0],
        "image/segmentation/class/encoded": tf.io.encode_png(
            semantic.astype(np.uint8)[..., None]
        ).numpy(),
        "image/object/class/label": [digit + 1 for digit in digits],
        "image/object/mask": [
            tf.io.encode_png(np.uint8(instance == each)[..., None]).numpy()
            for each in np.unique(instance)
            if each
        ],
        **boxes,
        "input_ids": [*digits, 0, 0, 0][:4],
        "input_mask": [1] * 4,
        "segment_ids": [0] * 4,
        "label_ids": digits[0] % 2,
    }


def write(folder, train, validation, size=32):
    Path(folder).mkdir(exist_ok=True)
    for split, count in (("train", train), ("validation", validation)):
        source = Scenes(size, eval_scenes=count).source(split, frames=1)
        with tf.io.TFRecordWriter(f"{folder}/{split}.tfrecord") as writer:
            scenes = pipelines.one_pass(source, 64).unbatch().as_numpy_iterator()
            for number, (image, labels) in enumerate(scenes):
                if labels["instance"].any():
                    writer.write(example(describe(number, image, **labels)))
