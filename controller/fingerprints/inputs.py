"""Finds the examples behind a source, a tf.data pipeline or a PyDataset, and fingerprints them.

It looks at what the input is made of, and does not run it. So random augmentation and shuffles do
not change the fingerprint, and a pipeline that is slow or endless costs nothing.
"""

import dataclasses
import inspect
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import graphs as graph_ops
from controller.compat import tf_private
from controller.data import rows
from controller.data import source as sources
from controller.data.source import Source
from controller.fingerprints import graphs, held_data, python_code
from controller.fingerprints.data import DataFingerprint
from controller.fingerprints.digests import of_parts
from controller.support import generators

UNSEEDED = "a shuffle with no seed"

_SAMPLE_SIZE = 16
_MAX_NAMED_COLUMNS = 1000
_MAX_SUMMED_COLUMNS = 256
_IDLE_STAGES = ("AssertCardinality", "Name", "Options", "Prefetch")
_CUTTING_STAGES = ("Shard", "Skip", "Take")
_FILTERING_STAGES = ("Filter", "TakeWhile")

_of_generators: "weakref.WeakKeyDictionary[Any, Examples]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Cut:
    """How a pipeline takes a part of a pool of examples.

    Attributes:
      pool: A digest of the pool.
      skips: Whether it has a `skip`, as one side of a split has.
      is_dealt_anew: Whether a shuffle gives it other examples in each pass.
    """

    pool: str
    skips: bool
    is_dealt_anew: bool


@dataclasses.dataclass(frozen=True)
class Examples:
    """A split's fingerprint, and a key for the features of each example that was found.

    Attributes:
      cut: For a pipeline that takes or skips a part of its examples.
    """

    fingerprint: DataFingerprint
    keys: np.ndarray
    cut: Cut | None = None


@dataclasses.dataclass
class _Table:
    """The keys of each column's rows. A column is a feature, or else a label or a weight."""

    features: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    labels: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    magnitudes: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    orders: dict[str, str | None] = dataclasses.field(default_factory=dict)
    column_sums: Any = None
    has_names: bool = False

    def add_rows(self, example: Any) -> None:
        """Takes (features, labels, ...), or features alone."""
        features, *labels = example if isinstance(example, tuple) else (example,)
        self.has_names = isinstance(features, Mapping) and not any(
            map(tf.nest.is_nested, features.values())
        )
        names = sorted(features) if self.has_names else range(len(tf.nest.flatten(features)))
        for name, column in zip(names, tf.nest.flatten(features), strict=True):
            self._add(self.features, str(name), column)
        for place, column in enumerate(tf.nest.flatten(labels)):
            self._add(self.labels, f"label {place}", column)
        if _is_narrow_matrix(features):
            sums = np.nansum(np.abs(features), axis=0, dtype=np.float64)
            self.column_sums = sums if self.column_sums is None else self.column_sums + sums

    def _add(self, keys: dict[str, np.ndarray], name: str, column: Any) -> None:
        if column is None:
            return
        keys[name] = np.concatenate([keys.get(name, np.zeros(0, np.uint64)), rows.keys_of(column)])
        if name not in self.orders:
            self.orders[name] = rows.order_of(column)
        if sums := rows.magnitudes(column):
            self.magnitudes[name] = np.add(self.magnitudes.get(name, 0), sums).tolist()

    def count_rows(self) -> int:
        return len(next(iter(self.features.values()), ()))

    def finish(self, size: int | None, rest: Any, preparation: Any) -> Examples:
        """`rest` covers whatever data is in no column."""
        nothing = [np.zeros(0, np.uint64)]
        features = rows.combined(list(self.features.values()) or nothing)
        labels = rows.combined(list(self.labels.values()) or nothing)
        columns = {**self.features, **self.labels}
        exact = [keys for name, keys in columns.items() if name not in self.magnitudes]
        named = self.features if self.has_names and len(self.features) <= _MAX_NAMED_COLUMNS else {}
        fingerprint = DataFingerprint(
            size=size,
            examples=_digest(list(columns.values()) or nothing, rest),
            features=_digest([features], rest),
            labels=_digest([labels], None if self.labels else size),
            orders=sorted(filter(None, self.orders.values()))[:_SAMPLE_SIZE],
            exact_parts=_digest(exact or nothing, (size, rest)),
            magnitudes=[each for sums in self.magnitudes.values() for each in sums],
            sample=as_text(np.sort(features)[:_SAMPLE_SIZE]),
            columns={name: rows.digest_in_order(keys) for name, keys in named.items()},
            column_sums=[] if self.column_sums is None else self.column_sums.tolist(),
            preparation=of_parts(preparation),
        )
        return Examples(fingerprint, features)


