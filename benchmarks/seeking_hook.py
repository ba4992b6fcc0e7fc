"""Sets the step count forward, so that a checkpoint of a late step need not be trained for."""

import gin

from controller.engine.training.trainer import TaskTrainer

_train = TaskTrainer.train


@gin.configurable
def jump(trainer, num_steps, keep_averages=False, to=None):
    if to:
        trainer.step.assign(to)
    return _train(trainer, 1 if to else num_steps, keep_averages=keep_averages)


TaskTrainer.train = jump
