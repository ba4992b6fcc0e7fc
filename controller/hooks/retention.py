"""Prunes when scores change. Pruning after a save is part of that save."""

from controller.hooks.base import BuiltinHook, Stage, State
from controller.hooks.checkpoint import CheckpointHook


class RetentionHook(BuiltinHook):
    stage = Stage.RETENTION

    def on_start(self, state: State) -> None:
        self._pruned_revision = -1

    def at_boundary(self, due: bool) -> None:
        run = self.run
        saver = run.hooks.only(CheckpointHook)
        if run.is_ending or run.interruption:
            saver.wait()
        elif saver.is_saving or run.scores.revision == self._pruned_revision:
            return
        with run.timesheet.charging("saving"):
            run.store.delete(saver.doomed())
        self._pruned_revision = run.scores.revision
