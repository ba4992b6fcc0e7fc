"""What the training step was traced with, and goes on computing with whatever a hook does."""

import logging

from controller.compat import adapted
from controller.engine.parts import ModelParts
from controller.support.messages import some

_log = logging.getLogger("epicycle")


class TracedConstants:
    """`tensors` are the adapted layers' states, which go into every checkpoint."""

    def __init__(self, parts: ModelParts) -> None:
        self.tensors = parts.adapted_tensors()
        self._parts, self._freezable = parts, parts.freezable()
        self._trainable = [each.trainable for each in self._freezable.values()]
        self._adapted = {
            path: (adapted.constant_of(layer), adapted.digest(adapted.state_of(layer)))
            for path, layer in parts.adaptable.items()
        }

    def warn_of_changes(self) -> None:
        """Cheap enough for every loop."""
        trainable = [each.trainable for each in self._freezable.values()]
        if trainable != self._trainable:
            flags = zip(self._freezable, trainable, self._trainable, strict=True)
            changed = [key for key, now, before in flags if now != before]
            self._trainable = trainable
            _log.warning(
                "Changing `trainable` during a run has no effect on %s, since the step is already "
                "traced. Freeze in build_model or initialize.",
                some(changed, "part", limit=3),
            )
        for path, (constant, digest) in self._adapted.items():
            layer = self._parts.adaptable[path]
            if adapted.constant_of(layer) is not constant:
                self._adapted[path] = adapted.constant_of(layer), digest
                if adapted.digest(adapted.state_of(layer)) != digest:
                    _log.warning(
                        "Adapting %s again has no effect on training or on checkpoints, since the "
                        "step is already traced. Adapt it once, to the training data.",
                        self._parts.describe(path),
                    )
