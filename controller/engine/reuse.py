"""Says what carries over when one Experiment is built again, as it is in a notebook."""

import functools
import logging
from collections.abc import Iterable

import tensorflow as tf

from controller.compat.variables import VariableNamer
from controller.errors import ConfigError
from controller.hooks.base import Hook
from controller.support.messages import some
from controller.task import Task

_log = logging.getLogger("epicycle")


class Reuse:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._has_built = self._has_trained = False

    @functools.cached_property
    def _early(self) -> dict[str, tf.Variable]:
        """The variables that the Task had before its first `build_model`."""
        namer = VariableNamer()
        return namer.name_task(self._task) | namer.name_helpers()

    def require_none_early(self, replicas: int) -> None:
        early = self._early.items()
        lone = [key for key, each in early if not isinstance(each, tf.distribute.DistributedValues)]
        if lone and replicas > 1:
            raise ConfigError(
                f"The Task made {some(lone)} before the strategy started, so the replicas cannot "
                "each have a copy. Make them in build_model."
            )

    def before_training(self, hooks: Iterable[Hook], *, is_fresh: bool) -> None:
        carried = [some(self._early)] if self._early and self._has_built else []
        if self._has_trained and is_fresh:
            carried += [f"{type(each).__name__}'s state" for each in hooks if each.state_dict()]
        if carried and is_fresh:
            _log.warning(
                "This Experiment has been used before, and the new run inherits %s. Make a new "
                "Experiment for each run.",
                " and ".join(carried),
            )
        self._has_built = self._has_trained = True

    def before_loading(self) -> None:
        shared = [key for key, each in self._early.items() if each.trainable]
        if shared and self._has_built:
            _log.warning(
                "The Task made %s before build_model, so this load also changes them in every "
                "model that came from this Experiment.",
                some(shared),
            )
        self._has_built = True
