"""The training modes, on the chief and on the other workers."""

import contextlib
import logging
import time
import traceback
from collections.abc import Collection, Iterator, Sequence

import tensorflow as tf

from controller.checkpoints import manifest
from controller.cli import status
from controller.cli.flags import Options
from controller.cli.gin_binding import Bindings
from controller.cli.progress import ProgressHook
from controller.cluster import roles
from controller.cluster.heartbeat import Heartbeat, exit_now
from controller.errors import ConfigError, EpicycleError
from controller.experiment import Experiment, start_replicas
from controller.hooks.base import Hook
from controller.hooks.config import ConfigHook, refuse_another_experiment

_log = logging.getLogger("epicycle")


def train(
    options: Options,
    bindings: Bindings,
    import_folders: Sequence[str],
    stored_defaults: Collection[str],
    began: float,
) -> int:
    """Returns the exit code. With several workers, it ends the process instead."""
    directory = options.model_dir
    replicas, heartbeat = start_replicas()
    with _ending_together(heartbeat, replicas.workers.is_chief, bindings):
        with replicas.scope():
            experiment = Experiment(replicas)
        if heartbeat and not replicas.workers.is_chief:
            roles.follow(experiment.build_trainer(directory), directory, heartbeat)
        hooks: list[Hook] = [ConfigHook(bindings.config, import_folders), ProgressHook()]
        hooks += [roles.RelayHook(heartbeat)] if heartbeat else []
        evaluate = options.mode == "train_and_eval"
        controller = experiment.build_controller(directory, evaluate=evaluate, extra_hooks=hooks)
        _review_config(options, bindings, stored_defaults)
        result = controller.run(experiment.train_steps, startup_secs=time.monotonic() - began)
        _log.info("%s", status.render_ending(status.gather(directory), result.metrics))
    if heartbeat:
        heartbeat.dismiss_workers(result.exit_code)
        exit_now(result.exit_code)
    return result.exit_code


def _review_config(options: Options, bindings: Bindings, stored_defaults: Collection[str]) -> None:
    config = bindings.config()
    if options.is_default_dir and manifest.committed_steps(options.model_dir):
        refuse_another_experiment(config, options.model_dir)
    # The strategy was read ahead of the Experiment, which gin does not count as a use.
    bindings.warn_of_unused(ignoring={*stored_defaults, "Experiment.strategy"})
    for name in config.unstorable:
        _log.warning(
            "The value of %s cannot be stored in config.gin. To evaluate or export this run, "
            "the code that binds it must be imported again.",
            name,
        )


@contextlib.contextmanager
def _ending_together(
    heartbeat: Heartbeat | None, is_chief: bool, bindings: Bindings
) -> Iterator[None]:
    """Reports a worker's failure here, since its process cannot unwind in the usual way."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if heartbeat is None:
            raise
        exit_code = 1
        if isinstance(error, SystemExit) and not isinstance(error.code, str):
            exit_code = error.code or 0
        elif isinstance(error, EpicycleError):
            located = bindings.located(error) if isinstance(error, ConfigError) else error
            _log.error("%s", located.message)
            exit_code = error.exit_code
        elif isinstance(error, tf.errors.OpError) and "ollective" in error.message:
            _log.error(
                "Lost touch with a worker in the middle of a step: %s.", type(error).__name__
            )
        else:
            traceback.print_exc()
        if not is_chief:
            heartbeat.leave(exit_code)
        heartbeat.dismiss_workers(exit_code)
        exit_now(exit_code)
