"""Finds rows again after they have been edited, by what is left of them and by their neighbours."""

import collections
from collections.abc import Sequence

import numpy as np

from controller.data import rows

NOWHERE = -1

_GROUPS = 4  # Of a row's features. An edit within one leaves the others to know the row by.


def describe(features: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> np.ndarray:
    """Returns keys for each row: of all of it, of its features, and of those without each group."""
    groups: list[list[np.ndarray]] = [[] for _ in range(_GROUPS)]
    count = 0
    for column in features:
        cells = column.reshape(len(column), -1)
        for part in np.array_split(cells, max(min(cells.shape[1], _GROUPS), 1), axis=1):
            groups[count % _GROUPS].append(rows.keys_of(part))
            count += 1
    nothing = np.zeros(len(features[0]), np.uint64)
    keys = [rows.combined([nothing, *each]) for each in groups]
    whole = rows.combined([*keys, *map(rows.keys_of, labels)])
    partial = [rows.combined(keys[:left_out] + keys[left_out + 1 :]) for left_out in range(_GROUPS)]
    return np.stack([whole, rows.combined(keys), *partial], axis=1).view(np.int64)


def find(
    old_places: np.ndarray,
    old_partial_keys: np.ndarray,
    old_keys: np.ndarray,
    described: np.ndarray,
) -> np.ndarray:
    """Returns where some rows that are missing now stand, or NOWHERE for one that was deleted.

    Only a row that was not there before can be an edited one.

    Args:
      old_places: Where the missing rows stood.
      old_partial_keys: What `describe` gave for them, without its first key.
      old_keys: Its first key for every row that there was, in order.
      described: What it gives for today's rows.
    """
    keys, partial_keys = described[:, 0], described[:, 1:]
    is_free = ~np.isin(keys, old_keys)
    found = np.full(len(old_places), NOWHERE)

    def take(number: int, place: int) -> None:
        if found[number] == NOWHERE and place != NOWHERE and is_free[place]:
            found[number], is_free[place] = place, False

    for old, new in zip(old_partial_keys.T, partial_keys.T, strict=True):
        places = _places_of_unique(new)
        for number, key in enumerate(old.tolist()):
            take(number, places.get(key, NOWHERE))

    old_by_key, new_by_key = _places_of_unique(old_keys), _places_of_unique(keys)
    anchors = {old_by_key[key]: new_by_key[key] for key in old_by_key.keys() & new_by_key.keys()}
    is_anchor = (found != NOWHERE) & (old_places != NOWHERE)
    anchors.update(zip(old_places[is_anchor].tolist(), found[is_anchor].tolist(), strict=True))
    if anchors or not is_free.all():
        anchors |= {-1: -1, len(old_keys): len(keys)}
        for number, place in enumerate(_between_anchors(old_places, anchors)):
            take(number, place)

    # Rows with equal features can stand in for each other.
    alike = collections.defaultdict(list)
    for place in np.flatnonzero(is_free).tolist():
        alike[int(partial_keys[place, 0])].append(place)
    for number in np.flatnonzero(found == NOWHERE).tolist():
        if candidates := alike[int(old_partial_keys[number, 0])]:
            take(number, candidates.pop())
    return found


def _places_of_unique(keys: np.ndarray) -> dict[int, int]:
    distinct, places, counts = np.unique(keys, return_index=True, return_counts=True)
    return dict(zip(distinct[counts == 1].tolist(), places[counts == 1].tolist(), strict=True))


def _between_anchors(old_places: np.ndarray, anchors: dict[int, int]) -> list[int]:
    """Returns today's place of each row whose known neighbours are as far apart as they were."""
    olds = np.array(sorted(anchors))
    shifts = np.array([anchors[each] for each in olds.tolist()]) - olds
    following = np.maximum(np.searchsorted(olds, old_places), 1)
    before, after = shifts[following - 1], shifts[following]
    # Rows may have been added at the end.
    is_last = (following == len(olds) - 1) & (after > before)
    is_sure = ((before == after) | is_last) & (old_places != NOWHERE)
    return np.where(is_sure, old_places + before, NOWHERE).tolist()