def as_text(keys: np.ndarray) -> list[str]:
    return [f"{key:016x}" for key in keys.tolist()]


def from_text(keys: Sequence[str]) -> np.ndarray:
    return np.array([int(key, 16) for key in keys], np.uint64)


def of_source(source: Source) -> Examples:
    table, rest = _Table(), []
    storage = sources.storage_of(source)
    for ids in storage.choose_compared(sources.all_ids(source)):
        table.add_rows(storage.contents(ids))
    if table.count_rows() < len(source):
        rest.append(sources.digest(source))
    parts = [of_source(each).fingerprint for each in storage.inner_sources()]
    rest += [each.examples for each in parts]
    preparation = [each.preparation for each in parts]
    if sources.is_mapped(source):
        maps = sources.trace_maps(source)
        shapes = [each.shape.as_list() for each in maps.inputs if each.shape.rank]
        preparation += [repr(shapes), graphs.describe(maps, {}).whole]
    return table.finish(len(source), rest, preparation)


def of_pipeline(dataset: tf.data.Dataset, *, is_for_training: bool) -> Examples:
    stages = _without_idle(tf_private.describe_stages(dataset))
    functions = [[graphs.describe(each, {}) for each in stage.functions] for stage in stages]
    computations = list(itertools.chain(*functions))
    sliced = [_as_arrays(each.slices) for each in stages if each.slices is not None]
    size = max(map(_count_rows, sliced), default=None)
    longest = [each for each in sliced if _count_rows(each) == size]
    others = [each for each in sliced if _count_rows(each) != size]
    others += [_as_arrays(each.constants) for each in stages]
    columns = [each for each in tf.nest.flatten(others) if each is not None]
    rest = [rows.digest_of_keys(rows.keys_of(each)) for each in columns]
    rest += [held_data.describe_folder(each.path) for each in stages if each.path]
    readings = [reading for each in computations for reading in each.readings]
    arrays = [array for each in readings for array in each.arrays]
    folders = [folder for each in computations for folder in each.folders]
    rest += held_data.describe_named_files(folders, [*tf.nest.flatten(sliced), *arrays])
    rest += _describe_pipelines(readings)
    table = _Table()
    if longest:  # Those that are zipped are one table.
        table.add_rows(longest[0] if len(longest) == 1 else tuple(longest))
        rest += [rows.digest_in_any_order([each]) for each in arrays]
    else:  # A generator yields the examples, or a map looks them up by their indices.
        arrays = arrays or [array for each in computations for array in each.captured_arrays]
        size, of_others = _add_loose_arrays(table, arrays)
        rest += of_others
    preparation, filters = [], []
    for stage, own in zip(stages, functions, strict=True):
        settings = dict(stage.settings)
        if not is_for_training and not settings.get("drop_remainder"):
            settings.pop("batch_size", None)
        preparation.append((stage.kind, settings, [each.whole for each in own]))
        if stage.kind in _FILTERING_STAGES:
            filters.append(preparation[-1])
    examples = table.finish(size, rest, preparation)
    cuts = [(each.kind, each.settings) for each in stages if each.kind in _CUTTING_STAGES]
    fingerprint = dataclasses.replace(
        examples.fingerprint,
        shuffle_seeds=[each.seeds[1] if any(each.seeds) else -1 for each in stages if each.seeds],
        part=of_parts(cuts, filters) if cuts or filters else None,
        cut=_describe_cut(stages, examples) if cuts else None,
    )
    pool = of_parts(fingerprint.examples, preparation[-1])
    skips = any(each.kind == "Skip" for each in stages)
    cut = Cut(pool, skips, _reshuffles_before_cut(stages)) if cuts else None
    return Examples(fingerprint, examples.keys, cut)


def _reshuffles_before_cut(stages: Sequence[tf_private.Stage]) -> bool:
    is_cut = False
    for stage in stages:  # From the last.
        if stage.kind == "Cache":
            is_cut = False
        is_cut |= stage.kind in ("Take", "Skip")
        if is_cut and stage.settings.get("reshuffle_each_iteration"):
            return True
    return False


def of_python(dataset: Any) -> Examples:
    """Takes a PyDataset, a Sequence or a generator."""
    if hasattr(dataset, "__getitem__"):
        reading = python_code.read(dataset, reads_files=True)
        return _of_reading(reading, [] if reading.arrays else _first_batch_if_repeatable(dataset))
    if not inspect.isgenerator(dataset):  # Such as `zip`, which takes no weak reference.
        return _of_reading(python_code.read(dataset, reads_files=True), [])
    if dataset not in _of_generators:  # It cannot be looked at again once it has run.
        _of_generators[dataset] = _of_reading(python_code.read(dataset, reads_files=True), [])
    return _of_generators[dataset]


