"""What the training step was traced with, and goes on computing with whatever a hook does."""

import logging

from controller.compat import adapted
from controller.engine.parts import ModelParts
from controller.support.messages import some

_log = logging.getLogger("epicycle")


class TracedConstants:
    """Remembers the `trainable` flags and the adapted layers' states as they were traced.

    Attributes:
      tensors: The adapted layers' states, which go into every checkpoint.
    """

    def __init__(self, parts: ModelParts) -> None:
        self.tensors = parts.adapted_tensors()
        self._parts = parts
        self._freezable = parts.freezable()
        self._trainable = [part.trainable for part in self._freezable.values()]
        layers = parts.adaptable.items()
        # Adapting replaces a layer's constant, which is far quicker to check than its digest.
        self._constants = {path: adapted.constant_of(layer) for path, layer in layers}
        self._digests = {path: adapted.digest(adapted.state_of(layer)) for path, layer in layers}

    def warn_of_changes(self) -> None:
        """Warns once of each change that the step ignores. It is cheap enough for every loop."""
        self._warn_of_freezing()
        self._warn_of_adapting()

    def _warn_of_freezing(self) -> None:
        trainable = [part.trainable for part in self._freezable.values()]
        if trainable != self._trainable:
            flags = zip(self._freezable, trainable, self._trainable, strict=True)
            changed = [key for key, now, before in flags if now != before]
            self._trainable = trainable
            _log.warning(
                "Changing `trainable` during a run has no effect on %s, since the step is already "
                "traced. Freeze in build_model or initialize.",
                some(changed, "part", limit=3),
            )

    def _warn_of_adapting(self) -> None:
        for path, layer in self._parts.adaptable.items():
            constant = adapted.constant_of(layer)
            if constant is self._constants[path]:
                continue
            self._constants[path] = constant
            if adapted.digest(adapted.state_of(layer)) != self._digests[path]:
                _log.warning(
                    "Adapting %s again has no effect on training or on checkpoints, since the "
                    "step is already traced. Adapt it once, to the training data.",
                    self._parts.describe(path),
                )
