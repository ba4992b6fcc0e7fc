"""A source over Meta-Dataset's layout: dataset_spec.json, and one TFRecord file a class."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from controller.data.readers import images
from controller.data.readers.record_index import RecordIndex
from controller.data.readers.tfrecords import Records
from controller.data.source import Source
from controller.errors import ConfigError
from controller.support import checks, files
from controller.types import Batch, Json

_SPLITS = {"train": "TRAIN", "validation": "VALID", "test": "TEST"}


def from_meta_dataset(
    folder: str | os.PathLike[str], split: str, image_size: images.Size, channels: int = 3
) -> Source:
    """Returns a source of (image, class id), with ids from 0 within the split.

    Args:
      folder: Holds dataset_spec.json. The `path` inside that is not used.
      split: "train", "validation" or "test".
      image_size: Every image is resized to this: a side, or (height, width).
      channels: 3 for colour, or 1 for grey.
    """
    decode = images.Decoder(image_size, channels)
    split = checks.choice("split", split, _SPLITS)
    folder = files.resolve(folder)
    spec_path, spec = _read_spec(folder)
    with _blaming_spec(spec_path):
        ids = _class_ids(spec, split)
        pattern = spec.get("file_pattern", "{}.tfrecords")
        names = [str(spec.get("class_names", {}).get(str(id_), id_)) for id_ in ids]
        expected_counts = _expected_counts(spec, split, ids, names)
    if not ids:
        raise ConfigError(f"{spec_path} gives {_SPLITS[split]} no classes.")
    paths = [os.path.join(folder, pattern.replace("{}", str(id_))) for id_ in ids]
    index = RecordIndex.of(paths)
    for path, found, wanted in zip(paths, index.counts, expected_counts, strict=True):
        if not found or wanted not in (None, found):
            promise = f", but {spec_path} says {wanted}" if wanted else ""
            raise ConfigError(f"The class file {path} has {found} records{promise}.")
    labels = np.repeat(np.arange(len(ids)), index.counts)

    def parse(record: tf.Tensor, label: tf.Tensor, _seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        features = {"image": tf.io.FixedLenFeature([], tf.string)}
        return decode(tf.io.parse_single_example(record, features)["image"]), label

    storage = _LabelledRecords(index, labels)
    return Source(storage, len(labels), labels=labels, class_names=names).map(parse)


def meta_dataset_splits(folder: str | os.PathLike[str]) -> tuple[str, ...]:
    """Returns the names of the splits that have classes."""
    spec_path, spec = _read_spec(files.resolve(folder))
    with _blaming_spec(spec_path):
        return tuple(split for split in _SPLITS if _class_ids(spec, split))


class _LabelledRecords(Records):
    """Fetches each serialized record together with its class id."""

    def __init__(self, index: RecordIndex, labels: np.ndarray) -> None:
        super().__init__(index)
        self._labels = tf.constant(labels, tf.int64)

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Batch:
        return super().fetch(ids, seeds), tf.gather(self._labels, ids)


def _read_spec(folder: str) -> tuple[str, Json]:
    """Returns the path of the folder's dataset_spec.json, and its content."""
    path = os.path.join(folder, "dataset_spec.json")
    if not files.exists(path):
        raise ConfigError(f"There is no {path}.")
    with _blaming_spec(path):
        return path, json.loads(files.read(path))


@contextlib.contextmanager
def _blaming_spec(spec_path: str) -> Iterator[None]:
    """Turns the errors that a malformed spec causes into a ConfigError."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{spec_path} needs classes_per_split, superclasses_per_split or split_subgraphs, for "
            f"TRAIN, VALID and TEST: {error!r}."
        ) from error


def _class_ids(spec: Json, split: str) -> range:
    """Returns a split's class ids. Splits take consecutive ids, in the order TRAIN, VALID, TEST."""
    counts = _count_classes(spec)
    position = list(_SPLITS).index(split)
    return range(sum(counts[:position]), sum(counts[: position + 1]))


def _count_classes(spec: Json) -> list[int]:
    """Returns the number of classes in each split."""
    splits = _SPLITS.values()
    if "split_subgraphs" in spec:  # ImageNet's classes are the leaves of WordNet.
        graphs = (spec["split_subgraphs"][split] for split in splits)
        return [sum(not node["children_ids"] for node in graph) for graph in graphs]
    if "superclasses_per_split" in spec:  # Omniglot splits by alphabet.
        sizes = (spec["classes_per_superclass"][str(number)] for number in itertools.count())
        superclass_counts = (spec["superclasses_per_split"][split] for split in splits)
        return [sum(itertools.islice(sizes, count)) for count in superclass_counts]
    return [spec["classes_per_split"][split] for split in splits]


def _expected_counts(spec: Json, split: str, ids: range, names: list[str]) -> list[int | None]:
    """Returns the number of images that the spec gives each class, or None where it gives none."""
    counts = spec.get("images_per_class", {})
    if "split_subgraphs" in spec:
        return [counts.get(_SPLITS[split], {}).get(name) for name in names]
    return [counts.get(str(id_)) for id_ in ids]