def _of_reading(reading: python_code.Reading, rest: list[str]) -> Examples:
    table = _Table()
    size, of_others = _add_loose_arrays(table, reading.arrays)
    of_files = held_data.describe_named_files(reading.folders, reading.arrays)
    rest = [*rest, *of_others, *of_files, *_describe_pipelines([reading])]
    return table.finish(size, rest, reading.text)


def _describe_pipelines(readings: Sequence[python_code.Reading]) -> list[str]:
    """Returns a digest of each pipeline that Python code reads from."""
    pipelines = [pipeline for each in readings for pipeline in each.pipelines]
    found = [of_pipeline(each, is_for_training=True).fingerprint for each in pipelines]
    return [of_parts(each.examples, each.preparation) for each in found]


def _without_idle(stages: Sequence[tf_private.Stage]) -> list[tf_private.Stage]:
    """Leaves out the stages that change only the speed. A cache also freezes random draws."""

    def is_random(stage: tf_private.Stage) -> bool:
        ops = set().union(*map(graph_ops.ops_in, stage.functions))
        return bool(stage.seeds or ops & graph_ops.STATEFUL_RANDOM_OPS)

    return [
        stage
        for place, stage in enumerate(stages)
        if stage.kind not in _IDLE_STAGES
        if stage.kind != "Cache" or any(map(is_random, stages[place + 1 :]))
    ]


def _is_narrow_matrix(features: Any) -> bool:
    is_matrix = isinstance(features, np.ndarray) and features.ndim == 2
    return is_matrix and features.dtype.kind in "iuf" and features.shape[1] <= _MAX_SUMMED_COLUMNS


def _add_loose_arrays(table: _Table, found: Sequence[np.ndarray]) -> tuple[int | None, list[str]]:
    """Takes the longest arrays for the examples. Returns their count, and digests of the others."""
    arrays = [each for each in found if not rows.is_permutation(each)]
    if not arrays:
        return None, []
    size = max(map(len, arrays))
    columns = [each for each in arrays if len(each) == size]
    others = [each for each in arrays if len(each) != size]
    rest = [rows.digest_in_any_order([each]) for each in others]
    is_small = sum(each.nbytes for each in columns) <= rows.MAX_BYTES_READ
    if len(others) == 1 and rows.is_selection(others[0], size) and is_small:
        # Every split holds all the rows, and each has the indices of its own.
        columns, size, rest = [each[others[0]] for each in columns], len(others[0]), []
    columns.sort(key=lambda each: -each[:1].size)  # The widest are the features.
    table.add_rows(tuple(rows.within_budget(columns)))
    return size, rest


def _first_batch_if_repeatable(dataset: Any) -> list[str]:
    """It is all that shows of data in a database, or in files whose names the code makes up."""
    if getattr(dataset, "num_batches", None) == 0:
        return []
    readings = []
    for _ in range(2):
        with generators.seeded(0, 0, 0):
            readings.append(python_code.read(dataset[0]).digest())
    return readings[:1] if readings[0] == readings[1] else []


def _describe_cut(stages: Sequence[tf_private.Stage], examples: Examples) -> str:
    """The stages come in order from the last, so a shuffle after a cut in the list is before it."""
    first_cut = next(n for n, each in enumerate(stages) if each.kind in _CUTTING_STAGES)
    seeds = [each.seeds for each in stages[first_cut:] if each.seeds]
    if (0, 0) in seeds:
        return UNSEEDED
    return of_parts(rows.digest_in_order(examples.keys), seeds)


def _digest(columns: Sequence[np.ndarray], rest: Any) -> str:
    return of_parts(rows.digest_of_keys(rows.combined(columns)), rest)


def _count_rows(nest: Any) -> int:
    first = next(each for each in tf.nest.flatten(nest) if each is not None)
    if isinstance(first, tf.SparseTensor):
        return int(first.dense_shape[0])
    return int(first.nrows()) if isinstance(first, tf.RaggedTensor) else len(first)


def _as_arrays(nest: Any) -> Any:
    def as_array(leaf: Any) -> Any:
        if not isinstance(leaf, tf.Tensor):
            return leaf
        if leaf.dtype in (tf.variant, tf.resource):
            return None
        # A view of the tensor's memory, where `numpy()` would copy the data set.
        is_plain = leaf.dtype not in (tf.string, tf.bfloat16)
        return np.atleast_1d(np.asarray(memoryview(leaf) if is_plain else leaf.numpy()))

    return tf.nest.map_structure(as_array, nest)
