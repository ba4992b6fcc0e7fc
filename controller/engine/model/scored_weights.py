"""Loads the weights that a checkpoint was scored with, or the mean of several checkpoints'."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.engine.step import ema
from controller.errors import ConfigError


def put_in(variables: Mapping[str, tf.Variable], readers: Sequence[TensorReader]) -> None:
    """Assigns the scored weights to variables that already hold the last checkpoint's own.

    A variable that is no float stays as it is.
    """
    last = readers[-1]
    floats = {
        key: variable
        for key, variable in variables.items()
        if variable.dtype.is_floating and key in last.shapes
    }
    if len(readers) == 1:
        _load_moving_averages(floats, last)
    else:
        _load_mean(floats, readers)


def _load_moving_averages(variables: Mapping[str, tf.Variable], reader: TensorReader) -> None:
    averaged = {
        ema.PREFIX + key: variable
        for key, variable in variables.items()
        if ema.PREFIX + key in reader.shapes
    }
    reader.load(averaged, remedy="")


def _load_mean(variables: Mapping[str, tf.Variable], readers: Sequence[TensorReader]) -> None:
    sums = dict.fromkeys(variables, tf.constant(0, tf.float64))
    for reader in readers:
        keys = {_scored_key(reader, key): key for key in variables}
        for scored_key, key in keys.items():
            if problem := reader.misfit(scored_key, variables[key]):
                raise ConfigError(f"{reader.prefix} cannot be averaged with the rest: {problem}.")
        for scored_key, value in reader.read_many(keys):
            sums[keys[scored_key]] += tf.cast(value, tf.float64)
    for key, variable in variables.items():
        variable.assign(tf.cast(sums[key] / len(readers), variable.dtype))


def _scored_key(reader: TensorReader, key: str) -> str:
    """Returns the key of a weight's moving average if the checkpoint has one, or else its own."""
    return ema.PREFIX + key if ema.PREFIX + key in reader.shapes else key
