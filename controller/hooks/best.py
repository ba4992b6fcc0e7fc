"""Saves a new best that no checkpoint cadence would."""

from controller.hooks.base import BuiltinHook, Stage
from controller.hooks.checkpoint import CheckpointHook


class BestHook(BuiltinHook):
    stage = Stage.BEST

    def at_boundary(self, due: bool) -> None:
        run = self.run
        if run.step not in run.scores.history:
            return
        saver = run.hooks.only(CheckpointHook)
        if saver.saved_step != run.step:
            ranked = run.scores.rank([*run.store.checkpoints, run.step])
            if run.step in ranked[: saver.retention.keep_best]:
                saver.save()
