"""A data set that can be read by index.

A `Storage` holds examples, each under an id. A `Source` is a view of one: it has a subset of those
ids, numbered by index from 0, and the maps to apply. Users see only the methods of `Source`. What
the framework needs of a source is in the functions below it.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from controller.data import maps, shuffling
from controller.types import Batch, ConcreteFunction, Nest

if TYPE_CHECKING:
    from controller.data.sampling import Sampler

# An order takes positions in the training stream and a seed, and returns a source's indices.
Order = Callable[[np.ndarray, int], np.ndarray]
# The arrays of some examples' features, and the arrays of their labels.
Cells = tuple[list[np.ndarray], list[np.ndarray]]
# The ids of a whole storage are a range, which takes no memory.
Ids = np.ndarray | range

_MAX_EXAMPLES_DIGESTED = 1 << 20


class Storage:
    """Holds a source's examples, each under an id. A subclass needs `fetch` and `evidence`.

    Attributes:
      is_in_memory: Whether fetching is a plain gather, and so is cheap enough to do inside the
        training loop.
      draws_globally: Whether fetching seeds the generators that all threads share, and so must
        not happen while other Python code runs.
      inexact: What a restart would lose, if anything.
    """

    is_in_memory = False
    draws_globally = False
    inexact: str | None = None

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Batch:
        """Returns the batch of these examples, given a stateless seed for each. It is traced."""
        raise NotImplementedError

    def describe(self, id_: int) -> str:
        """Names an example in a message."""
        return f"example {id_}"

    def identities(self, ids: np.ndarray) -> Iterable[bytes]:
        """Returns what each example is known by, even after others are added or removed."""
        return (str(id_).encode() for id_ in ids.tolist())

    def evidence(self, ids: np.ndarray) -> Iterable[bytes]:
        """Returns bytes that are cheap to read, and likely to change when these examples do."""
        raise NotImplementedError

    def checksum(self, ids: Ids) -> bytes:
        """Returns bytes that change when any of these examples does, if that is cheap."""
        return b""

    def choose_compared(self, ids: Ids) -> Iterable[np.ndarray]:
        """Returns the ids whose `contents` a fingerprint covers, in parts that fit in memory."""
        return ()

    def contents(self, ids: np.ndarray) -> Nest:
        """Returns these examples, or what stands for them, as arrays with a row for each."""
        raise NotImplementedError

    def editable_cells(self, ids: Ids) -> Iterable[Cells]:
        """Returns the features and the labels of these examples, in parts, if that is cheap."""
        return ()

    def inner_sources(self) -> Sequence["Source"]:
        """Returns the sources that this one draws its examples from."""
        return ()

    def class_ids(self, source: "Source") -> dict[str, int]:
        """Returns the id of each class that has a name, by that name."""
        return {name: id_ for id_, name in enumerate(source.class_names or ())}

    def order(self, source: "Source", sampler: "Sampler") -> Order:
        """Returns the order in which training sees the source."""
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
    _ids: np.ndarray | None = None  # Only a subset has them. Otherwise an index is its own id.
    _transforms: tuple[maps.MapFunction, ...] = ()
    locate: Callable[[int], str] | None = None

    def __len__(self) -> int:
        return self._size

    def map(self, function: maps.MapFunction) -> "Source":
        """Passes each example through `function(features, labels, seed)`, as TensorFlow ops.

        An example that is not a tuple goes to `function(example, seed)`. Give `seed` to stateless
        random ops: it is new each time an example is trained on, and fixed in evaluation.
        """
        return dataclasses.replace(self, _transforms=(*self._transforms, function))

    def subset(self, indices: Sequence[int] | np.ndarray) -> "Source":
        """Returns a source of the examples at `indices`, or where a boolean array is true."""
        chosen = np.arange(self._size)[np.asarray(indices)] if len(indices) else np.arange(0)
        return dataclasses.replace(
            self,
            _size=len(chosen),
            labels=None if self.labels is None else self.labels[chosen],
            _ids=_ids_at(self, chosen),
        )


def storage_of(source: Source) -> Storage:
    return source._storage


def is_in_memory(source: Source) -> bool:
    """Returns whether reading the source is a plain gather, with no file and no map."""
    return source._storage.is_in_memory and not source._transforms


def is_mapped(source: Source) -> bool:
    """Returns whether `Source.map` has given the source any function to apply."""
    return bool(source._transforms)


def is_subset(source: Source) -> bool:
    return source._ids is not None


def storages_behind(source: Source) -> Iterator[Storage]:
    """Yields the source's storage, and those of all the sources that it draws from."""
    yield source._storage
    for inner in source._storage.inner_sources():
        yield from storages_behind(inner)


