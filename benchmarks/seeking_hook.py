"""Sets the step count forward, so that a checkpoint of a late step need not be trained for."""

import gin

from controller.hooks.base import BuiltinHook


@gin.configurable
class Jump(BuiltinHook):
    def __init__(self, to=None):
        self._to = to

    def on_start(self, state):
        if self._to:
            self.run.trainer.step.assign(self._to)
            self.run.step = self._to
