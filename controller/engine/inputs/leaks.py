"""Refuses held-out data that has examples which the run has trained on."""

from collections.abc import Iterable, Mapping

import numpy as np

from controller.errors import ConfigError
from controller.fingerprints import inputs
from controller.fingerprints.data import DataFingerprint
from controller.fingerprints.inputs import Examples
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.records.provenance import Provenance

REMEDY = (
    "If the script splits its data at random, set a seed before it does, and start again in "
    "another directory. If the data has grown, split it with controller.data.held_out."
)

_KEYS_KEPT = 256


def training_keys(training: Examples, held_out: Iterable[Examples]) -> list[str]:
    """Returns the smallest keys among the examples that only training has, in the data's order."""
    keys, places = np.unique(training.keys, return_index=True)
    keys = keys[: 4 * _KEYS_KEPT]  # There are some to spare, since the held-out ones are dropped.
    places = places[: 4 * _KEYS_KEPT]
    for examples in held_out:
        is_own = ~np.isin(keys, examples.keys)
        keys = keys[is_own]
        places = places[is_own]
    return inputs.as_text(training.keys[np.sort(places[:_KEYS_KEPT])])


def find(split: str, today: Mapping[str, Examples], earlier: Provenance) -> str | None:
    """Returns why a held-out split can no longer be trusted, if so. Training may be unknown."""
    held_out = today[split]
    training = today.get(TRAIN_SPLIT)
    moved = np.intersect1d(inputs.from_text(earlier.training_keys), held_out.keys)
    if training:  # A new example may only happen to have the features of an old one.
        moved = np.setdiff1d(moved, training.keys)
    if len(moved):
        return f"The {split!r} data now has examples that this run has trained on."

    held_out_then = earlier.data.get(split)
    training_then = earlier.data.get(TRAIN_SPLIT)
    if training is None or held_out_then is None or training_then is None:
        return None
    if _is_cut_anew(held_out.fingerprint, training.fingerprint, held_out_then):
        return f"The pipeline cuts the {split!r} data from examples that are in another order now."
    total_now = _total_size(held_out.fingerprint, training.fingerprint)
    if total_now != _total_size(held_out_then, training_then):
        return None
    if _is_replaced(held_out, held_out_then) and _is_replaced(training, training_then):
        return (
            f"The training data and the {split!r} data have as many examples as they had, and none "
            "of the same. They may have been split anew and then scaled."
        )
    return None


def require_fixed_split(cuts: Mapping[str, inputs.Cut | None], held_out: Iterable[str]) -> None:
    """Refuses two parts of one pool, if chance deals either of them anew in each epoch."""
    training = cuts.get(TRAIN_SPLIT)
    for split in held_out:
        other = cuts.get(split)
        if not (training and other and training.pool == other.pool):
            continue
        if training.is_drawn and other.is_drawn and training.fixed_part == other.fixed_part:
            raise ConfigError(
                f"The training data and the {split!r} data are drawn from the same examples by "
                "filters with random draws. Those differ in each epoch, so training would see them "
                "all. Filter by each example's place instead: enumerate(), and then index % 5 == 0."
            )
        is_a_split = training.skips or other.skips
        is_reshuffled = training.is_reshuffled or other.is_reshuffled
        if is_a_split and is_reshuffled:
            raise ConfigError(
                f"The training data and the {split!r} data are cut by take and skip from a shuffle "
                "that deals the examples anew in each epoch, so training would see them all. Give "
                "that shuffle a seed and reshuffle_each_iteration=False, and shuffle the training "
                "part again after the cut."
            )


def find_without_split(training: Examples, earlier: Provenance) -> str | None:
    """Returns why the training data seems drawn anew from a pool that also gives a test set.

    That is all that shows of a random split if the script keeps the other part to itself.
    """
    then = inputs.from_text(earlier.training_keys)
    now = inputs.from_text(training_keys(training, []))
    kept = then[np.isin(then, now)]
    kept_in_todays_order = now[np.isin(now, kept)]
    if len(kept) < 2 or np.array_equal(kept, kept_in_todays_order):
        return None
    limit = min(then.max(), now.max())  # Each lists all of its keys up to here.
    has_lost = np.sum(then <= limit) > len(kept)
    has_gained = np.sum(now <= limit) > len(kept)
    if has_lost and has_gained:
        return (
            "The training data has lost some examples and gained others, and is in another order."
        )
    return None


def _total_size(*fingerprints: DataFingerprint) -> int:
    return sum(fingerprint.size or 0 for fingerprint in fingerprints)


def _is_cut_anew(now: DataFingerprint, training: DataFingerprint, then: DataFingerprint) -> bool:
    """Returns whether `take` and `skip` part the same examples in another place."""
    is_one_pool = now.size and now.features == training.features == then.features
    if not (is_one_pool and now.cut and training.cut):
        return False
    return now.cut != then.cut or now.cut == inputs.UNSEEDED


def _is_replaced(now: Examples, then: DataFingerprint) -> bool:
    """Returns whether it has other examples, and not the same ones with their columns edited."""
    has_old_example = np.isin(inputs.from_text(then.sample), now.keys).any()
    is_other = bool(then.sample) and not now.fingerprint.has_same_examples(then)
    return is_other and not has_old_example and not now.fingerprint.has_same_order(then)
