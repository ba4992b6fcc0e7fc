"""Works out the step after which each variable first trains, for those that do not from step 0."""

import dataclasses
from collections.abc import Collection, Mapping

from controller.checkpoints.tensors import TensorReader
from controller.compat.variables import handles_of
from controller.engine.parts import ModelParts
from controller.engine.step import optimizer_state


@dataclasses.dataclass(frozen=True)
class History:
    """What a checkpoint shows of when its variables began to train.

    Attributes:
      step: The checkpoint's.
      first_steps: By key. None stands for a variable that `Solver.freeze` holds for good.
      with_slots: The keys of the variables that its optimizers have slots for.
    """

    step: int = 0
    first_steps: Mapping[str, int | None] = dataclasses.field(default_factory=dict)
    with_slots: Collection[str] = ()

    @classmethod
    def of(cls, step: int, saved: TensorReader, first_steps: Mapping[str, int | None]) -> "History":
        return cls(step, first_steps, optimizer_state.owners_of_slots(saved.shapes))

    def going_on(
        self, parts: ModelParts, frozen: Collection[str], unfreeze_at: int | None
    ) -> dict[str, int | None]:
        """Returns `first_steps` for a launch that goes on from here."""
        found = dict(self.first_steps)
        if not ((frozen or self.step) and parts.model_weights()):  # It may not be built yet.
            return found
        trainable = handles_of(parts.model.trainable_variables)
        for key, variable in parts.model_weights().items():
            first = found.get(key, 0)
            lacks_slots = bool(self.with_slots) and key not in self.with_slots
            is_untrained = lacks_slots or first is None or first > self.step
            if trainable.isdisjoint(handles_of([variable])):
                found.pop(key, None)
            elif key in frozen and unfreeze_at is None:
                found[key] = None
            elif key in frozen and (is_untrained or key not in found):
                found[key] = max(unfreeze_at or 0, self.step if is_untrained else 0)
            elif is_untrained:
                found[key] = self.step
        return found
