"""Lends a script's model to a replay, and gives it back as it was."""

import contextlib

import tensorflow as tf

from controller.compat import keras_compat
from controller.compat.variables import handles_of, tf_variable
from controller.engine.eager import counters
from controller.jobs.run_history import Loan
from controller.keras_fit.experiment import FitExperiment

_in_force: list["ModelLoan"] = []


class ModelLoan(Loan):
    """A replay's use of the model, the optimizers and the shuffles of one call.

    Two replays may be open at once on the same objects, as when two runs are compared. They then
    take turns: each has its own values put aside while the other's are in the variables.
    """

    def __init__(self, call: FitExperiment) -> None:
        self._call = call
        self._setup = call.model_setup
        trainer = call.trainer
        of_metrics = [each for metric in trainer.built.step.metrics for each in metric.variables]
        self._variables = [*trainer.state.saved.values(), *map(tf_variable, of_metrics)]
        self._shuffles = list(call.attempt.shuffles.values())
        self._identities = handles_of(self._variables) | set(map(id, call.attempt.shuffles))
        self._giving_back = contextlib.ExitStack()
        # The replay's own values and counts of shuffles, while another replay has its turn.
        self._values: list[tf.Tensor] = []
        self._counts: list[list[tf.Tensor]] = []

    def take(self) -> None:
        if self in _in_force:
            return
        for other in list(_in_force):
            if not self._identities.isdisjoint(other._identities):
                other._put_aside()
        self._borrow()
        if self._values:
            self._take_up_own_values()
        else:
            self._go_back_to_the_start()

    def close(self) -> None:
        self._giving_back.close()

    def _borrow(self) -> None:
        """Sets the model up as for the call, and arranges for all to be undone on `close`."""
        giving_back = self._giving_back
        trainer = self._call.trainer
        _in_force.append(self)
        giving_back.callback(_in_force.remove, self)
        giving_back.enter_context(self._setup.applied())
        giving_back.enter_context(self._call.model_restored())
        giving_back.enter_context(keras_compat.variables_restored(self._variables))
        if trainer.is_eager:
            giving_back.enter_context(counters.loads_undone(trainer.state.parts))
        for shuffles in self._shuffles:
            giving_back.callback(shuffles.restore, shuffles.save())

    def _go_back_to_the_start(self) -> None:
        """Gives the shuffles their first orders, and the optimizers the rates they were made with.

        A trainer would take a rate that a callback has since moved for a new setting.
        """
        for shuffles in self._shuffles:
            shuffles.rewind()
        optimizers = self._call.trainer.state.optimizers
        for key, value in optimizers.settings.items():
            optimizers.variables[key].assign(value)

    def _put_aside(self) -> None:
        self._setup = self._setup.as_it_is_now()
        self._values = [variable.read_value() for variable in self._variables]
        self._counts = [shuffles.save() for shuffles in self._shuffles]
        self.close()

    def _take_up_own_values(self) -> None:
        for variable, value in zip(self._variables, self._values, strict=True):
            variable.assign(value)
        for shuffles, counts in zip(self._shuffles, self._counts, strict=True):
            shuffles.restore(counts)
