"""A data set that can be read by index."""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from controller.data import shuffling
from controller.errors import ConfigError
from controller.support import tf_errors

if TYPE_CHECKING:
    from controller.data.sampling import Sampler

# From positions in the training stream, and a seed, to indices.
Order = Callable[[np.ndarray, int], np.ndarray]

Cells = tuple[list[np.ndarray], list[np.ndarray]]  # The arrays of features, and of labels.

_SEED_STRIDE = 1 << 33  # RunHistory every Experiment.seed, so that each `map` has seeds of its own.
_MAX_COMPARED = 1 << 20
_MAP_PARAMETERS = {
    1: "example, seed",
    2: "features, labels, seed",
    3: "features, labels, weights, seed",
}


class Storage:
    """Where a source's examples are, each under an id."""

    # Whether fetching is a plain gather, and so cheap enough to do inside the training loop.
    is_in_memory = False

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Any:
        raise NotImplementedError

    def describe(self, id_: int) -> str:
        return f"example {id_}"

    def identities(self, ids: np.ndarray) -> Iterable[bytes]:
        """What each example is known by, also once others have been added or removed."""
        return (str(id_).encode() for id_ in ids.tolist())

    def evidence(self, ids: np.ndarray) -> Iterable[bytes]:
        """Cheap to read, and likely to change when these examples do."""
        raise NotImplementedError

    def choose_compared(self, ids: np.ndarray) -> Iterable[np.ndarray]:
        """Returns the ids whose `contents` a fingerprint covers, in parts that fit in memory."""
        return ()

    def contents(self, ids: np.ndarray) -> Any:
        """Returns these examples, or what stands for them, as arrays with a row for each."""
        raise NotImplementedError

    def editable_cells(self, ids: np.ndarray) -> Iterable[Cells]:
        """Returns the features and the labels of these examples, in parts, if that is cheap."""
        return ()

    def inner_sources(self) -> Sequence["Source"]:
        """Returns the sources that this one draws its examples from."""
        return ()

    def class_ids(self, source: "Source") -> dict[str, int]:
        return {name: id_ for id_, name in enumerate(source.class_names or ())}

    def order(self, source: "Source", sampler: "Sampler") -> Order:
        return sampler.order(source)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Source:
    """Examples that the framework shuffles, batches, shards and seeks.

    Attributes:
      labels: The class id of each example, if they have classes.
      class_names: The name of each class id, if they have names.
      locate: Says where an example came from, by its index before any `subset`.
    """

    _storage: Storage
    _size: int
    labels: np.ndarray | None = None
    class_names: Sequence[str] | None = None
    _ids: np.ndarray | None = None  # Of a subset.
    _transforms: tuple[Callable[..., Any], ...] = ()
    locate: Callable[[int], str] | None = None

    def __len__(self) -> int:
        return self._size

    def map(self, function: Callable[..., Any]) -> "Source":
        """Passes each example through `function(features, labels, seed)`, as TensorFlow ops.

        An example that is not a tuple goes to `function(example, seed)`. Give `seed` to stateless
        random ops: it is new each time an example is trained on, and fixed in evaluation.
        """
        return dataclasses.replace(self, _transforms=(*self._transforms, function))

    def subset(self, indices: Any) -> "Source":
        """The examples at `indices`, or where a boolean array is true."""
        chosen = np.arange(self._size)[np.asarray(indices)] if len(indices) else np.arange(0)
        return dataclasses.replace(
            self,
            _size=len(chosen),
            labels=None if self.labels is None else self.labels[chosen],
            _ids=chosen if self._ids is None else self._ids[chosen],
        )


def is_in_memory(source: Source) -> bool:
    return source._storage.is_in_memory and not source._transforms


def storage_of(source: Source) -> Storage:
    return source._storage


def all_ids(source: Source) -> np.ndarray:
    return np.arange(len(source)) if source._ids is None else source._ids


def class_ids(source: Source) -> dict[str, int]:
    return source._storage.class_ids(source)


def digest(source: Source) -> str:
    """Of the size, the labels and a sample of the examples, before any `map`."""
    chosen = np.asarray(spread(range(len(source)), _MAX_COMPARED), np.int64)
    chosen = chosen if source._ids is None else source._ids[chosen]
    labels = np.arange(0) if source.labels is None else spread(source.labels, _MAX_COMPARED)
    state = hashlib.sha256(f"{len(source)}".encode() + labels.astype(np.int64).tobytes())
    for piece in source._storage.evidence(chosen):
        state.update(hashlib.sha256(piece).digest())
    return state.hexdigest()[:16]


def keys(source: Source, indices: np.ndarray) -> np.ndarray:
    """An int64 for each of these examples, which stays its own as the source changes."""
    names = source._storage.identities(indices if source._ids is None else source._ids[indices])
    return np.frombuffer(b"".join(hashlib.sha256(name).digest()[:8] for name in names), np.int64)


