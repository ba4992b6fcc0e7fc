"""The weights that a checkpoint was scored with, or the mean of several checkpoints'."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.engine.step import ema
from controller.errors import ConfigError


def put_in(variables: Mapping[str, tf.Variable], readers: Sequence[TensorReader]) -> None:
    """`variables` hold the last checkpoint's own weights already. Any that is no float stays."""
    last = readers[-1]
    floats = {k: v for k, v in variables.items() if v.dtype.is_floating and k in last.shapes}
    if len(readers) == 1:
        last.load({_key(last, k): v for k, v in floats.items() if _key(last, k) != k}, remedy="")
        return
    sums = dict.fromkeys(floats, tf.constant(0, tf.float64))
    for reader in readers:
        keys = {_key(reader, key): key for key in floats}
        for stored, key in keys.items():
            if problem := reader.misfit(stored, floats[key]):
                raise ConfigError(f"{reader.prefix} cannot be averaged with the rest: {problem}.")
        for stored, value in reader.read_many(keys):
            sums[keys[stored]] += tf.cast(value, tf.float64)
    for key, variable in floats.items():
        variable.assign(tf.cast(sums[key] / len(readers), variable.dtype))


def _key(reader: TensorReader, key: str) -> str:
    return ema.PREFIX + key if ema.PREFIX + key in reader.shapes else key
