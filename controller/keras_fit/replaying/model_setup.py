"""Remembers how a model was set up for a call, since the script may change that for the next.

Between two phases a script thaws layers and compiles again. Both only change attributes of the
layers, the variables and the optimizers. So putting those attributes back gives the earlier setup,
whatever the Keras library and whatever a model's own `compile` keeps.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from controller.compat import keras_compat
from controller.engine.parts import ModelParts


@dataclasses.dataclass(frozen=True)
class _Attributes:
    """One object's attributes, and the items of those that are lists, which change in place."""

    holder: object
    values: dict[str, Any]
    items: dict[str, list[Any]]

    @classmethod
    def of(cls, holder: object) -> "_Attributes":
        values = dict(vars(holder))
        items = {name: list(value) for name, value in values.items() if type(value) is list}
        return cls(holder, values, items)

    def put_back(self) -> None:
        vars(self.holder).clear()
        vars(self.holder).update(self.values)
        for name, items in self.items.items():
            self.values[name][:] = items


class ModelSetup:
    """The attributes that a model's layers and optimizers have now. It holds no weight's value."""

    def __init__(self, holders: Sequence[object], variables: Sequence[keras.Variable]) -> None:
        self._attributes = [_Attributes.of(holder) for holder in holders]
        self._trainable = [(variable, variable.trainable) for variable in variables]

    @classmethod
    def of(cls, parts: ModelParts) -> "ModelSetup":
        """Returns the setup of a model whose training step has been traced."""
        optimizers = list(parts.optimizers.values())
        inner = keras_compat.distinct_parts(optimizers)
        holders = [parts.model, *parts.layers.values(), *optimizers, *inner]
        distinct = {id(holder): holder for holder in holders}
        # Keras 3 keeps `trainable` on each variable too.
        variables = parts.model.variables if keras_compat.is_keras3(parts.model) else []
        setup = cls(list(distinct.values()), variables)
        # The last call's History leads to its run, and so would keep every call's data in memory.
        setup._attributes[0].values.pop("history", None)
        return setup

    def as_it_is_now(self) -> "ModelSetup":
        """Returns the present setup of the same objects."""
        holders = [attributes.holder for attributes in self._attributes]
        return ModelSetup(holders, [variable for variable, _ in self._trainable])

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Gives the model this setup for the block, and then the one that it had."""
        present = self.as_it_is_now()
        try:
            self._put_back()
            yield
        finally:
            present._put_back()

    def _put_back(self) -> None:
        for attributes in self._attributes:
            attributes.put_back()
        for variable, is_trainable in self._trainable:
            variable.trainable = is_trainable
