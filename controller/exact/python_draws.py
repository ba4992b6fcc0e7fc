"""Has all that a piece of the user's Python code draws follow from one seed.

Python's and NumPy's generators are seeded, both the global ones and those that the code holds.
`streams` answers for TensorFlow's and Keras's.
"""

import contextlib
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, TypeAlias

from controller.compat import draws_private
from controller.exact import held_generators
from controller.exact.identities import DrawNumbers
from controller.exact.streams import Streams, id_of, stream
from controller.support import generators

State: TypeAlias = tuple[generators.State, list[Any]]

_TRAINING_PIPELINE = "the training pipeline"

# Who has taken each generator's own seed. An entry lasts as long as its generator.
_owners: MutableMapping[object, object] = weakref.WeakKeyDictionary()


class Code:
    """A function, a generator or an object of the user's, with the generators that it holds.

    Args:
      numbers: Those of the pipeline that it is part of, if any.
      keeps_seeds: Whether every launch reads the code once, from its start. Then a generator that
        has a seed is left alone, unless other code has taken that seed.
    """

    def __init__(
        self, code: object, numbers: DrawNumbers | None = None, *, keeps_seeds: bool = False
    ) -> None:
        owner = _owner_for(numbers)
        numbers = numbers or DrawNumbers()
        self._plain: list[held_generators.Plain] = []
        self._seeded: list[tuple[held_generators.Plain, int]] = []  # Each with its number.
        self._in_variables: dict[int, int] = {}  # The number of each, by the id of its handle.
        self._rewound: set[int] = set()
        self._held = held_generators.held_by(code)
        # Another pipeline's call may have seeded them for a while. It may also hang in its turn.
        with generators.in_turn() if self._held else contextlib.nullcontext():
            outlines = list(map(held_generators.outline, self._held))
        for generator, outline in zip(self._held, outlines, strict=True):
            number = numbers.of_state(outline, source=id(generator))
            if isinstance(generator, held_generators.InVariable):
                self._in_variables[id_of(generator)] = number
                continue
            self._plain.append(generator)
            if not (keeps_seeds and _take_seed(generator, owner)):
                self._seeded.append((generator, number))
        self._first_outlines = dict(zip(map(id, self._held), outlines, strict=True))
        self._number = numbers.independent()

    def streams(self, key: object) -> Streams:
        """Returns what answers for TensorFlow and Keras in a call. `key` is any plain values."""
        return Streams(key, self._number, self._in_variables)

    @contextlib.contextmanager
    def seeded(self, seed: int, epoch: int, index: int) -> Iterator[Streams]:
        """Seeds all that the code draws from while it makes one batch."""
        with generators.seeded(seed, epoch, index), self.in_epoch(seed, epoch, index) as streams:
            yield streams

    def in_epoch(
        self, seed: int, epoch: int, index: int
    ) -> contextlib.AbstractContextManager[Streams]:
        """Does what `seeded` does, for a caller that has seeded the global generators."""
        return self.drawing_by((seed, epoch, index), key_of_rewound=(seed, 0, index))

    @contextlib.contextmanager
    def drawing_by(
        self, key: object, streams: Streams | None = None, key_of_rewound: object = None
    ) -> Iterator[Streams]:
        """Has the block draw by `key`. The caller has seeded the global generators, in its turn.

        Args:
          streams: Those of an earlier block, from which this one is to go on.
          key_of_rewound: The key for the generators that `note_rewinds` has found.
        """
        streams = streams or self.streams(key)
        with streams.answering(), contextlib.ExitStack() as restoring:
            for generator, number in self._seeded:
                state = held_generators.get_state(generator)
                restoring.callback(held_generators.set_state, generator, state)
                own_key = key_of_rewound if id(generator) in self._rewound else key
                held_generators.seed(generator, stream(own_key, number).getrandbits(64))
            yield streams

    def note_rewinds(self) -> None:
        """Has a generator that the code has put back where it began draw alike in each epoch."""
        for generator in self._plain:
            if held_generators.outline(generator) == self._first_outlines[id(generator)]:
                self._rewound.add(id(generator))

    def get_state(self) -> State:
        """Returns how far the global generators and the held ones have come."""
        held = [held_generators.get_state(generator) for generator in self._plain]
        return generators.get_state(), held

    def set_state(self, state: State) -> None:
        """Puts the generators where `get_state` found them."""
        generators.set_state(state[0])
        for generator, held in zip(self._plain, state[1], strict=True):
            held_generators.set_state(generator, held)

    def outline(self) -> object:
        """Returns a value that differs after any draw from the global or the held generators."""
        held = [held_generators.outline(generator) for generator in self._plain]
        return generators.outline(), held


def _owner_for(numbers: DrawNumbers | None) -> object:
    """Returns in whose name code takes a seed, or None if it only borrows it.

    Code outside a pipeline uses its generators up, so it is an owner of its own. A pipeline puts
    them back, and may be made any number of times.
    """
    if numbers is None:
        return object()
    return _TRAINING_PIPELINE if numbers.is_for_training else None


def _take_seed(generator: held_generators.Plain, owner: object) -> bool:
    """Returns whether a generator has a seed that no other owner has taken, and takes it if so.

    With two owners, validation would have training's data, or depend on how far training has read.
    """
    if not draws_private.may_have_a_seed(generator):
        return False
    key = draws_private.weak_key_for(generator)
    if owner is None:
        return key not in _owners
    return _owners.setdefault(key, owner) is owner
