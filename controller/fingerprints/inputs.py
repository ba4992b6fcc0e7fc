"""Finds the examples behind a source, a tf.data pipeline or a PyDataset, and fingerprints them.

It looks at what the input is made of, and does not run it. So random augmentation and shuffles do
not change the fingerprint, and a pipeline that is slow or endless costs nothing.
"""

import dataclasses
import inspect
import itertools
import weakref
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import graphs as graph_ops
from controller.compat import tf_data_private
from controller.data import rows
from controller.data import source as sources
from controller.data.source import Source
from controller.fingerprints import graphs, held_data, python_code
from controller.fingerprints.data import DataFingerprint
from controller.fingerprints.digests import of_parts
from controller.support import generators
from controller.types import Nest, PyDataset

UNSEEDED = "a shuffle with no seed"

_SAMPLE_SIZE = 16
_MAX_NAMED_COLUMNS = 1000
_MAX_SUMMED_COLUMNS = 256
_IDLE_STAGES = ("AssertCardinality", "Name", "Options", "Prefetch")
_CUTTING_STAGES = ("Shard", "Skip", "Take")
_FILTERING_STAGES = ("Filter", "TakeWhile")

_of_generators: "weakref.WeakKeyDictionary[object, Examples]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Cut:
    """How a pipeline takes a part of a pool of examples.

    Attributes:
      pool: A digest of the pool.
      skips: Whether it has a `skip`, as one side of a split has.
      is_reshuffled: Whether a shuffle gives it other examples in each pass.
      is_drawn: Whether a filter draws its examples at random.
      fixed_part: A digest of the stages that set examples aside whatever is drawn.
    """

    pool: str
    skips: bool
    is_reshuffled: bool
    is_drawn: bool
    fixed_part: str


@dataclasses.dataclass(frozen=True)
class Examples:
    """A split's fingerprint, and a key for the features of each example that was found.

    Attributes:
      cut: For a pipeline that takes, skips or draws a part of its examples.
      uses: Identifies the objects that a generator or a PyDataset reads, as `Reading.uses` does.
      variables: Those that its code reads, such as the weights of a model that labels it.
    """

    fingerprint: DataFingerprint
    keys: np.ndarray
    cut: Cut | None = None
    uses: Set[Hashable] = frozenset()
    variables: Sequence[tf.Variable] = ()


@dataclasses.dataclass
class _Table:
    """Gathers the keys of each column's rows. A column is a feature, or else a label or a weight.

    Attributes:
      features, labels: The keys of each such column, by its name or its place.
      magnitudes, orders: What `rows.magnitudes` and `rows.order_of` give for each column.
      column_sums: For features that are one matrix, the sum of the magnitudes in each column.
      has_names: Whether the features are a flat dict.
    """

    features: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    labels: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    magnitudes: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    orders: dict[str, str | None] = dataclasses.field(default_factory=dict)
    column_sums: np.ndarray | None = None
    has_names: bool = False

    def add_rows(self, example: Nest) -> None:
        """Adds the rows of (features, labels, ...), or of features alone."""
        features, *labels = example if isinstance(example, tuple) else (example,)
        columns = tf.nest.flatten(features)
        self.has_names = _is_flat_dict(features)
        names = sorted(features) if self.has_names else range(len(columns))
        for name, column in zip(names, columns, strict=True):
            self._add_column(self.features, str(name), column)
        for place, column in enumerate(tf.nest.flatten(labels)):
            self._add_column(self.labels, f"label {place}", column)
        if _is_narrow_matrix(features):
            sums = np.asarray(np.nansum(np.abs(features), axis=0, dtype=np.float64))
            self.column_sums = sums if self.column_sums is None else self.column_sums + sums

    def add_loose_arrays(self, found: Sequence[np.ndarray]) -> tuple[int | None, list[str]]:
        """Adds the longest of some arrays that code holds, which are taken for the examples.

        Returns the number of examples, and digests of the other arrays.
        """
        arrays = [array for array in found if not rows.is_permutation(array)]
        if not arrays:
            return None, []
        size = max(map(len, arrays))
        columns = [array for array in arrays if len(array) == size]
        others = [array for array in arrays if len(array) != size]
        rest = [rows.digest_in_any_order([array]) for array in others]
        is_small = sum(column.nbytes for column in columns) <= rows.MAX_BYTES_READ
        if len(others) == 1 and rows.is_selection(others[0], size) and is_small:
            # Every split holds all the rows, and each has the indices of its own.
            indices = others[0]
            columns = [column[indices] for column in columns]
            size = len(indices)
            rest = []
        columns.sort(key=lambda column: -column[:1].size)  # The widest are the features.
        self.add_rows(tuple(rows.within_budget(columns)))
        return size, rest

    def count_rows(self) -> int:
        return len(next(iter(self.features.values()), ()))

    def finish(self, *, size: int | None, rest: list[str], preparation: object) -> Examples:
        """Returns the fingerprint of the rows that were added.

        Args:
          rest: Digests of whatever data is in no column.
          preparation: Stands for the code between the examples and the model, by its `repr`.
        """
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
            magnitudes=list(itertools.chain.from_iterable(self.magnitudes.values())),
            sample=as_text(np.sort(features)[:_SAMPLE_SIZE]),
            columns={name: rows.digest_in_order(keys) for name, keys in named.items()},
            column_sums=[] if self.column_sums is None else self.column_sums.tolist(),
            preparation=of_parts(preparation),
        )
        return Examples(fingerprint, keys=features)

    def _add_column(
        self, keys: dict[str, np.ndarray], name: str, column: rows.Column | None
    ) -> None:
        if column is None:
            return
        earlier = keys.get(name, np.zeros(0, np.uint64))
        keys[name] = np.concatenate([earlier, rows.keys_of(column)])
        if name not in self.orders:
            self.orders[name] = rows.order_of(column)
        if sums := rows.magnitudes(column):
            self.magnitudes[name] = np.add(self.magnitudes.get(name, 0), sums).tolist()


