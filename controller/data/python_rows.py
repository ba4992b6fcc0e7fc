"""A storage whose examples Python code reads as arrays, which may differ in shape.

A batch cannot hold arrays of several shapes. Such arrays travel in it as serialized tensors, and
the source's first map parses them, so that the user's own map can pad or resize each one.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from controller.data.source import Cells, Ids, Source, Storage, as_array, evenly_spaced
from controller.types import Batch, Nest

_BYTES_COMPARED_AT_ONCE = 16 << 20
_MAX_ROWS_COMPARED_AT_ONCE = 1 << 16


class PythonRows(Storage):
    """Turns what a subclass's `read` returns into batches, and into fingerprints.

    Args:
      specs: A nest with a `tf.TensorSpec` for each array of one example.
      row_bytes: About how large an example is.
      max_compared: The most examples that a fingerprint reads.
    """

    def __init__(self, specs: Nest, *, row_bytes: int, max_compared: int) -> None:
        self._specs = specs
        self._leaves: list[tf.TensorSpec] = tf.nest.flatten(specs)
        self._row_bytes = max(row_bytes, 1)
        self._max_compared = max_compared

    def read(self, ids: np.ndarray, seeds: np.ndarray) -> list[np.ndarray]:
        """Returns an array for each leaf of the specs, as `packed` makes them."""
        raise NotImplementedError

    def as_source(self, size: int, labels: np.ndarray | None) -> Source:
        source = Source(self, size, labels=labels)
        if all(leaf.shape.is_fully_defined() for leaf in self._leaves):
            return source
        leaves = self._leaves
        specs = self._specs

        @tf.autograph.experimental.do_not_convert
        def parse(*example_and_seed: Nest) -> Nest:
            cells = tf.nest.flatten(example_and_seed[:-1])
            return tf.nest.pack_sequence_as(specs, list(map(_parsed, cells, leaves)))

        return source.map(parse)

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Batch:
        specs = [packed_spec(leaf) for leaf in self._leaves]
        if tf.executing_eagerly():  # Exceptions then arrive unwrapped.
            arrays = self.read(ids.numpy(), seeds.numpy())
        else:
            dtypes = [spec.dtype for spec in specs]
            arrays = tf.numpy_function(self.read, [ids, seeds], dtypes, stateful=False)
        tensors = [
            tf.ensure_shape(tf.convert_to_tensor(array, spec.dtype), [*ids.shape, *spec.shape])
            for array, spec in zip(arrays, specs, strict=True)
        ]
        return tf.nest.pack_sequence_as(self._specs, tensors)

    def choose_compared(self, ids: Ids) -> Iterable[np.ndarray]:
        return self._in_parts(evenly_spaced(ids, self._max_compared)) if self._max_compared else ()

    def contents(self, ids: np.ndarray) -> Nest:
        return tf.nest.pack_sequence_as(self._specs, self._read_to_compare(ids))

    def editable_cells(self, ids: Ids) -> Iterator[Cells]:
        if len(ids) > self._max_compared:
            return
        for part in self._in_parts(ids):
            example = self.contents(part)
            features, *labels = example if isinstance(example, tuple) else (example,)
            yield tf.nest.flatten(features), tf.nest.flatten(labels)

    def _read_to_compare(self, ids: np.ndarray) -> list[np.ndarray]:
        """Reads all with one seed, so that an example is the same wherever it stands."""
        return self.read(ids, np.zeros((len(ids), 2), np.int64))

    def _in_parts(self, ids: Ids) -> Iterator[np.ndarray]:
        count = min(_BYTES_COMPARED_AT_ONCE // self._row_bytes + 1, _MAX_ROWS_COMPARED_AT_ONCE)
        return (as_array(ids[start : start + count]) for start in range(0, len(ids), count))


def packed_spec(spec: tf.TensorSpec) -> tf.TensorSpec:
    """Returns what stands for one example's array in a batch."""
    return spec if spec.shape.is_fully_defined() else tf.TensorSpec([], tf.string)


def packed(cells: Sequence[np.ndarray], spec: tf.TensorSpec) -> np.ndarray:
    """Returns one array with a row for each cell. The cells must fit `spec`, and text be bytes."""
    if not spec.shape.is_fully_defined():
        protos = (tf.make_tensor_proto(cell, spec.dtype) for cell in cells)
        return np.array([proto.SerializeToString() for proto in protos], object)
    if not cells:  # A mix may ask for none.
        return np.empty((0, *spec.shape), spec.dtype.as_numpy_dtype)
    return np.stack(cells)


def _parsed(cell: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    if spec.shape.is_fully_defined():
        return cell
    return tf.ensure_shape(tf.io.parse_tensor(cell, spec.dtype), spec.shape)