def spread(items: Any, at_most: int) -> Any:
    return items[:: max(-(-len(items) // at_most), 1)]


def order_of(source: Source, sampler: "Sampler") -> Order:
    return source._storage.order(source, sampler)


def is_mapped(source: Source) -> bool:
    return bool(source._transforms)


def is_subset(source: Source) -> bool:
    return source._ids is not None


def each_once_an_epoch(source: Source) -> Order:
    return lambda positions, seed: shuffling.shuffled(positions, len(source), seed)


def describe(source: Source, index: int) -> str:
    id_ = int(index if source._ids is None else source._ids[index])
    return (source.locate or source._storage.describe)(id_)


def has_locations(source: Source) -> bool:
    """Whether `describe` tells more than the index does."""
    return is_subset(source) or describe(source, 0) not in ("example 0", "episode 0")


def ids_of(source: Source, indices: tf.Tensor) -> tf.Tensor:
    if source._ids is None:
        return indices
    return in_python(source._ids.__getitem__, [indices], tf.int64, indices.shape)


def gather(source: Source, ids: tf.Tensor) -> Any:
    """The examples of a source that `is_in_memory`, which draw on no seed."""
    return source._storage.fetch(ids, None)


def read(source: Source, indices: tf.Tensor, seeds: tf.Tensor) -> Any:
    """Returns the batch of these examples. `seeds` has a stateless seed for each: [n, 2].

    Run eagerly, it is slow, but names the example that cannot be read.
    """
    with tf.device("cpu:0"):
        batch = source._storage.fetch(ids_of(source, indices), seeds)
        if not source._transforms:
            return batch
        transform = _traced_transform(source, batch)
        if tf.executing_eagerly():
            return _transform_one_by_one(source, transform, indices, batch, seeds)
        return _transform_each(transform, batch, seeds)


def trace_maps(source: Source) -> Any:
    """Returns the concrete function that applies all of a source's maps to one example."""
    specs = tf.TensorSpec([1], tf.int64), tf.TensorSpec([1, 2], tf.int64)
    fetch = tf.function(
        lambda *ids_and_seeds: source._storage.fetch(*ids_and_seeds), autograph=False
    )
    return _traced_transform(source, fetch.get_concrete_function(*specs).structured_outputs)


def in_python(
    function: Callable[..., np.ndarray], inputs: list[tf.Tensor], dtype: tf.DType, shape: Any
) -> tf.Tensor:
    """Calls NumPy code from a graph. Eagerly, its exceptions arrive unwrapped."""
    if tf.executing_eagerly():
        return tf.constant(function(*(each.numpy() for each in inputs)), dtype)
    return tf.ensure_shape(tf.numpy_function(function, inputs, dtype, stateful=False), shape)


def _traced_transform(source: Source, batch: Any) -> Any:
    def apply(example: Any, seed: tf.Tensor) -> Any:
        for number, function in enumerate(source._transforms, 1):
            arguments = example if isinstance(example, tuple) else (example,)
            own_seed = seed + tf.constant([number * _SEED_STRIDE, 0], tf.int64)
            try:
                example = function(*arguments, own_seed)
            except TypeError:
                _require_takes(function, len(arguments))
                raise
        return tf.nest.map_structure(tf.convert_to_tensor, example)

    spec = tf.nest.map_structure(lambda rows: tf.TensorSpec(rows.shape[1:], rows.dtype), batch)
    return tf.function(apply).get_concrete_function(spec, tf.TensorSpec([2], tf.int64))


@tf.autograph.experimental.do_not_convert
def _require_takes(function: Callable[..., Any], parts: int) -> None:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(parts + 1))
    except TypeError as error:
        wanted = _MAP_PARAMETERS.get(parts, "*example, seed")
        raise ConfigError(
            f"The function given to this source's map must take ({wanted}): {error}."
        ) from error


def _transform_each(transform: Any, batch: Any, seeds: tf.Tensor) -> Any:
    """In one op, which takes half as long as the loop that `tf.map_fn` makes."""
    leaves = tf.nest.flatten(transform.structured_outputs)
    stacked = tf.raw_ops.MapDefun(
        arguments=[*tf.nest.flatten(batch), seeds],
        captured_inputs=transform.captured_inputs,
        output_types=[leaf.dtype for leaf in leaves],
        output_shapes=[leaf.shape for leaf in leaves],
        f=transform,
    )
    return tf.nest.pack_sequence_as(transform.structured_outputs, stacked)


def _transform_one_by_one(
    source: Source, transform: Any, indices: tf.Tensor, batch: Any, seeds: tf.Tensor
) -> Any:
    examples = []
    for row, index in enumerate(indices.numpy()):
        example = tf.nest.map_structure(functools.partial(tf.gather, indices=row), batch)
        try:
            examples.append(transform(example, seeds[row]))
        except tf.errors.InvalidArgumentError as error:
            cause = tf_errors.cause_in_map(error)
            raise ConfigError(f"Cannot read {describe(source, index)}: {cause}") from error
        shapes = [
            [leaf.shape for leaf in tf.nest.flatten(each)] for each in (examples[0], examples[-1])
        ]
        if shapes[0] != shapes[1]:
            raise ConfigError(
                f"A batch needs examples of one shape, but {describe(source, index)} has "
                f"{shapes[1]} where another has {shapes[0]}. Resize or pad them in `map`."
            )
    return tf.nest.map_structure(lambda *rows: tf.stack(rows), *examples)