def as_text(keys: np.ndarray) -> list[str]:
    """Returns the keys of some examples in hexadecimal, for JSON."""
    return [f"{key:016x}" for key in keys.tolist()]


def from_text(keys: Sequence[str]) -> np.ndarray:
    """Returns the keys that `as_text` was given."""
    return np.array([int(key, 16) for key in keys], np.uint64)


def of_source(source: Source) -> Examples:
    """Fingerprints a source, with its maps and the sources that it draws from."""
    table = _Table()
    storage = sources.storage_of(source)
    for ids in storage.choose_compared(sources.all_ids(source)):
        table.add_rows(storage.contents(ids))
    rest = [sources.digest(source)] if table.count_rows() < len(source) else []
    inner_examples = [of_source(inner) for inner in storage.inner_sources()]
    parts = [inner.fingerprint for inner in inner_examples]
    rest += [part.examples for part in parts]
    preparation = [part.preparation for part in parts]
    variables = [variable for inner in inner_examples for variable in inner.variables]
    if sources.is_mapped(source):
        maps = sources.trace_maps(source)
        computation = graphs.describe(maps, {})
        shapes = [tensor.shape.as_list() for tensor in maps.inputs if tensor.shape.rank]
        preparation += [repr(shapes), computation.whole]
        variables += computation.variables
    examples = table.finish(size=len(source), rest=rest, preparation=preparation)
    return dataclasses.replace(examples, variables=variables)


def of_pipeline(dataset: tf.data.Dataset, *, is_for_training: bool) -> Examples:
    """Fingerprints a tf.data pipeline from its stages.

    Args:
      is_for_training: If not, the batch size counts only where it decides which examples are
        dropped.
    """
    stages = _without_idle(tf_data_private.describe_stages(dataset))
    computations = [
        [graphs.describe(function, {}) for function in stage.functions] for stage in stages
    ]
    table = _Table()
    size, rest = _add_data_of_stages(table, stages, list(itertools.chain(*computations)))
    preparation = [
        _describe_stage(stage, own, is_for_training=is_for_training)
        for stage, own in zip(stages, computations, strict=True)
    ]
    examples = table.finish(size=size, rest=rest, preparation=preparation)

    cuts = [(stage.kind, stage.settings) for stage in stages if stage.kind in _CUTTING_STAGES]
    filters = [
        description
        for stage, description in zip(stages, preparation, strict=True)
        if stage.kind in _FILTERING_STAGES
    ]
    fingerprint = dataclasses.replace(
        examples.fingerprint,
        shuffle_seeds=_shuffle_seeds(stages),
        part=of_parts(cuts, filters) if cuts or filters else None,
        cut=_describe_order_at_cut(stages, examples) if cuts else None,
    )
    is_drawn = any(stage.kind == "Filter" and _is_random(stage) for stage in stages)
    variables = [variable for each in itertools.chain(*computations) for variable in each.variables]
    if not (cuts or is_drawn):
        return Examples(fingerprint, examples.keys, variables=variables)
    cut = Cut(
        pool=of_parts(fingerprint.examples, preparation[-1]),
        skips=any(stage.kind == "Skip" for stage in stages),
        is_reshuffled=bool(cuts) and _reshuffles_before_cut(stages),
        is_drawn=is_drawn,
        fixed_part=_describe_fixed_part(stages, preparation),
    )
    return Examples(fingerprint, examples.keys, cut, variables=variables)


