"""What a checkpoint's manifest holds beside its tensors."""

import dataclasses

from controller.checkpoints.manifest import Checkpoint
from controller.migration import checkpoint_state as migration
from controller.records.journal import from_json
from controller.types import Json


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointState:
    """All that a launch needs to go on from a checkpoint, other than tensors.

    Attributes:
      trainer: The trainer's own state. A Task's trainer keeps a `TrainerRecord` here.
      hooks: Each hook's encoded `state_dict`, by the hook's name.
      metrics: The encoded training averages since the last summary.
      evaluation_due: Whether an evaluation fell due on this step.
      evaluation_reported: Whether hooks have been told of this step's evaluation.
      rate_multiplier: The multiplier of the learning rate that hooks have set.
      summary_pending: Whether steps have been taken that are in no summary.
      spike: The largest jump of the loss since the last summary.
      secs_waited: For each hook with `every_secs`, how long it has waited since its last call.
      provenance: The code, settings and data that the launch had.
      run: A copy of the journal. Only the checkpoints that a Controller saves have one.
      is_proven: False for a replayed step that no recorded digest has confirmed.
    """

    trainer: Json = None
    hooks: dict[str, Json] = dataclasses.field(default_factory=dict)
    metrics: Json = None
    evaluation_due: bool = False
    evaluation_reported: bool = False
    rate_multiplier: float = 1.0
    summary_pending: bool = False
    spike: Json = None
    secs_waited: dict[str, float] | None = None
    provenance: Json = None
    run: Json = None
    is_proven: bool = True

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "CheckpointState":
        """Reads the state from the checkpoint's manifest."""
        return from_json(cls, migration.upgraded(checkpoint))

    def as_json(self) -> dict[str, Json]:
        return {name: value for name, value in vars(self).items() if value is not None}
