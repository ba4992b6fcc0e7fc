"""Numbers a pipeline's random draws, so that those which agreed go on agreeing and no others do.

People give two ops or two layers one seed in order to flip an image and its mask alike. Every
stage gets the same key for its nth element, so such draws only need the same number.
"""

import collections
import hashlib
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from controller.compat import tf_private
from controller.support.generators import MAX_TYPED_SEED


class DrawNumbers:
    """Gives out the numbers for one pipeline. They are the same in each launch.

    Attributes:
      lasting_key: The key of the draws that all passes share. It is an integer.
      caches: The caches of such draws that have been made so far, by their identities.
      keepers: The Python code that keeps each generator's own seed, by the generator's id.
      seeds_of_ops: The seeds that the ops so far were given.
      is_for_training: Whether the pipeline is the one that is trained on.
    """

    def __init__(self, *, lasting_key: int = 0, is_for_training: bool = False) -> None:
        self.lasting_key = lasting_key
        self.caches: dict[bytes, tf.data.Dataset] = {}
        self.keepers: dict[int, object] = {}
        self.is_for_training = is_for_training
        self.seeds_of_ops: set[Hashable] = set()
        self._uses: collections.Counter[Hashable] = collections.Counter()
        self._ranks: dict[Hashable, int] = {}
        self._twins: dict[Hashable, list[Any]] = {}

    def independent(self) -> int:
        """Returns a number that no other draw has."""
        return self._number("independent", source=None)

    def of_op(self, op: tf.Operation) -> int:
        """Returns the number of a stateful random op's draw."""
        if not _was_given_a_seed(op):
            return self.independent()
        name = self._name_of_seed(op.get_attr("seed2"))
        self.seeds_of_ops.add(name)
        return self._number(name, source=op)

    def of_keras_seed(self, handle: tf.Tensor, dtype: tf.DType) -> int:
        """Returns the number of a draw from a Keras 3 SeedGenerator, given its variable."""
        seed, _ = _read(handle, dtype)
        return self._number(self._name_of_seed(seed), source=id(handle))

    def of_generator(self, handle: tf.Tensor) -> int:
        """Returns the number of a draw from a `tf.random.Generator`, given its variable."""
        if tf.is_symbolic_tensor(handle):
            return self.independent()
        return self.of_state(_read(handle, tf.int64), source=id(handle))

    def of_stage(self, seed: int, counter: tf.Tensor) -> int:
        """Returns the number of a seeded shuffle, given the resource that counts its passes."""
        return self._number(self._name_of_seed(seed), source=_name_of(counter))

    def of_one_order(self, counter: tf.Tensor) -> int:
        """Returns the number of a shuffle that keeps one order. All uses of it have the same."""
        return self.of_state(_name_of(counter), source=object())

    def of_state(self, state: Hashable, source: Hashable) -> int:
        """Returns the number of a use of any generator. Two that are in one state draw alike."""
        return self._number(self._rank(state), source=source)

    def twins_in(self, state: Hashable, source: Hashable) -> list[Any]:
        """Returns the list in which Python code notes its uses of generators that draw alike.

        The nth uses of all generators in one state share a list.
        """
        self._uses[source] += 1
        return self._twins.setdefault((state, self._uses[source]), [])

    def _name_of_seed(self, seed: int) -> Hashable:
        """Returns a seed that a person chose. A drawn one differs in each launch, so is ranked."""
        return seed if 0 <= seed < MAX_TYPED_SEED else self._rank(seed)

    def _rank(self, seed: Hashable) -> str:
        return f"rank {self._ranks.setdefault(seed, len(self._ranks))}"

    def _number(self, seed: Hashable, source: Hashable) -> int:
        """Returns the number of the next draw from `source`, which has this seed."""
        self._uses[source] += 1
        digest = hashlib.blake2b(repr((seed, self._uses[source])).encode(), digest_size=7).digest()
        return int.from_bytes(digest)


def _was_given_a_seed(op: tf.Operation) -> bool:
    """Returns False if an op has no seeds, or only those that the global seed gives to any op."""
    seeds = _seeds_of(op)
    if seeds == (0, 0):
        return False
    if seeds[1] >= tf_private.count_automatic_seeds(op.graph):
        return True
    # No two ops of a function get the same automatic seed.
    return sum(_seeds_of(other) == seeds for other in op.graph.get_operations()) > 1


def _seeds_of(op: tf.Operation) -> tuple[int, int]:
    if not any(attribute.name == "seed2" for attribute in op.op_def.attr):
        return 0, 0
    return op.get_attr("seed"), op.get_attr("seed2")


def _name_of(resource: tf.Tensor) -> bytes:
    with tf.init_scope():
        return bytes(tf.io.serialize_tensor(resource).numpy())


def _read(handle: tf.Tensor, dtype: tf.DType) -> tuple[int, ...]:
    with tf.init_scope():
        return tuple(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy().tolist())
