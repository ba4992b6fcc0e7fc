"""Completes a user's list of hooks with the five that hold the Controller's own settings."""

from collections.abc import Iterable
from typing import Any, TypeVar

from controller.errors import ConfigError
from controller.hooks.base import Hook
from controller.hooks.checkpoint import CheckpointHook
from controller.hooks.dispatch import Hooks
from controller.hooks.early_stopping import EarlyStoppingHook
from controller.hooks.evaluation import EvalHook
from controller.hooks.keras_callbacks.adapter import KerasCallbacks
from controller.hooks.keras_callbacks.callback_states import CALLBACKS, flattened
from controller.hooks.plateau import PlateauHook
from controller.hooks.summary import SummaryHook
from controller.policy.cadence import UNSET
from controller.policy.durations import Scale
from controller.policy.objective import Objective
from controller.runners.listener import LoopListener
from controller.support import checks

BUILT_IN = (SummaryHook, CheckpointHook, EvalHook, EarlyStoppingHook, PlateauHook)

_Kind = TypeVar("_Kind", bound=Hook)


class HookSet(Hooks):
    """Takes hooks or their classes, since `@MyHook` is an easy slip for `@MyHook()`.

    Attributes:
      callbacks: The one hook that calls all Keras callbacks, if there are any.
      listener: That hook again, or else a listener that takes no notice.
    """

    def __init__(self, listed: Iterable[Any], objective: Objective | None) -> None:
        hooks = [hook() if isinstance(hook, type) else hook for hook in flattened(listed)]
        if callbacks := [hook for hook in hooks if isinstance(hook, CALLBACKS)]:
            hooks = [*(hook for hook in hooks if hook not in callbacks), KerasCallbacks(callbacks)]
        self.callbacks = next((hook for hook in hooks if isinstance(hook, KerasCallbacks)), None)
        self.listener = self.callbacks or LoopListener()
        for hook in hooks:
            if not isinstance(hook, Hook):
                raise checks.reject(
                    "Experiment.hooks", hook, "a list of hooks, such as [@MyHook()]"
                )
        self.summary, self.checkpoint = _sole(SummaryHook, hooks), _sole(CheckpointHook, hooks)
        self.evaluation, self.stopping = _sole(EvalHook, hooks), _sole(EarlyStoppingHook, hooks)
        self.plateau = _sole(PlateauHook, hooks)
        others = [hook for hook in hooks if not isinstance(hook, BUILT_IN)]
        judges = self.stopping, self.plateau
        super().__init__([self.summary, *others, self.checkpoint, self.evaluation, *judges])
        names = list(self.by_name)[: -len(judges)]
        self.summary_name, *self.other_names, self.checkpoint_name, self.evaluation_name = names
        patiences = {
            "EarlyStoppingHook": self.stopping.patience,
            "PlateauHook": self.plateau.patience,
        }
        for name, patience in patiences.items():
            if objective is None and patience:
                raise ConfigError(
                    f"{name}.patience needs an evaluation split and an Experiment.best_metric.",
                    setting=f"{name}.patience",
                )

    def count_steps(self, scale: Scale) -> None:
        super().count_steps(scale)
        for kind, cadence in self.callbacks.usual_cadences().items() if self.callbacks else ():
            for name, hook in self.by_name.items():
                if isinstance(hook, kind) and hook._cadence is UNSET:
                    self.cadences[name] = cadence

    def _cuts_loops(self, hook: Hook) -> bool:
        always = self.summary, self.checkpoint, self.evaluation, self.callbacks
        return hook in always or super()._cuts_loops(hook)


def _sole(kind: type[_Kind], hooks: list[Hook]) -> _Kind:
    found = [hook for hook in hooks if isinstance(hook, kind)]
    if len(found) > 1:
        raise ConfigError(
            f"A run has one {kind.__name__}, not {len(found)}. Its cadence may mix every_steps, "
            "every_secs and at_steps.",
            setting="Experiment.hooks",
        )
    return found[0] if found else kind()
