"""Keras's `Model.fit`, on a run directory."""

import functools
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

from controller.api.run import Run
from controller.api.training import stop_for
from controller.display.console import printing_messages
from controller.errors import ConfigError, Diverged
from controller.support import checks, files, locks
from controller.types import Callback, Model, Nest

_Fit = TypeVar("_Fit", bound=Callable[..., Callback])


def _through_own_fit(fit: _Fit) -> _Fit:
    """Has a model's own `fit` run first, and `fit` take the place of its `super().fit`.

    It is a decorator since that method needs the arguments as they were written, without defaults.
    """

    @functools.wraps(fit)
    def dispatch(model: Model, *args: Any, **kwargs: Any) -> Callback:
        _require_tensorflow_backend()
        from controller.keras_fit.overrides import own_fit  # It loads TensorFlow.

        if own_fit.applies_to(model):
            return own_fit.run(fit, model, args, kwargs)
        return fit(model, *args, **kwargs)

    return cast(_Fit, dispatch)


@_through_own_fit
def fit(
    model: Model,
    x: Nest = None,
    y: Nest = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: object = None,
    validation_split: float = 0.0,
    validation_data: Nest = None,
    shuffle: bool = True,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Nest = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Collection[int] = 1,
    *,
    model_dir: str | os.PathLike[str],
    accept_changes: bool = False,
    fork_from: Run | str | os.PathLike[str] | None = None,
    checkpoint: str | int | None = None,
    **settings: Any,
) -> Callback:
    """Trains as `model.fit` would, and resumes from `model_dir` when the script is run again.

    Args:
      model_dir: The run directory. It holds all of a script's calls, in order.
      accept_changes: Use a checkpoint although the model or the data has changed.
      fork_from: Another run of `fit`, whose `checkpoint` this call goes on from. It takes that
        step's weights, optimizer state, place in the data and History.
      settings: `Experiment`'s, such as `hooks`, `best_metric` and `max_run_secs`.

    Returns:
      Keras's `History`, over all launches. Its `run` is the `Run`. For a model with a `fit` of its
      own, it is what that returns.

    Raises:
      KeyboardInterrupt: After Ctrl-C, once the run is saved.
      SystemExit: After SIGTERM, SIGUSR1, SIGHUP or `max_run_secs`, once the run is saved.
    """
    arguments = checks.arguments(locals())
    directory = files.checkpoint_directory(arguments.pop("model_dir"))
    accept_changes = checks.boolean("accept_changes", arguments.pop("accept_changes"))
    del arguments["fork_from"], arguments["checkpoint"]
    locks.refuse_second_trainer(directory)
    with printing_messages():
        # These load TensorFlow, which importing this module must not.
        from controller.hooks.keras_callbacks import missing_results
        from controller.keras_fit import attempts
        from controller.keras_fit.arguments import FitArguments
        from controller.keras_fit.call import FitCall
        from controller.keras_fit.callbacks.history import empty_history
        from controller.keras_fit.replaying import forks
        from controller.keras_fit.run import FitRun

        given = FitArguments(**arguments)
        given.task.is_within_fit = True
        forking = forks.forking(
            fork_from, checkpoint, given=given, directory=directory, accept_changes=accept_changes
        )
        with (
            forking,
            attempts.attempting(given) as attempt,
            missing_results.set_aside(given.callbacks),
        ):
            call = FitCall(
                given,
                directory,
                attempt,
                accept_changes=accept_changes,
                is_fork=fork_from is not None,
            )
            try:
                exit_code = call.run()
            except Diverged:
                if call.experiment:  # Nothing is returned, so the run is left on the model.
                    history = call.experiment.callbacks.history(model, initial_epoch)
                    history.run = FitRun(directory, call.experiment, ending=None)
                raise
            if exit_code:
                raise stop_for(exit_code)
    if call.experiment is None:  # It had no epochs to train.
        history = empty_history(model)
        history.run = Run(directory)
        return history
    history = call.experiment.callbacks.history(model, initial_epoch)
    history.run = FitRun(directory, call.experiment, call.ending)
    return history


def _require_tensorflow_backend() -> None:
    import keras

    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise ConfigError(
            f"Keras is on its {backend} backend, and Epicycle trains with TensorFlow. Set "
            "KERAS_BACKEND=tensorflow before Keras is imported."
        )