def of_python(dataset: Any) -> Examples:
    """Fingerprints a PyDataset, a Sequence or a generator, from its code and the data it holds."""
    if inspect.isgenerator(dataset):
        if dataset not in _of_generators:  # It cannot be looked at again once it has run.
            _of_generators[dataset] = _of_reading(python_code.read(dataset, reads_files=True))
        return _of_generators[dataset]
    # Another kind of iterator, such as `zip`, takes no weak reference, and so is read every time.
    reading = python_code.read(dataset, reads_files=True)
    if hasattr(dataset, "__getitem__") and not reading.arrays:
        return _of_reading(reading, first_batch=_first_batch_if_repeatable(dataset))
    return _of_reading(reading)


def _without_idle(stages: Sequence[tf_data_private.Stage]) -> list[tf_data_private.Stage]:
    """Leaves out the stages that change only the speed. A cache also freezes random draws."""
    kept = []
    for place, stage in enumerate(stages):
        is_idle_cache = stage.kind == "Cache" and not any(map(_is_random, stages[place + 1 :]))
        if stage.kind not in _IDLE_STAGES and not is_idle_cache:
            kept.append(stage)
    return kept


def _is_random(stage: tf_data_private.Stage) -> bool:
    ops = set().union(*map(graph_ops.ops_in, stage.functions))
    return bool(stage.seeds or ops & graph_ops.STATEFUL_RANDOM_OPS)


def _add_data_of_stages(
    table: _Table,
    stages: Sequence[tf_data_private.Stage],
    computations: Sequence[graphs.Computation],
) -> tuple[int | None, list[str]]:
    """Adds a pipeline's examples to `table`. Returns their number, and digests of other data."""
    sliced = [_as_arrays(stage.slices) for stage in stages if stage.slices is not None]
    size = max(map(_count_rows, sliced), default=None)
    longest = [nest for nest in sliced if _count_rows(nest) == size]
    others = [nest for nest in sliced if _count_rows(nest) != size]
    others += [_as_arrays(stage.constants) for stage in stages]
    readings = [reading for computation in computations for reading in computation.readings]
    folders = [folder for computation in computations for folder in computation.folders]
    arrays = [array for reading in readings for array in reading.arrays]

    other_columns = [column for column in tf.nest.flatten(others) if column is not None]
    rest = [rows.digest_of_keys(rows.keys_of(column)) for column in other_columns]
    rest += [held_data.describe_folder(stage.path) for stage in stages if stage.path]
    rest += held_data.describe_named_files(folders, [*tf.nest.flatten(sliced), *arrays])
    rest += _describe_inner_pipelines(readings)

    if longest:  # Those that are zipped are one table.
        table.add_rows(longest[0] if len(longest) == 1 else tuple(longest))
        return size, rest + [rows.digest_in_any_order([array]) for array in arrays]
    # A generator yields the examples, or a map looks them up by their indices.
    if not arrays:
        arrays = [array for computation in computations for array in computation.captured_arrays]
    size, of_other_arrays = table.add_loose_arrays(arrays)
    return size, rest + of_other_arrays


def _describe_stage(
    stage: tf_data_private.Stage,
    computations: Sequence[graphs.Computation],
    *,
    is_for_training: bool,
) -> tuple[str, dict[str, object], list[str]]:
    """Returns a stage's kind, its settings, and a digest of each of its functions."""
    settings = dict(stage.settings)
    if not is_for_training and not settings.get("drop_remainder"):
        settings.pop("batch_size", None)
    return stage.kind, settings, [computation.whole for computation in computations]


def _shuffle_seeds(stages: Sequence[tf_data_private.Stage]) -> list[int]:
    """Returns each shuffle's own seed, or -1 for one that has none."""
    return [stage.seeds[1] if any(stage.seeds) else -1 for stage in stages if stage.seeds]


def _describe_order_at_cut(stages: Sequence[tf_data_private.Stage], examples: Examples) -> str:
    """Returns a digest of the order from which a pipeline takes its part, or UNSEEDED."""
    # The stages come in order from the last, so a shuffle after a cut in the list is before it.
    last_cut = next(place for place, stage in enumerate(stages) if stage.kind in _CUTTING_STAGES)
    seeds = [stage.seeds for stage in stages[last_cut:] if stage.seeds]
    if (0, 0) in seeds:
        return UNSEEDED
    return of_parts(rows.digest_in_order(examples.keys), seeds)


