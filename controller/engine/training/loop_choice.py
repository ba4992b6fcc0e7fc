"""Chooses the kind of inner loop that suits a step and its devices."""

import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.engine.inputs.reader import TrainingReader
from controller.engine.kernels import tuning
from controller.engine.step.compilation import Mode
from controller.engine.step.train_step import TrainStep, Update
from controller.engine.tracer import Argument
from controller.engine.training.device_loop import DeviceLoop
from controller.engine.training.eager_loop import EagerLoop
from controller.engine.training.graph_loop import GraphLoop, InnerLoop
from controller.engine.training.python_loop import PythonLoop


def loop_over(
    update: Update,
    *,
    step: TrainStep,
    reader: TrainingReader,
    replicas: Replicas,
    mode: Mode | None,
    is_halted: tf.Variable,
    is_guarded: bool,
) -> InnerLoop:
    """Returns a loop that calls `update` on the reader's batches.

    Args:
      update: Takes `step`, with all that goes around each step.
      mode: How XLA is used.
      is_halted: Ends the loop early once it is true.
      is_guarded: Whether a bad step is undone, so that no later one may be under way by then.
    """
    if step.tracer.is_eager:
        return EagerLoop(update=update, step=step, reader=reader, is_halted=is_halted)
    if replicas.kind == "GPU":
        return DeviceLoop(
            update=update,
            step=step,
            reader=reader,
            replicas=replicas,
            is_halted=is_halted,
            may_run_ahead=not is_guarded,
        )
    # A loop in a graph would make a heavy step no quicker, but workers agree on a stop within one.
    is_plain = mode is Mode.OFF and replicas.kind == "CPU" and replicas.workers.count == 1
    if is_plain and tuning.is_heavy(step.function, reader.batch_size):
        traced = step.tracer.trace(update, Argument.batch_of(reader))
        tuned = tuning.tuned(traced, step.kernels, is_heavy=True)
        return PythonLoop(update=tuned, step=step, reader=reader, is_halted=is_halted)
    return GraphLoop(
        update=update,
        step=step,
        reader=reader,
        workers=replicas.workers,
        is_halted=is_halted,
        in_blocks=mode is Mode.BLOCK,
    )
