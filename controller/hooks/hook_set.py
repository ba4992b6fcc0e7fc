"""Completes a user's list of hooks with the five that hold the Controller's own settings."""

from collections.abc import Iterable
from typing import TypeVar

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
from controller.policy.durations import StepConverter
from controller.policy.objective import Objective
from controller.runners.listener import LoopListener
from controller.support import checks

BUILT_IN = (SummaryHook, CheckpointHook, EvalHook, EarlyStoppingHook, PlateauHook)

_Kind = TypeVar("_Kind", bound=Hook)


class HookSet(Hooks):
    """All the hooks of a run, in the order in which they are called.

    Args:
      listed: The user's hooks and Keras callbacks. A class stands for an instance of it, since
        `@MyHook` is an easy slip for `@MyHook()`.
      objective: What `Experiment.best_metric` asks for, if anything.

    Attributes:
      summary, checkpoint, evaluation, stopping, plateau: The built-in hooks.
      other_names: The names of the hooks that are not built in.
      callbacks: The one hook that calls all Keras callbacks, if there are any.
      listener: That hook again, or else a listener that takes no notice.
    """

    def __init__(self, listed: Iterable[object], objective: Objective | None) -> None:
        hooks = _as_hooks(listed)
        self.callbacks = next((hook for hook in hooks if isinstance(hook, KerasCallbacks)), None)
        self.listener = self.callbacks or LoopListener()
        self.summary = _sole(SummaryHook, hooks)
        self.checkpoint = _sole(CheckpointHook, hooks)
        self.evaluation = _sole(EvalHook, hooks)
        self.stopping = _sole(EarlyStoppingHook, hooks)
        self.plateau = _sole(PlateauHook, hooks)
        others = [hook for hook in hooks if not isinstance(hook, BUILT_IN)]
        super().__init__(
            [self.summary, *others, self.checkpoint, self.evaluation, self.stopping, self.plateau]
        )
        self.summary_name = self._name_of(self.summary)
        self.other_names = [
            name for name, hook in self.by_name.items() if not isinstance(hook, BUILT_IN)
        ]
        self.checkpoint_name = self._name_of(self.checkpoint)
        self.evaluation_name = self._name_of(self.evaluation)
        if objective is None:
            _refuse_patience("EarlyStoppingHook", self.stopping.patience)
            _refuse_patience("PlateauHook", self.plateau.patience)

    def count_steps(self, scale: StepConverter) -> None:
        """Works out the cadences. Beside Keras callbacks, those left unset follow the epochs."""
        super().count_steps(scale)
        if not self.callbacks:
            return
        for kind, cadence in self.callbacks.usual_cadences().items():
            for name, hook in self.by_name.items():
                if isinstance(hook, kind) and hook._cadence is UNSET:
                    self.cadences[name] = cadence

    def _name_of(self, wanted: Hook) -> str:
        return next(name for name, hook in self.by_name.items() if hook is wanted)

    def _cuts_loops(self, hook: Hook) -> bool:
        always = (self.summary, self.checkpoint, self.evaluation, self.callbacks)
        return hook in always or super()._cuts_loops(hook)


def _as_hooks(listed: Iterable[object]) -> list[Hook]:
    """Returns the user's hooks, followed by one that holds any Keras callbacks."""
    items = [item() if isinstance(item, type) else item for item in flattened(listed)]
    if callbacks := [item for item in items if isinstance(item, CALLBACKS)]:
        items = [item for item in items if item not in callbacks]
        items.append(KerasCallbacks(callbacks))
    for item in items:
        if not isinstance(item, Hook):
            raise checks.reject("Experiment.hooks", item, "a list of hooks, such as [@MyHook()]")
    return items


def _refuse_patience(hook_name: str, patience: int | None) -> None:
    if patience:
        raise ConfigError(
            f"{hook_name}.patience needs an evaluation split and an Experiment.best_metric.",
            setting=f"{hook_name}.patience",
        )


def _sole(kind: type[_Kind], hooks: list[Hook]) -> _Kind:
    """Returns the one hook of this kind, or a new one with its defaults."""
    found = [hook for hook in hooks if isinstance(hook, kind)]
    if len(found) > 1:
        raise ConfigError(
            f"A run has one {kind.__name__}, not {len(found)}. Its cadence may mix every_steps, "
            "every_secs and at_steps.",
            setting="Experiment.hooks",
        )
    return found[0] if found else kind()
