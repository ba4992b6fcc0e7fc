"""What a run directory records of the calls of `controller.fit` that were made on it.

Each checkpoint names the call that it belongs to. When a call ends, `fits/` gets its *ending*: a
checkpoint of the model as that call left it. A script that is run again then finds each of its
finished calls. The fields of `CallRecord` and `PlaceInScript` are keys in the stored JSON.
"""

import dataclasses
import os
from typing import Any

from controller.checkpoints import tensors
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.errors import ConfigError, DamagedCheckpoint, RunError
from controller.keras_fit.epochs import CallEpochs
from controller.migration import format_2_fit
from controller.records.checkpoint_state import CheckpointState
from controller.records.journal import from_json
from controller.records.provenance import Provenance
from controller.support.layout import Name
from controller.types import Json


@dataclasses.dataclass(frozen=True)
class PlaceInScript:
    """Where a call comes among the calls that its script makes.

    Attributes:
      position: How many calls came before it, or None in a run that is too old to say.
      after: The step at which the call before it ended.
      has_same_model: Whether it goes on with that call's model.
    """

    position: int | None = None
    after: int | None = None
    has_same_model: bool = False

    @property
    def is_known(self) -> bool:
        return self.position is not None

    def is_later_than(self, other: "PlaceInScript") -> bool:
        return (self.position or 0) > (other.position or 0)


@dataclasses.dataclass(frozen=True)
class CallRecord:
    """What a checkpoint records of its call.

    Attributes:
      epochs: The steps on which the call's epochs begin.
      last_epoch: The call's argument `epochs`.
      settings: What else it was given, as text.
      began_at: The run's step when it began, which tells it from other calls.
      model_began_at: The run's step when the first call on its model began.
      turn: Where it came in its script.
    """

    epochs: CallEpochs
    last_epoch: int
    seed: int
    settings: dict[str, str]
    initial_epoch: int
    began_at: int
    model_began_at: int = 0
    turn: PlaceInScript = dataclasses.field(default_factory=PlaceInScript)
    has_stopped_early: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "CallRecord":
        """Reads a checkpoint's record, and refuses a checkpoint that `fit` did not write."""
        trainer_state = CheckpointState.of(checkpoint).trainer or {}
        content = trainer_state.get("fit")
        if not content:
            raise ConfigError(
                f"{checkpoint.directory} holds a run that fit did not make. Use another model_dir."
            )
        return cls.from_json(content)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "CallRecord":
        epochs = from_json(CallEpochs, content["epochs"])
        content = format_2_fit.completed(content, epochs)
        place = from_json(PlaceInScript, content["turn"])
        return from_json(cls, content | {"epochs": epochs, "turn": place})

    @property
    def train_steps(self) -> int:
        """Returns the run's step at the end of the call's last epoch."""
        return self.epochs.start_of(self.last_epoch)

    def as_json(self) -> dict[str, Json]:
        return dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True)
class SavedCall:
    """A call on record, with its ending, or with its newest checkpoint if it is unfinished."""

    record: CallRecord
    checkpoint: Checkpoint

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "SavedCall":
        return cls(CallRecord.of(checkpoint), checkpoint)

    @property
    def is_finished(self) -> bool:
        return is_ending(self.checkpoint)

    @property
    def epochs_begun(self) -> int:
        return self.record.epochs.begun_by(self.checkpoint.step)

    @property
    def epochs_done(self) -> int:
        return self.record.epochs.after(self.checkpoint.step)

    def provenance(self) -> Provenance:
        return provenance_of(self.checkpoint)

    def verify(self) -> None:
        """Raises a RunError if the checkpoint is damaged."""
        try:
            tensors.verify(self.checkpoint)
        except DamagedCheckpoint as damage:
            raise RunError(
                f"In {self.checkpoint.directory}, {damage.message}. Restore it, or remove it."
            ) from damage

    def verified_reader(self) -> tensors.TensorReader:
        if not self.checkpoint.verified:
            self.verify()
        return tensors.TensorReader.of(self.checkpoint)


def read_calls(endings: CheckpointStore, newest: Checkpoint | None) -> list[SavedCall]:
    """Returns the calls in order. One that was extended comes once for each length that it had."""
    checkpoints = [ending for _, ending in sorted(endings.checkpoints.items())]
    if newest and newest.step > max(endings.checkpoints, default=-1):
        checkpoints.append(newest)
    return [SavedCall.of(checkpoint) for checkpoint in checkpoints]


def provenance_of(checkpoint: Checkpoint) -> Provenance:
    """Returns a checkpoint's provenance, or only its call's settings if it is too old for one."""
    return Provenance.of(checkpoint) or Provenance(arguments=CallRecord.of(checkpoint).settings)


def store_of_endings(directory: str) -> CheckpointStore:
    return CheckpointStore(os.path.join(directory, Name.FITS))


def is_ending(checkpoint: Checkpoint) -> bool:
    """Returns whether a checkpoint holds the weights that a call returned."""
    if os.path.basename(checkpoint.directory) != Name.FITS:
        return False
    # A run directory may have that name too, but only a Controller's checkpoint has a `run`.
    return CheckpointState.of(checkpoint).run is None
