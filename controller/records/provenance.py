"""What made a checkpoint's weights and scores, and what a later launch has changed of that."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

from controller.checkpoints.manifest import Checkpoint
from controller.fingerprints.data import DataFingerprint
from controller.records.checkpoint_state import CheckpointState
from controller.records.journal import from_json
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.types import Json

# The subjects of changes that have rules of their own.
MODEL = "the model"
LOSS = "the loss"
UPDATE = "the training step"
METRICS = "the metrics"
INITIAL_WEIGHTS = "the initial weights"
HOOKS = "the hooks"
EAGER = "Whether it runs eagerly"

_SENTENCES = {
    INITIAL_WEIGHTS: "The model begins with other weights, or the loss with other variables.",
    LOSS: "The loss has changed, or what the model computes in training has.",
    UPDATE: "The training step has changed: its optimizer, its learning rate or what it trains.",
    METRICS: "The metrics have changed, or what else the step keeps count of has.",
}
_REORDERED = (
    f"The {TRAIN_SPLIT!r} data is in another order. The values that the model begins with have "
    "changed too, as they do if they are computed from that data."
)
_NO_SEED = (
    " The script has given the model other values than last time. If it draws them at random, or "
    "pretrains with Model.fit, a run cannot tell that from an edit. Set a seed with "
    "keras.utils.set_random_seed, or pretrain with controller.fit."
)
_MAX_ARGUMENTS_SHOWN = 8
_ROUNDING = 1e-6

Changes = dict[str, str]  # A sentence for each subject.
_Matrices = Sequence[Sequence[str]]  # Two digests of each.


@dataclasses.dataclass(frozen=True)
class InitialWeights:
    """The weights before the first step. Each list of sums tells them from others, to rounding.

    Attributes:
      initializers: A digest of the layers' initializers, with any seeds that they were given.
      seeds: A digest of the seeds that they drew. Without a global seed those differ each time.
      fixed_sums: Sums of the weights that no seed decides, such as biases.
      random_sums: Sums of all the others. They compare only where the seeds are the same.
      outlying: A digest of the scalars and vectors outside the model that the step reads.
      kernels: By key, sums of a kernel's values, and then of those that no initializer drew.
      optimizer_steps: How many updates the optimizers of a compiled model had made already.
    """

    initializers: str
    seeds: str | None
    fixed_sums: Sequence[float]
    random_sums: Sequence[float]
    outlying: str = ""
    kernels: Mapping[str, Sequence[Sequence[float]]] = dataclasses.field(default_factory=dict)
    optimizer_steps: int = 0

    def matches(self, other: "InitialWeights") -> bool:
        """Returns whether the two differ by no more than rounding, or the chance of a seed."""
        if self.initializers != other.initializers or self.outlying != other.outlying:
            return False
        if not self.has_same_fixed_part(other):
            return False
        is_by_chance = self.seeds is None or self.seeds != other.seeds
        return is_by_chance or _are_close(self.random_sums, other.random_sums)

    def has_same_fixed_part(self, other: "InitialWeights") -> bool:
        """Returns whether the weights that no seed decides are the same, to rounding."""
        return _are_close(self.fixed_sums, other.fixed_sums) and self._has_same_kernels(other)

    def _has_same_kernels(self, other: "InitialWeights") -> bool:
        """Returns whether each kernel is the same, or differs only in what was drawn for it."""
        # One that was never trained has the draws of an earlier launch, once a call has loaded it.
        keys = self.kernels.keys() & other.kernels.keys()
        return all(any(map(_are_close, self.kernels[key], other.kernels[key])) for key in keys)


@dataclasses.dataclass(frozen=True)
class Provenance:
    """The code, settings and data of a launch. Each checkpoint that it saves holds them.

    Attributes:
      platform: The libraries and devices. Digests of code compare only on the same platform.
      length: `train_steps` as the user wrote it, if that is in epochs.
      code: A digest of what each part of the program computes, by its subject.
      settings: The settings that always shape the result, as text.
      arguments: The arguments of the Task, the Solver, the layers and the hooks that steer
        training. They explain a change of the code, and are judged themselves only where code
        cannot be compared.
      hooks: A digest of each hook or callback that can steer training, by name.
      observers: The arguments of all other hooks and callbacks, which cannot change the result.
      data: A fingerprint of the training split, and of each evaluation split.
      ordered_splits: The splits whose order is the user's choice, and shapes the result.
      training_keys: The keys of some training examples that are in no held-out split.
      outside_matrices: By subject, the matrices outside the model that the step or a split reads.
        Each has a digest of its values, and one that leaves out what its initializer drew.
      commit: The git commit of the user's code.
    """

    platform: str = ""
    train_steps: int | None = None
    length: str | None = None
    code: Mapping[str, str] = dataclasses.field(default_factory=dict)
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    arguments: Mapping[str, str] = dataclasses.field(default_factory=dict)
    hooks: Mapping[str, str] | None = None
    observers: Mapping[str, str] = dataclasses.field(default_factory=dict)
    data: Mapping[str, DataFingerprint] = dataclasses.field(default_factory=dict)
    ordered_splits: Sequence[str] = ()
    training_keys: Sequence[str] = ()
    initial_weights: InitialWeights | None = None
    outside_matrices: Mapping[str, _Matrices] = dataclasses.field(default_factory=dict)
    commit: str | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Provenance | None":
        """Returns the checkpoint's provenance. A replay has none, nor has an earlier release's."""
        content = CheckpointState.of(checkpoint).provenance
        return cls.from_json(content) if content else None

    @classmethod
    def from_json(cls, content: dict[str, Json]) -> "Provenance":
        data = {
            split: from_json(DataFingerprint, fingerprint)
            for split, fingerprint in content["data"].items()
        }
        initial_weights = content["initial_weights"]
        if initial_weights:
            initial_weights = from_json(InitialWeights, initial_weights)
        return from_json(cls, content | {"data": data, "initial_weights": initial_weights})

    def as_json(self) -> dict[str, Json]:
        return dataclasses.asdict(self)

    def changes_from(self, earlier: "Provenance") -> Changes:
        """Returns each change that gives another result. What only one of them knows is none."""
        is_comparable = self.platform == earlier.platform
        changes = _differing(earlier.settings, self.settings)
        changes |= self._changes_of_data(earlier, is_comparable)
        changes |= self._changes_of_hooks(earlier, is_comparable)
        if is_comparable and EAGER not in changes:  # A graph's digest is never its Python's.
            changes |= self._changes_of_code(earlier, changes)
        ours = self.initial_weights
        theirs = earlier.initial_weights
        if ours and theirs and not ours.matches(theirs):
            may_follow_data = ours.initializers == theirs.initializers
            is_reordered = may_follow_data and self.is_reordered_since(earlier)
            changes[INITIAL_WEIGHTS] = _REORDERED if is_reordered else _SENTENCES[INITIAL_WEIGHTS]
            if ours.seeds != theirs.seeds and not ours.has_same_fixed_part(theirs):
                changes[INITIAL_WEIGHTS] += _NO_SEED
        elif ours and theirs and ours.optimizer_steps != theirs.optimizer_steps:
            changes[INITIAL_WEIGHTS] = (
                f"The optimizer's step count was {theirs.optimizer_steps:,}, and is "
                f"{ours.optimizer_steps:,}, so it begins with other state. A compile may reset it."
            )
        if not is_comparable:
            changes |= _differing(earlier.arguments, self.arguments)
        return changes

    def explain(self, changes: Changes, earlier: "Provenance") -> list[str]:
        """Returns the changes, with the arguments and the commit that may be behind them."""
        arguments = _differing(earlier.arguments, self.arguments)
        causes = [item for item in arguments.items() if item[0] not in changes]
        shown = changes | dict(causes[:_MAX_ARGUMENTS_SHOWN])
        named = arguments.keys() & shown.keys()
        lines = [text for subject, text in shown.items() if not _repeats(subject, named)]
        if earlier.commit and self.commit not in (None, earlier.commit):
            lines.append(f"The run was made at the git commit {earlier.commit[:12]}.")
        return lines

    def is_reordered_since(self, earlier: "Provenance") -> bool:
        """Returns whether the training data has the same examples in another order."""
        now = self.data.get(TRAIN_SPLIT)
        then = earlier.data.get(TRAIN_SPLIT)
        return bool(now and then and now.has_same_examples(then) and not now.has_same_order(then))

    def _changes_of_code(self, earlier: "Provenance", so_far: Changes) -> Changes:
        """Returns the parts of the program that changed, but for those that `so_far` explains."""
        subjects = [
            name for name, digest in self.code.items() if earlier.code.get(name, digest) != digest
        ]
        subjects += [
            name
            for name, matrices in self.outside_matrices.items()
            if not _are_same_matrices(matrices, earlier.outside_matrices.get(name, matrices))
        ]
        if LOSS in subjects:  # The update and the metrics are computed from it.
            subjects = [name for name in subjects if name not in (UPDATE, METRICS)]
            if any(name.endswith("batch_size") for name in so_far):  # A graph may hold that size.
                subjects.remove(LOSS)
        return {
            name: _SENTENCES.get(name, f"{name[0].upper()}{name[1:]} has changed.")
            for name in subjects
            if not any(name.endswith(subject) for subject in so_far)
        }

    def _changes_of_data(self, earlier: "Provenance", is_comparable: bool) -> Changes:
        changes = {}
        for split in self.data.keys() & earlier.data.keys():
            now = self.data[split]
            then = earlier.data[split]
            subject = f"the {split!r} data"
            if not now.has_same_examples(then):
                changes[subject] = f"The {split!r} data has changed: {now.describe_change(then)}."
            elif now.has_other_typed_seed(then):
                changes[subject] = f"The {split!r} data is shuffled with another seed."
            elif split in self.ordered_splits and not now.has_same_order(then):
                changes[subject] = f"The {split!r} data is in another order."
            elif is_comparable and now.preparation != then.preparation:
                changes[subject] = (
                    f"The code that prepares the {split!r} data has changed, or a file that it "
                    "reads has."
                )
        return dict(sorted(changes.items()))

    def _changes_of_hooks(self, earlier: "Provenance", is_comparable: bool) -> Changes:
        if self.hooks is None or earlier.hooks is None:
            return {}
        if is_comparable:  # A class may have been renamed, so only what each one does counts.
            are_same = sorted(self.hooks.values()) == sorted(earlier.hooks.values())
        else:
            are_same = self.hooks.keys() == earlier.hooks.keys()
        if are_same:
            return {}
        sentences = []
        for name in sorted({*self.hooks, *earlier.hooks}):
            if name not in earlier.hooks:
                sentences.append(f"{name} is new.")
            elif name not in self.hooks:
                sentences.append(f"{name} is gone.")
            elif self.hooks[name] != earlier.hooks[name]:
                sentences.append(f"{name} has changed.")
        return {HOOKS: " ".join(sentences)}


def _repeats(subject: str, arguments: Collection[str]) -> bool:
    """Returns whether it is an optimizer's variable, and one of the arguments gave its value."""
    setting = subject.rpartition("/")[2]
    is_a_variable = subject.startswith("optimizer/") and subject not in arguments
    return is_a_variable and any(name.endswith(setting) for name in arguments)


def _are_same_matrices(now: _Matrices, then: _Matrices) -> bool:
    """Returns whether each matrix has the values of one on record, or differs only in its draws.

    Neither test is enough. A network that a finished call has loaded has an earlier launch's draws
    wherever training left them alone.
    """
    values_then = {values for values, _ in then}
    given_then = {given for _, given in then}
    return all(values in values_then or given in given_then for values, given in now)


def _are_close(first: Sequence[float], second: Sequence[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=_ROUNDING) for a, b in zip(first, second, strict=True))


def _differing(before: Mapping[str, str], after: Mapping[str, str]) -> Changes:
    return {
        name: f"{name} was {before[name]}, and is {after[name]}."
        for name in sorted(before.keys() & after.keys())
        if before[name] != after[name]
    }
