"""What the training step was traced with, and goes on computing with whatever a hook does."""

from collections.abc import Mapping

import tensorflow as tf

from controller.compat import adapted
from controller.engine.parts import ModelParts
from controller.support.messages import some


class TracedConstants:
    """Remembers the `trainable` flags and the adapted layers' states as they were traced.

    Args:
      unkept: The states of the adapted layers that are neither in the model nor on the Task.

    Attributes:
      tensors: The adapted layers' states, which go into every checkpoint.
    """

    def __init__(self, parts: ModelParts, unkept: Mapping[str, tf.Tensor]) -> None:
        self.tensors = parts.adapted_tensors() | dict(unkept)
        self._parts = parts
        self._freezable = parts.freezable()
        self._trainable = [part.trainable for part in self._freezable.values()]
        layers = parts.adaptable.items()
        # Adapting replaces a layer's constant, which is far quicker to check than its digest.
        self._constants = {path: adapted.constant_of(layer) for path, layer in layers}
        self._digests = {path: adapted.digest(adapted.state_of(layer)) for path, layer in layers}

    def describe_freezing(self) -> str | None:
        """Says which `trainable` flags have changed since the trace, if any have."""
        flags = zip(self._freezable.items(), self._trainable, strict=True)
        changed = [key for (key, part), traced in flags if part.trainable != traced]
        if not changed:
            return None
        return f"A hook or a callback changed `trainable` of {some(changed, 'part', limit=3)}"

    def describe_adapting(self) -> str | None:
        """Says which layer has been adapted to other data since the trace, if any has."""
        for path, layer in self._parts.adaptable.items():
            constant = adapted.constant_of(layer)
            if constant is self._constants[path]:
                continue
            if adapted.digest(adapted.state_of(layer)) != self._digests[path]:
                return f"A hook or a callback adapted {self._parts.describe(path)} again"
            self._constants[path] = constant
        return None
