"""A source over Meta-Dataset's layout: dataset_spec.json, and one TFRecord file a class."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from controller.data import images
from controller.data.record_index import RecordIndex
from controller.data.source import Source
from controller.data.tfrecords import Records
from controller.errors import ConfigError
from controller.support import checks, files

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
    with _understanding(spec_path):
        ids = _class_ids(spec, split)
        pattern = spec.get("file_pattern", "{}.tfrecords")
        names = [str(spec.get("class_names", {}).get(str(id_), id_)) for id_ in ids]
        counts = spec.get("images_per_class", {})
        if "split_subgraphs" in spec:
            expected = [counts.get(_SPLITS[split], {}).get(name) for name in names]
        else:
            expected = [counts.get(str(id_)) for id_ in ids]
    if not ids:
        raise ConfigError(f"{spec_path} gives {_SPLITS[split]} no classes.")
    paths = [os.path.join(folder, pattern.replace("{}", str(id_))) for id_ in ids]
    index = RecordIndex.of(paths)
    for path, found, wanted in zip(paths, index.counts, expected, strict=True):
        if not found or wanted not in (None, found):
            promise = f", but {spec_path} says {wanted}" if wanted else ""
            raise ConfigError(f"The class file {path} has {found} records{promise}.")
    labels = np.repeat(np.arange(len(ids)), index.counts)

    def parse(record: tf.Tensor, label: tf.Tensor, _seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        features = {"image": tf.io.FixedLenFeature([], tf.string)}
        return decode(tf.io.parse_single_example(record, features)["image"]), label

    return Source(_LabelledRecords(index, labels), len(labels), labels, names).map(parse)


def meta_dataset_splits(folder: str | os.PathLike[str]) -> tuple[str, ...]:
    """Those that have classes."""
    spec_path, spec = _read_spec(files.resolve(folder))
    with _understanding(spec_path):
        return tuple(split for split in _SPLITS if _class_ids(spec, split))


class _LabelledRecords(Records):
    def __init__(self, index: RecordIndex, labels: np.ndarray) -> None:
        super().__init__(index)
        self._labels = tf.constant(labels, tf.int64)

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Any:
        return super().fetch(ids, seeds), tf.gather(self._labels, ids)


def _read_spec(folder: str) -> tuple[str, Any]:
    path = os.path.join(folder, "dataset_spec.json")
    if not files.exists(path):
        raise ConfigError(f"There is no {path}.")
    with _understanding(path):
        return path, json.loads(files.read(path))


@contextlib.contextmanager
def _understanding(spec_path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{spec_path} needs classes_per_split, superclasses_per_split or split_subgraphs, for "
            f"TRAIN, VALID and TEST: {error!r}."
        ) from error


def _class_ids(spec: dict[str, Any], split: str) -> range:
    """Splits take consecutive ids, in the order TRAIN, VALID, TEST."""
    names = list(_SPLITS.values())
    if "split_subgraphs" in spec:  # ImageNet's, whose classes are the leaves of WordNet.
        graphs = (spec["split_subgraphs"][name] for name in names)
        counts = [sum(not node["children_ids"] for node in graph) for graph in graphs]
    elif "superclasses_per_split" in spec:  # Omniglot's, which splits by alphabet.
        sizes = (spec["classes_per_superclass"][str(number)] for number in itertools.count())
        counts = [sum(itertools.islice(sizes, spec["superclasses_per_split"][n])) for n in names]
    else:
        counts = [spec["classes_per_split"][name] for name in names]
    position = list(_SPLITS).index(split)
    return range(sum(counts[:position]), sum(counts[: position + 1]))
