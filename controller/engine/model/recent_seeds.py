"""Recovers the seeds that Keras has lately drawn for initializers that were given none.

Keras takes them from Python's global generator, a Mersenne Twister, which can be wound back.
"""

import random

_WORDS = 624  # In the twister's state. It is renewed whenever they have all been used.
_SHIFT = 397
_TWIST = 0x9908B0DF
_TOP_BIT = 1 << 31
_MAX_SEED = 10**9


def find() -> list[int]:
    """Returns in order the seeds that the generator's last 624 or more draws would have given."""
    version, (*words, used), _ = random.getstate()
    earlier = random.Random()
    earlier.setstate((version, (*_previous_state(words), 0), None))
    draws = [earlier.getrandbits(_MAX_SEED.bit_length()) for _ in range(_WORDS + used)]
    return [draw + 1 for draw in draws if draw < _MAX_SEED]  # So does `randint(1, _MAX_SEED)`.


def _previous_state(state: list[int]) -> list[int]:
    """Returns the words that the twister had before it last renewed them."""
    words = list(state)

    def untwisted(place: int) -> int:
        """Returns the top bit of the word that was at `place`, and the other bits of the next."""
        mixed = words[place] ^ words[(place + _SHIFT) % _WORDS]
        return ((mixed ^ _TWIST) << 1) | 1 if mixed & _TOP_BIT else mixed << 1

    for place in reversed(range(_WORDS)):
        words[place] = (untwisted(place) & _TOP_BIT) | (untwisted(place - 1) & ~_TOP_BIT)
    return words
