"""Lists what two runs' records show to differ: settings, code, data, libraries and devices."""

import dataclasses
from collections.abc import Iterator, Mapping

from controller.fingerprints.data import DataFingerprint
from controller.jobs.diff.run_records import RunRecords
from controller.records.config import Config
from controller.records.provenance import Provenance
from controller.records.timeline import Start
from controller.types import Json

_LIBRARIES = ("Epicycle", "TensorFlow", "Keras")
_TOPICS = ("settings", "code", "data", "libraries", "devices")


@dataclasses.dataclass(frozen=True)
class Difference:
    """One thing that differs.

    Attributes:
      topic: One of "settings", "code", "data", "libraries" and "devices".
      this, other: What each run has, or None for both where the records hold only digests.
      after_step: The step after which it first differs, if that is known and is not the start.
    """

    topic: str
    subject: str
    this: str | None = None
    other: str | None = None
    after_step: int = 0


def between(this: RunRecords, other: RunRecords) -> list[Difference]:
    """Returns all that differs, by topic."""
    found = list(_of_launches(this, other))
    if this.provenance and other.provenance:
        has_configs = all(run.timeline.starts[-1].config for run in (this, other))
        has_settings = any(each.topic == "settings" for each in found)
        if not (has_configs and has_settings):  # A script's settings are in no config.
            found += _of_values("settings", _settings(this.provenance), _settings(other.provenance))
        found += _of_code(this.provenance, other.provenance)
        found += _of_data(this.provenance, other.provenance)
    found += _of_rates(this, other)
    earliest: dict[tuple[object, ...], Difference] = {}
    for each in found:
        earliest.setdefault((each.subject, each.this, each.other), each)
    return sorted(earliest.values(), key=lambda each: _TOPICS.index(each.topic))


def _of_launches(this: RunRecords, other: RunRecords) -> Iterator[Difference]:
    """Compares the launches that took the same steps, wherever either run began one."""
    end = min(this.last_step, other.last_step)
    starts = [*this.timeline.starts, *other.timeline.starts]
    for step in sorted({0, *(start.step for start in starts if start.step < end)}):
        ours = this.timeline.launch_going_on_from(step)
        theirs = other.timeline.launch_going_on_from(step)
        for difference in _of_starts(ours, theirs):
            yield dataclasses.replace(difference, after_step=step)


def _of_starts(this: Start, other: Start) -> Iterator[Difference]:
    if this.config and other.config:
        for change in Config.parse(other.config).changes_from(Config.parse(this.config)):
            yield Difference(
                "settings", change.setting, change.old or "unset", change.new or "unset"
            )
    if this.commit and other.commit and this.commit != other.commit:
        yield Difference("code", "the git commit", this.commit[:12], other.commit[:12])
    for difference in _of_values("devices", this.conditions, other.conditions):
        is_library = difference.subject in _LIBRARIES
        yield dataclasses.replace(difference, topic="libraries") if is_library else difference


def _of_rates(this: RunRecords, other: RunRecords) -> Iterator[Difference]:
    """Yields the first difference in the factor by which hooks and plateaus scaled the rate."""
    end = min(this.last_step, other.last_step)
    for step in sorted(at for at in {*this.timeline.rates, *other.timeline.rates} if at < end):
        ours = this.timeline.rates_at(step)
        theirs = other.timeline.rates_at(step)
        if ours and theirs and ours.multiplier != theirs.multiplier:
            values = f"{ours.multiplier:g}", f"{theirs.multiplier:g}"
            yield Difference("settings", "the hooks' factor on the rate", *values, after_step=step)
            return


def _settings(provenance: Provenance) -> dict[str, str]:
    return {**provenance.arguments, **provenance.settings}


def _of_values(
    topic: str, this: Mapping[str, Json], other: Mapping[str, Json]
) -> Iterator[Difference]:
    for name in this:
        if name in other and this[name] != other[name]:
            yield Difference(topic, name, str(this[name]), str(other[name]))


def _of_code(this: Provenance, other: Provenance) -> Iterator[Difference]:
    """Compares the digests of the code, which can be compared only on the same platform."""
    if this.platform != other.platform:
        return
    for subject, digest in this.code.items():
        if other.code.get(subject, digest) != digest:
            yield Difference("code", "the model or the loss" if subject == "the loss" else subject)
    ours = this.hooks or {}
    theirs = other.hooks or {}
    for name in sorted({*ours, *theirs}):
        if ours.get(name) != theirs.get(name):
            yield Difference("code", f"the hook {name}")
    initial = this.initial_weights
    other_initial = other.initial_weights
    if initial and other_initial and initial.initializers != other_initial.initializers:
        yield Difference("code", "the layers' initializers")


def _of_data(this: Provenance, other: Provenance) -> Iterator[Difference]:
    for split, ours in this.data.items():
        if theirs := other.data.get(split):
            yield from _of_split(f"the {split!r} split", ours, theirs)
            if this.platform == other.platform and ours.preparation != theirs.preparation:
                yield Difference("data", f"the code that prepares the {split!r} split")


def _of_split(name: str, this: DataFingerprint, other: DataFingerprint) -> Iterator[Difference]:
    if this.size and other.size and this.size != other.size:
        yield Difference("data", f"the size of {name}", f"{this.size:,}", f"{other.size:,}")
    elif this.examples == other.examples:
        if not this.has_same_order(other):
            yield Difference("data", f"the order of {name}")
    elif this.has_same_examples(other):
        yield Difference("data", f"the rounding of {name}")
    elif this.features == other.features:
        yield Difference("data", f"the labels of {name}")
    elif this.labels == other.labels:
        yield Difference("data", f"the features of {name}")
    else:
        yield Difference("data", f"the examples of {name}")
    if this.has_other_typed_seed(other):
        yield Difference("data", f"the seed that shuffles {name}")
