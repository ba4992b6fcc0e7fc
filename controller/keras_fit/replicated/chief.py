"""The trainer of a call's chief, which passes on to the other workers what its callbacks change."""

import functools

import tensorflow as tf

from controller.cluster.workers import Workers
from controller.engine import checksums
from controller.engine.multi_worker import ChiefTrainer
from controller.keras_fit.trainer import FitTrainer


class ChiefFitTrainer(FitTrainer, ChiefTrainer):
    """Callbacks run on the chief alone. A rate or weights that they set must reach every worker."""

    _checksums_when_shared: dict[bool, str] | None = None

    def train(self, num_steps: tf.Tensor, *, keep_averages: bool = False) -> dict[str, float]:
        self.share_variables()
        averages = super().train(num_steps, keep_averages=keep_averages)
        self._checksums_when_shared = self._take_checksums()
        return averages

    def input_positions(self) -> dict[str, tf.Tensor]:
        self.share_variables()
        return super().input_positions()

    def share_variables(self) -> None:
        """Sends the other workers whatever has changed here alone."""
        now = self._take_checksums()
        before = self._checksums_when_shared or {}
        variables = {
            key: variable
            for key, variable in self.state.variables.items()
            if now[_is_scalar(variable)] != before.get(_is_scalar(variable))
        }
        if variables:
            _send(self.workers, variables)
        self._checksums_when_shared = now

    @functools.cached_property
    def _checksums(self) -> dict[bool, checksums.Checksum]:
        """One for the scalars, such as rates, which callbacks often set, and one for the rest."""
        variables = self.state.variables.values()
        return {
            is_scalar: checksums.Checksum(
                each for each in variables if _is_scalar(each) == is_scalar
            )
            for is_scalar in (True, False)
        }

    def _take_checksums(self) -> dict[bool, str]:
        return {is_scalar: checksum() for is_scalar, checksum in self._checksums.items()}


def _is_scalar(variable: tf.Variable) -> bool:
    return variable.shape.rank == 0


def _send(workers: Workers, variables: dict[str, tf.Variable]) -> None:
    """Sends one variable at a time, since each message is gathered on every worker."""
    workers.exchange(["assign", [list(variables)]])
    for variable in variables.values():
        workers.exchange_tensors([variable.read_value()])
