"""Has all that a piece of the user's Python code draws follow from one seed.

Python's, NumPy's and PyTorch's generators are seeded, both the global ones and those that the code
holds. `streams` answers for TensorFlow's and Keras's.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, TypeAlias

from controller.compat import draws_private
from controller.exact import held_generators
from controller.exact.identities import DrawNumbers
from controller.exact.streams import Streams, id_of, stream
from controller.support import generators

State: TypeAlias = tuple[generators.State, dict[int, Any]]

_TRAINING_PIPELINE = "the training pipeline"
# Searching all that a data set holds can take longer than its epoch does.
_VALUES_SEARCHED_IN_EACH_EPOCH = 3000

# Who has taken each generator's own seed. An entry lasts as long as its generator.
_owners: MutableMapping[object, object] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(kw_only=True, eq=False)
class _Held:
    """A generator that some code holds.

    Attributes:
      first_outline: Its state when it was found.
      twins: It, and the others that were found in that state. They all draw alike.
      own_number: It follows from the code, and from the generator's place in it.
      keeps_seed: Whether it is left alone.
      is_rewound: Whether the code puts it back to its first state in each epoch.
    """

    generator: Any
    first_outline: bytes
    twins: list["_Held"]
    own_number: int = 0
    keeps_seed: bool = False
    is_rewound: bool = False

    @property
    def number(self) -> int:
        return min(twin.own_number for twin in self.twins)

    @property
    def is_in_a_variable(self) -> bool:
        return isinstance(self.generator, held_generators.InVariable)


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
        self._numbers = numbers or DrawNumbers()
        self._number = self._numbers.independent()
        self._held: list[_Held] = []
        self._hooks_called = 0
        self._has_been_called = False
        self._find_generators(code)
        if keeps_seeds:
            owner = _owner_for(numbers)
            for held in self._plain():
                is_first = self._numbers.keepers.setdefault(id(held.generator), code) is code
                held.keeps_seed = is_first and _take_seed(held.generator, owner)
        # What code that keeps its seeds goes on to make is left alone too.
        self._to_watch = None if keeps_seeds else code

    def streams(self, key: object) -> Streams:
        """Returns what answers for TensorFlow and Keras in a call. `key` is any plain values."""
        numbers = {
            id_of(held.generator): held.number for held in self._held if held.is_in_a_variable
        }
        return Streams(key, self._number, numbers)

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
          key_of_rewound: The key for the generators that `note_epoch_hook` has found rewound.
        """
        streams = streams or self.streams(key)
        seeds = [(each, stream(key, self._number)) for each in held_generators.of_pytorch()]
        for held in self._plain():
            own_key = key_of_rewound if held.is_rewound else key
            if not held.keeps_seed:
                seeds.append((held.generator, stream(own_key, held.number)))
        with streams.answering(), held_generators.seeded(seeds):
            yield streams
            self.note_call()

    def note_call(self) -> bool:
        """Takes on the generators that the code has made in its first call, and kept.

        It returns whether there are any. If so, that call has not drawn by its key alone.
        """
        if self._has_been_called or self._to_watch is None:
            return False
        self._has_been_called = True
        return self._find_generators(self._to_watch)

    def note_epoch_hook(self) -> None:
        """Takes on the generators that a hook such as `on_epoch_end` has made or rewound."""
        for held in self._plain():
            held.is_rewound |= held_generators.outline(held.generator) == held.first_outline
        self._hooks_called += 1
        if self._to_watch is None:
            return
        known = {id(held.generator) for held in self._held}
        nearby = held_generators.held_by(self._to_watch, max_values=_VALUES_SEARCHED_IN_EACH_EPOCH)
        if not known.issuperset(map(id, nearby)):
            self._find_generators(self._to_watch)

    def kept_seeds_restored(self) -> contextlib.AbstractContextManager[None]:
        """Undoes the block's draws from the generators that keep their seeds."""
        return held_generators.restored(held.generator for held in self._held if held.keeps_seed)

    def get_state(self) -> State:
        """Returns how far the global generators and the held ones have come."""
        states = {id(each): held_generators.get_state(each) for each in self._with_states()}
        return generators.get_state(), states

    def set_state(self, state: State) -> None:
        """Puts the generators where `get_state` found them."""
        of_globals, states = state
        generators.set_state(of_globals)
        for generator in self._with_states():
            if id(generator) in states:
                held_generators.set_state(generator, states[id(generator)])

    def outline(self) -> object:
        """Returns a value that differs after any draw from the global or the held generators."""
        return generators.outline(), list(map(held_generators.outline, self._with_states()))

    def _plain(self) -> list[_Held]:
        return [held for held in self._held if not held.is_in_a_variable]

    def _with_states(self) -> list[held_generators.Plain]:
        return [*held_generators.of_pytorch(), *(held.generator for held in self._plain())]

    def _find_generators(self, code: object) -> bool:
        """Lists the generators that the code holds now, and returns whether any is new."""
        found = held_generators.held_by(code)
        known = {id(held.generator): held for held in self._held}
        new = [generator for generator in found if id(generator) not in known]
        ids_found = set(map(id, found))
        dropped = [held for held in self._held if id(held.generator) not in ids_found]
        # Another pipeline's call may have seeded them for a while. It may also hang in its turn.
        with generators.in_turn() if new else contextlib.nullcontext():
            known |= {id(generator): self._entry_for(generator, dropped) for generator in new}
        listed = [known[id(generator)] for generator in found]
        for place, held in enumerate(listed):
            held.own_number = stream(self._number, place).getrandbits(56)
        self._held = listed
        return bool(new)

    def _entry_for(self, generator: object, dropped: list[_Held]) -> _Held:
        """Returns a new generator's entry. One that begins as a dropped one did has rewound it."""
        outline = held_generators.outline(generator)
        for held in dropped:
            if held.first_outline == outline:
                dropped.remove(held)
                held.generator = generator
                held.is_rewound = True
                return held
        state = (self._hooks_called, outline)
        twins = self._numbers.twins_in(state, source=(self._hooks_called, id(generator)))
        held = _Held(generator=generator, first_outline=outline, twins=twins)
        twins.append(held)
        return held


def is_used_up(generator: held_generators.Plain) -> bool:
    """Returns whether code that keeps this generator's seed moves it on for good as it is read."""
    owner = _owners.get(draws_private.weak_key_for(generator), _TRAINING_PIPELINE)
    return owner is not _TRAINING_PIPELINE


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
