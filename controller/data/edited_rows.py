"""Finds rows again after they have been edited, by what is left of them and by their neighbours."""

import collections
from collections.abc import Sequence

import numpy as np

from controller.data import rows

NOWHERE = -1

# A row's features are dealt into groups. An edit within one leaves the others to know the row by.
_GROUPS = 4


def describe(features: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> np.ndarray:
    """Returns a matrix with several keys for each row.

    The first key covers the whole row, and the second its features. Each of the rest covers the
    features without one of their groups. All but the first are the row's partial keys.
    """
    groups: list[list[np.ndarray]] = [[] for _ in range(_GROUPS)]
    count = 0
    for column in features:
        cells = column.reshape(len(column), -1)
        part_count = max(min(cells.shape[1], _GROUPS), 1)
        for part in np.array_split(cells, part_count, axis=1):
            groups[count % _GROUPS].append(rows.keys_of(part))
            count += 1
    nothing = np.zeros(len(features[0]), np.uint64)
    keys = [rows.combined([nothing, *group]) for group in groups]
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
    keys = described[:, 0]
    partial_keys = described[:, 1:]
    is_free = ~np.isin(keys, old_keys)
    found = np.full(len(old_places), NOWHERE)

    def take(number: int, place: int) -> None:
        if found[number] == NOWHERE and place != NOWHERE and is_free[place]:
            found[number] = place
            is_free[place] = False

    # First, a row is known by a partial key that only one of today's rows has.
    for old, new in zip(old_partial_keys.T, partial_keys.T, strict=True):
        places = _places_of_unique(new)
        for number, key in enumerate(old.tolist()):
            take(number, places.get(key, NOWHERE))

    # Next, it is known by its neighbours. An anchor is a row whose old and new places are known.
    anchors = _moves_of_unchanged(old_keys, keys)
    is_anchor = (found != NOWHERE) & (old_places != NOWHERE)
    anchors.update(zip(old_places[is_anchor].tolist(), found[is_anchor].tolist(), strict=True))
    if anchors or not is_free.all():
        anchors |= {-1: -1, len(old_keys): len(keys)}  # The two ends of the table are anchors too.
        for number, place in enumerate(_between_anchors(old_places, anchors)):
            take(number, place)

    # Last, rows with equal features can stand in for each other.
    free_by_features = collections.defaultdict(list)
    for place in np.flatnonzero(is_free).tolist():
        free_by_features[int(partial_keys[place, 0])].append(place)
    for number in np.flatnonzero(found == NOWHERE).tolist():
        if candidates := free_by_features[int(old_partial_keys[number, 0])]:
            take(number, candidates.pop())
    return found


def _moves_of_unchanged(old_keys: np.ndarray, keys: np.ndarray) -> dict[int, int]:
    """Returns today's place of each row that is unique and unchanged, by its old place."""
    old_places = _places_of_unique(old_keys)
    places = _places_of_unique(keys)
    return {old_places[key]: places[key] for key in old_places.keys() & places.keys()}


def _places_of_unique(keys: np.ndarray) -> dict[int, int]:
    """Returns the place of each key that occurs only once."""
    distinct, places, counts = np.unique(keys, return_index=True, return_counts=True)
    return dict(zip(distinct[counts == 1].tolist(), places[counts == 1].tolist(), strict=True))


def _between_anchors(old_places: np.ndarray, anchors: dict[int, int]) -> list[int]:
    """Returns today's place of each row whose known neighbours are as far apart as they were."""
    anchor_places = np.array(sorted(anchors))
    shifts = np.array([anchors[place] for place in anchor_places.tolist()]) - anchor_places
    following = np.maximum(np.searchsorted(anchor_places, old_places), 1)
    shift_before = shifts[following - 1]
    shift_after = shifts[following]
    # Rows may have been added at the end.
    is_last = (following == len(anchor_places) - 1) & (shift_after > shift_before)
    is_sure = ((shift_before == shift_after) | is_last) & (old_places != NOWHERE)
    return np.where(is_sure, old_places + shift_before, NOWHERE).tolist()