def _describe_fixed_part(
    stages: Sequence[tf_data_private.Stage], descriptions: Sequence[object]
) -> str:
    """Returns a digest of the filters that draw nothing, and of the cuts that no draw moves."""
    fixed = []
    follows_a_draw = False
    for stage, description in reversed(list(zip(stages, descriptions, strict=True))):
        if stage.kind == "Filter" and _is_random(stage):
            follows_a_draw = True
        elif stage.kind == "Cache":  # It freezes the draws before it.
            follows_a_draw = False
        elif stage.kind == "Filter" or (stage.kind in ("Shard", "Skip") and not follows_a_draw):
            fixed.append(description)
    return of_parts(fixed)


def _reshuffles_before_cut(stages: Sequence[tf_data_private.Stage]) -> bool:
    """Returns whether a `take` or a `skip` meets a new order in each pass."""
    is_cut = False
    for stage in stages:  # They come in order from the last.
        if stage.kind == "Cache":  # It freezes the order of any shuffle before it.
            is_cut = False
        is_cut |= stage.kind in ("Take", "Skip")
        if is_cut and stage.settings.get("reshuffle_each_iteration"):
            return True
    return False


def _of_reading(reading: python_code.Reading, first_batch: str | None = None) -> Examples:
    """Fingerprints what Python code holds. `first_batch` is a digest, for code that holds none."""
    table = _Table()
    size, of_other_arrays = table.add_loose_arrays(reading.arrays)
    rest = [] if first_batch is None else [first_batch]
    rest += of_other_arrays
    rest += _describe_folders(reading, reading.arrays)
    rest += _describe_inner_pipelines([reading])
    examples = table.finish(size=size, rest=rest, preparation=reading.text)
    return dataclasses.replace(examples, uses=reading.uses, variables=reading.variables)


def _describe_folders(reading: python_code.Reading, columns: Sequence[rows.Column]) -> list[str]:
    """Returns digests of what some code reads from the folders that it names."""
    found = held_data.describe_spelt_files(reading.texts, reading.called)
    for folder in dict.fromkeys(reading.folders):
        named = held_data.describe_named_files([folder], columns)
        found += named or [held_data.describe_data_folder(folder, reading.called)]
    return found


def _describe_inner_pipelines(readings: Sequence[python_code.Reading]) -> list[str]:
    """Returns a digest of each pipeline that Python code reads from."""
    pipelines = [pipeline for reading in readings for pipeline in reading.pipelines]
    found = [of_pipeline(pipeline, is_for_training=True).fingerprint for pipeline in pipelines]
    return [of_parts(fingerprint.examples, fingerprint.preparation) for fingerprint in found]


def _first_batch_if_repeatable(dataset: PyDataset) -> str | None:
    """Returns a digest of the first batch, if reading it twice gives the same one.

    It is all that shows of data in a database, or in files whose names the code makes up.
    """
    if getattr(dataset, "num_batches", None) == 0:
        return None

    def digest_first_batch() -> str:
        with generators.seeded(0, 0, 0):
            return python_code.read(dataset[0]).digest()

    digest = digest_first_batch()
    return digest if digest_first_batch() == digest else None


def _is_flat_dict(features: Nest) -> bool:
    return isinstance(features, Mapping) and not any(map(tf.nest.is_nested, features.values()))


def _is_narrow_matrix(features: Nest) -> bool:
    is_matrix = isinstance(features, np.ndarray) and features.ndim == 2
    return is_matrix and features.dtype.kind in "iuf" and features.shape[1] <= _MAX_SUMMED_COLUMNS


def _digest(columns: Sequence[np.ndarray], rest: object) -> str:
    """Returns a digest of these columns of keys, in any order of their rows, and of `rest`."""
    return of_parts(rows.digest_of_keys(rows.combined(columns)), rest)


def _count_rows(nest: Nest) -> int:
    first = next(leaf for leaf in tf.nest.flatten(nest) if leaf is not None)
    if isinstance(first, tf.SparseTensor):
        return int(first.dense_shape[0])
    return int(first.nrows()) if isinstance(first, tf.RaggedTensor) else len(first)


def _as_arrays(nest: Nest) -> Nest:
    """Returns the nest with an array for each dense tensor, and None for each opaque one."""

    def as_array(leaf: object) -> object:
        if not isinstance(leaf, tf.Tensor):
            return leaf
        if leaf.dtype in (tf.variant, tf.resource):
            return None
        # This makes a view of the tensor's memory, where `numpy()` would copy the data set.
        is_plain = leaf.dtype not in (tf.string, tf.bfloat16)
        return np.atleast_1d(np.asarray(memoryview(leaf) if is_plain else leaf.numpy()))

    return tf.nest.map_structure(as_array, nest)
