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
from controller.records.journal import from_json


@dataclasses.dataclass(frozen=True)
class Fit:
    """One call.

    Attributes:
      last_epoch: Its argument `epochs`.
      settings: What else it was given, as text, to say what has changed.
    """

    epochs: Epochs
    last_epoch: int
    seed: int
    settings: dict[str, str]
    has_stopped_early: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Fit":
        if not (content := (checkpoint.read_state().get("trainer") or {}).get("fit")):
            raise ConfigError(
                f"{checkpoint.directory} holds a run that fit did not make. Use another model_dir."
            )
        return from_json(cls, content | {"epochs": from_json(Epochs, content["epochs"])})

    @property
    def train_steps(self) -> int:
        return self.epochs.start_of(self.last_epoch)

    def changes_to(self, settings: dict[str, str]) -> dict[str, str]:
        return {
            name: f"{name} was {self.settings[name]}, and is {settings[name]}"
            for name in sorted(settings.keys() & self.settings.keys())
            if settings[name] != self.settings[name]
        }

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def store_of_endings(directory: str) -> CheckpointStore:
    return CheckpointStore(os.path.join(directory, "fits"))
