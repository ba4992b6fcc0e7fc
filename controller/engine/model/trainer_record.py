"""What a Task's trainer keeps in a checkpoint's manifest."""

import dataclasses
from collections.abc import Mapping

from controller.checkpoints.manifest import Checkpoint
from controller.errors import ConfigError
from controller.migration import format_2_fit
from controller.records.checkpoint_state import CheckpointState
from controller.records.journal import from_json
from controller.types import Json


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainerRecord:
    """The part of a Task's state that is no tensor.

    Attributes:
      batch_size: That of one worker. It is None if no Task saved the checkpoint.
      xla: How XLA compiled the step, as the value of a `compilation.Mode`.
      kernels: Those of the step, as the value of a `Kernels`.
      threads: How many threads an op had in the run's first launch.
      is_onednn_on: Whether TensorFlow itself used oneDNN in that launch.
      data: An outline of each split that is a source.
      first_steps: By key, the step after which each variable first trains, unless that is 0.
      set_by_initialize: The `trainable` flags that `Task.initialize` changed, by key.
      averaged: The names of the training averages.
      optimizer_settings: The optimizers' settings as they were configured, by key.
      slot_order: A digest of the order of the optimizers' slots.
      can_be_replayed: False if a script made the model, so that no config can make it again.
      why_outdated: What a hook had changed that the traced step could not follow, and the remedy.
      base: A checksum of each weight as it was before any training, by key.
    """

    batch_size: int | None = None
    xla: str | None = None
    kernels: str = "stock"
    threads: int | None = None
    is_onednn_on: bool | None = None
    data: Mapping[str, Json] = dataclasses.field(default_factory=dict)
    first_steps: Mapping[str, int | None] = dataclasses.field(default_factory=dict)
    set_by_initialize: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    averaged: list[str] = dataclasses.field(default_factory=list)
    optimizer_settings: Mapping[str, float] = dataclasses.field(default_factory=dict)
    slot_order: str | None = None
    can_be_replayed: bool = True
    why_outdated: str | None = None
    base: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "TrainerRecord":
        """Reads a checkpoint's record, which is empty if no Task saved it."""
        content = CheckpointState.of(checkpoint).trainer or {}
        return from_json(cls, format_2_fit.upgraded_trainer_state(content))

    @classmethod
    def required_of(cls, checkpoint: Checkpoint) -> "TrainerRecord":
        """Reads a checkpoint's record, and refuses a checkpoint that no Task saved."""
        record = cls.of(checkpoint)
        if record.batch_size is None:
            raise ConfigError(f"{checkpoint.prefix} was not saved from a Task.")
        return record

    def as_json(self) -> dict[str, Json]:
        return dict(vars(self))
