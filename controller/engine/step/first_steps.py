"""Works out the step after which each variable first trains, for those that do not from step 0."""

import dataclasses
from collections.abc import Collection, Mapping

from controller.checkpoints.tensors import TensorReader
from controller.compat.variables import handles_of
from controller.engine.parts import ModelParts
from controller.engine.step import optimizer_state


@dataclasses.dataclass(frozen=True)
class FreezeHistory:
    """What a checkpoint shows of when its variables began to train.

    Attributes:
      step: The checkpoint's step.
      first_steps: By key, the step after which each variable first trains. None stands for a
        variable that `Solver.freeze` holds for good.
      with_slots: The keys of the variables that its optimizers have slots for.
    """

    step: int = 0
    first_steps: Mapping[str, int | None] = dataclasses.field(default_factory=dict)
    with_slots: Collection[str] = ()

    @classmethod
    def of(
        cls, step: int, saved: TensorReader, first_steps: Mapping[str, int | None]
    ) -> "FreezeHistory":
        """Returns the history of a checkpoint, given its tensors and what its record says."""
        return cls(step, first_steps, optimizer_state.owners_of_slots(saved.shapes))

    def going_on(
        self, parts: ModelParts, frozen: Collection[str], unfreeze_at: int | None
    ) -> dict[str, int | None]:
        """Returns `first_steps` for a launch that goes on from here."""
        first_steps = dict(self.first_steps)
        if not frozen and not self.step:
            return first_steps
        weights = parts.model_weights()
        if not weights:  # The model may not be built yet.
            return first_steps
        trainable = handles_of(parts.model.trainable_variables)
        for key, variable in weights.items():
            if trainable.isdisjoint(handles_of([variable])):
                first_steps.pop(key, None)
            elif key not in frozen:
                if self._is_untrained(key):
                    first_steps[key] = self.step
            elif unfreeze_at is None:
                first_steps[key] = None
            elif self._is_untrained(key):
                first_steps[key] = max(unfreeze_at, self.step)
            else:
                first_steps.setdefault(key, unfreeze_at)
        return first_steps

    def _is_untrained(self, key: str) -> bool:
        """Returns whether a variable had not begun to train by the checkpoint's step."""
        first_step = self.first_steps.get(key, 0)
        lacks_slots = bool(self.with_slots) and key not in self.with_slots
        return lacks_slots or first_step is None or first_step > self.step
