"""Sets the step count forward, so that a checkpoint of a late step need not be trained for."""

import gin

from controller.engine.training.trainer import TaskTrainer

_take_steps = TaskTrainer.take_steps


@gin.configurable
def jump(trainer, num_steps, to=None):
    if to:
        trainer.step.assign(to)
    _take_steps(trainer, 1 if to else num_steps)


TaskTrainer.take_steps = jump
