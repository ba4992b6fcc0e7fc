"""Refuses held-out data that has examples which the run has trained on."""

from collections.abc import Iterable, Mapping

import numpy as np

from controller.fingerprints import inputs
from controller.fingerprints.data import DataFingerprint
from controller.fingerprints.inputs import Examples
from controller.records.metrics import TRAIN_SPLIT
from controller.records.provenance import Provenance

REMEDY = (
    "If the script splits its data at random, set a seed before it does, and start again in "
    "another directory. If the data has grown, split it with controller.data.held_out."
)

_KEYS_KEPT = 256


def training_keys(training: Examples, held_out: Iterable[Examples]) -> list[str]:
    """Returns the keys of some examples that only training has."""
    keys = np.unique(training.keys)[: 4 * _KEYS_KEPT]
    for each in held_out:
        keys = keys[~np.isin(keys, each.keys)]
    return inputs.as_text(keys[:_KEYS_KEPT])


def find(split: str, today: Mapping[str, Examples], earlier: Provenance) -> str | None:
    """Returns why a held-out split can no longer be trusted, if so. Training may be unknown."""
    held_out, training = today[split], today.get(TRAIN_SPLIT)
    moved = np.intersect1d(inputs.from_text(earlier.training_keys), held_out.keys)
    if training:  # A new example may only happen to have the features of an old one.
        moved = np.setdiff1d(moved, training.keys)
    if len(moved):
        return f"The {split!r} data now has examples that this run has trained on."
    then = earlier.data.get(split), earlier.data.get(TRAIN_SPLIT)
    if training is None or then[0] is None or then[1] is None:
        return None
    if _is_cut_anew(held_out.fingerprint, training.fingerprint, then[0]):
        return f"The pipeline cuts the {split!r} data from examples that are in another order now."
    if _is_replaced(held_out, then[0]) and _is_replaced(training, then[1]):
        return (
            f"The training data and the {split!r} data have the sizes that they had, and none of "
            "the same examples. They may have been split anew and then scaled."
        )
    return None


def _is_cut_anew(now: DataFingerprint, training: DataFingerprint, then: DataFingerprint) -> bool:
    """Returns whether `take` and `skip` part the same examples in another place."""
    is_one_pool = now.size and now.features == training.features == then.features
    return bool(is_one_pool and now.cut and training.cut) and (
        now.cut != then.cut or now.cut == inputs.UNSEEDED
    )


def _is_replaced(now: Examples, then: DataFingerprint) -> bool:
    """An edit of the features leaves the labels in their order, and one of the labels the rest."""
    if not then.sample or now.fingerprint.size != then.size:
        return False
    has_any = np.isin(inputs.from_text(then.sample), now.keys).any()
    is_other = not now.fingerprint.has_same_examples(then)
    return is_other and not has_any and now.fingerprint.label_order != then.label_order
