"""The Experiment that takes the steps of a call of `controller.fit` again."""

import copy

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.hooks.keras_callbacks.callback_states import is_a
from controller.keras_fit.arguments import FitArguments
from controller.keras_fit.attempts import Attempt
from controller.keras_fit.callbacks.backups import Backups
from controller.keras_fit.experiment import FitExperiment
from controller.keras_fit.replaying import first_data
from controller.keras_fit.trainer import FitTrainer
from controller.records.acceptance import Acceptance


class ReplayExperiment(FitExperiment):
    """Has a call's arguments, without its hooks and callbacks. Its trainer needs a `ModelLoan`."""

    def __init__(self, call: FitExperiment) -> None:
        super().__init__(
            given=_arguments_for_a_replay(call),
            call_record=copy.deepcopy(call.call_record),
            checkpoint=None,
            description=call.describe_task(),
            attempt=Attempt(),
            backups=Backups([], directory=""),
            replicas=call.replicas,
        )

    def build_trainer(self, model_dir: str, acceptance: Acceptance | None = None) -> FitTrainer:
        """Builds a trainer from the checkpoint that the replayer has put in `model_dir`."""
        self._checkpoint: Checkpoint | None = CheckpointStore(model_dir).newest_intact()
        return super().build_trainer(model_dir, acceptance)


def _arguments_for_a_replay(call: FitExperiment) -> FitArguments:
    """Returns a copy of the call's arguments, so that nothing of the call's own is changed."""
    given = copy.copy(call.given)
    given.hooks = []
    # This one is never called. It only has checkpoints hold the averages that it would score.
    given.callbacks = [each for each in given.callbacks if is_a(each, "SwapEMAWeights")]
    data = {**given.data, "train": first_data.for_a_replay(call.attempt.first_data)}
    given.data = data
    given.task = given.task.with_data(data)
    return given
