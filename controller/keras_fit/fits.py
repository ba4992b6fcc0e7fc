"""The calls of `controller.fit` on one run directory.

Each checkpoint names the call that it belongs to. When a call ends, `fits/` gets a checkpoint of
the model as that call left it. A script that is run again then finds each of its finished calls.
"""

import dataclasses
import os
from typing import Any

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.errors import ConfigError
from controller.policy.epochs import Epochs
from controller.records.checkpoint_state import CheckpointState
from controller.records.journal import from_json
from controller.records.provenance import Provenance
from controller.support.layout import Name


@dataclasses.dataclass(frozen=True)
class Turn:
    """Where a call comes in its script.

    Attributes:
      position: How many calls came before it. Format 2 did not record that.
      after: The step at which the call before it ended.
      has_same_model: Whether it goes on with that call's model.
    """

    position: int | None = None
    after: int | None = None
    has_same_model: bool = False


@dataclasses.dataclass(frozen=True)
class Fit:
    """What a checkpoint records of its call.

    Attributes:
      last_epoch: Its argument `epochs`.
      settings: What else it was given, as text.
      began_at: The run's step when it began, which tells it from other calls.
      model_began_at: The run's step when the first call on its model began.
    """

    epochs: Epochs
    last_epoch: int
    seed: int
    settings: dict[str, str]
    initial_epoch: int
    began_at: int
    model_began_at: int = 0
    turn: Turn = dataclasses.field(default_factory=Turn)
    has_stopped_early: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Fit":
        if not (content := (CheckpointState.of(checkpoint).trainer or {}).get("fit")):
            raise ConfigError(
                f"{checkpoint.directory} holds a run that fit did not make. Use another model_dir."
            )
        epochs = from_json(Epochs, content["epochs"])
        in_format_2 = {"initial_epoch": epochs.first, "began_at": epochs.first_step}
        parsed = {"epochs": epochs, "turn": from_json(Turn, content.get("turn", {}))}
        return from_json(cls, in_format_2 | content | parsed)

    @property
    def train_steps(self) -> int:
        return self.epochs.start_of(self.last_epoch)

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True)
class Call:
    """A call on record, with its ending, or with its newest checkpoint if it is unfinished."""

    fit: Fit
    checkpoint: Checkpoint

    @property
    def is_finished(self) -> bool:
        return is_ending(self.checkpoint)

    @property
    def epochs_begun(self) -> int:
        return self.fit.epochs.begun_by(self.checkpoint.step)

    @property
    def epochs_done(self) -> int:
        return self.fit.epochs.after(self.checkpoint.step)

    def provenance(self) -> Provenance:
        return provenance_of(self.checkpoint)


def read_calls(endings: CheckpointStore, newest: Checkpoint | None) -> list[Call]:
    """Returns the calls in order. One that was extended comes once for each length that it had."""
    checkpoints = [each for _, each in sorted(endings.checkpoints.items())]
    if newest and newest.step > max(endings.checkpoints, default=-1):
        checkpoints.append(newest)
    return [Call(Fit.of(each), each) for each in checkpoints]


def provenance_of(checkpoint: Checkpoint) -> Provenance:
    """For format 2 it has only the call's settings."""
    return Provenance.of(checkpoint) or Provenance(arguments=Fit.of(checkpoint).settings)


def store_of_endings(directory: str) -> CheckpointStore:
    return CheckpointStore(os.path.join(directory, Name.FITS))


def is_ending(checkpoint: Checkpoint) -> bool:
    """Returns whether it holds the weights that a call returned. Only a Controller's has a run."""
    return (
        os.path.basename(checkpoint.directory) == Name.FITS
        and CheckpointState.of(checkpoint).run is None
    )
