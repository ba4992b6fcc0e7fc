"""Checks a traced step before it is run: that its devices can take it, and a restart repeat it."""

import logging

from controller.cluster import determinism
from controller.cluster.replicas import Replicas
from controller.compat import graphs, tf_private
from controller.engine.inputs.reader import TrainingReader
from controller.engine.step.train_step import TrainStep
from controller.engine.training import deterministic_ops, tpu
from controller.errors import ConfigError

_log = logging.getLogger("epicycle")


def require_runnable(
    step: TrainStep, reader: TrainingReader, replicas: Replicas, *, jit_compile: bool | str
) -> None:
    """Refuses a step that a TPU cannot run, or that a GPU cannot run deterministically if asked."""
    if replicas.kind == "TPU":
        tpu.require_runnable(step.function, reader, replicas.devices)
    if replicas.kind != "GPU":
        return
    if replicas.workers.is_chief:
        determinism.warn_if_off()
    uses_stock_kernels = not step.tracer.is_eager and jit_compile is not True
    if tf_private.is_deterministic() and uses_stock_kernels:
        deterministic_ops.check(step.function)


def unsaved_state(step: TrainStep) -> str | None:
    """Returns what of the step's state a restart would lose, or refuses if that is its result."""
    ops = step.tracer.op_types(step.function)
    if "LookupTableInsertV2" in ops:
        raise ConfigError(
            "The training step writes to a mutable lookup table, which no checkpoint holds, so a "
            "restart and an export would lose it. Keep that state in a variable."
        )
    random_ops = ", ".join(sorted(ops & graphs.STATEFUL_RANDOM_OPS))
    if not random_ops:
        return None
    _log.warning(
        "The training step uses random ops whose state cannot be saved (%s), so after a "
        "restart the weights will differ from an unbroken run's. To resume exactly, draw with "
        "tf.random.uniform or its like.",
        random_ops,
    )
    return f"its step has state that cannot be saved ({random_ops})"
