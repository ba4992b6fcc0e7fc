"""Where a model's values came from."""

import dataclasses
from collections.abc import Mapping

from controller.checkpoints.manifest import Checkpoint


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOrigin:
    """What starting or loading a model found.

    Attributes:
      checkpoint: The checkpoint that was loaded. None for the model of step 0.
      warm_start: The prefix of the checkpoint that the weights of step 0 came from.
      set_by_initialize: The `trainable` flags that `Task.initialize` changed, by key.
      difference: How the model differs from the one that `checkpoint` recorded, if it does.
      renamed_features: From the names of features in `checkpoint` to their names now.
      base: A checksum of each weight as it was before any training, by key.
    """

    checkpoint: Checkpoint | None = None
    warm_start: str | None = None
    set_by_initialize: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    difference: str | None = None
    renamed_features: Mapping[str, str] = dataclasses.field(default_factory=dict)
    base: Mapping[str, str] = dataclasses.field(default_factory=dict)