def all_ids(source: Source) -> Ids:
    """Returns the storage's id for each of the source's examples."""
    return range(len(source)) if source._ids is None else source._ids


def class_ids(source: Source) -> dict[str, int]:
    """Returns the id of each class that has a name, by that name."""
    return source._storage.class_ids(source)


def order_of(source: Source, sampler: "Sampler") -> Order:
    """Returns the order in which training sees the source."""
    return source._storage.order(source, sampler)


def each_once_an_epoch(source: Source) -> Order:
    """Returns the order that takes every example once an epoch, in a new shuffle each time."""
    return lambda positions, seed: shuffling.shuffled(positions, len(source), seed)


def describe(source: Source, index: int) -> str:
    """Names the example at `index` in a message."""
    locate = source.locate or source._storage.describe
    return locate(int(_ids_at(source, index)))


def has_locations(source: Source) -> bool:
    """Returns whether `describe` tells more than the index does."""
    return is_subset(source) or describe(source, 0) not in ("example 0", "episode 0")


def digest(source: Source) -> str:
    """Returns a digest of the size, the labels and a sample of the examples, before any `map`."""
    indices = evenly_spaced(range(len(source)), _MAX_EXAMPLES_DIGESTED).astype(np.int64)
    labels = np.arange(0) if source.labels is None else source.labels
    labels = evenly_spaced(labels, _MAX_EXAMPLES_DIGESTED)
    state = hashlib.sha256(f"{len(source)}".encode() + labels.astype(np.int64).tobytes())
    for evidence in source._storage.evidence(_ids_at(source, indices)):
        state.update(hashlib.sha256(evidence).digest())
    state.update(source._storage.checksum(all_ids(source)))
    return state.hexdigest()[:16]


def keys(source: Source, indices: np.ndarray) -> np.ndarray:
    """Returns an int64 for each of these examples, which stays its own as the source changes."""
    identities = source._storage.identities(_ids_at(source, indices))
    hashes = (hashlib.sha256(identity).digest()[:8] for identity in identities)
    return np.frombuffer(b"".join(hashes), np.int64)


def evenly_spaced(items: Ids, at_most: int) -> np.ndarray:
    """Returns up to `at_most` of the items, at equal intervals from the first."""
    stride = -(-len(items) // at_most)  # The division rounds up.
    return as_array(items[:: max(stride, 1)])


def as_array(ids: Ids) -> np.ndarray:
    return np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) else np.asarray(ids)


def ids_of(source: Source, indices: tf.Tensor) -> tf.Tensor:
    """Returns the storage's ids for a tensor of the source's indices."""
    if source._ids is None:
        return indices
    return in_python(source._ids.__getitem__, [indices], tf.int64, indices.shape)


def gather(source: Source, ids: tf.Tensor) -> Batch:
    """Returns examples of a source that `is_in_memory`, and that therefore needs no seeds."""
    return source._storage.fetch(ids, None)


def read(source: Source, indices: tf.Tensor, seeds: tf.Tensor) -> Batch:
    """Returns the batch of these examples. `seeds` has a stateless seed for each: [n, 2].

    Run eagerly, it is slow, but names the example that cannot be read.
    """
    with tf.device("cpu:0"):
        batch = source._storage.fetch(ids_of(source, indices), seeds)
        if not source._transforms:
            return batch
        transform = maps.drawing_from_the_seed(maps.trace(source._transforms, batch))
        if tf.executing_eagerly():
            return maps.apply_eagerly(
                transform,
                batch,
                seeds,
                indices=indices,
                describe=functools.partial(describe, source),
            )
        return maps.apply_in_graph(transform, batch, seeds)


def trace_maps(source: Source) -> ConcreteFunction:
    """Returns the concrete function that applies all of a source's maps to one example."""
    fetch = tf.function(lambda ids, seeds: source._storage.fetch(ids, seeds), autograph=False)
    traced_fetch = fetch.get_concrete_function(
        tf.TensorSpec([1], tf.int64), tf.TensorSpec([1, 2], tf.int64)
    )
    return maps.trace(source._transforms, traced_fetch.structured_outputs)


def in_python(
    function: Callable[..., np.ndarray],
    inputs: list[tf.Tensor],
    dtype: tf.DType,
    shape: tf.TensorShape | Sequence[int | None],
) -> tf.Tensor:
    """Calls NumPy code from a graph. Eagerly, its exceptions arrive unwrapped."""
    if tf.executing_eagerly():
        return tf.constant(function(*(tensor.numpy() for tensor in inputs)), dtype)
    return tf.ensure_shape(tf.numpy_function(function, inputs, dtype, stateful=False), shape)


def _ids_at(source: Source, indices: Any) -> Any:
    """Returns the storage's id for one index, or its ids for an array of them."""
    return indices if source._ids is None else source._ids[indices]
