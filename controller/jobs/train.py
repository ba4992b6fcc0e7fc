"""Trains an Experiment, on the chief and on the other workers."""

import contextlib
import functools
import logging
import math
import os
import time
from collections.abc import Callable

from controller.checkpoints import manifest, store
from controller.cluster.heartbeat import ending_together
from controller.config import origins
from controller.display import progress, summary
from controller.engine import multi_worker
from controller.engine.training.trainer import TaskTrainer, require_task_state
from controller.errors import ConfigError
from controller.experiment import Experiment
from controller.hooks import steering
from controller.jobs import provenance
from controller.loop import watchdog
from controller.loop.edits import Edits
from controller.records import status, stored_config
from controller.records.acceptance import Acceptance
from controller.records.config import Config
from controller.records.fork import Fork
from controller.records.provenance import Provenance
from controller.records.ranking import selection
from controller.support import locks
from controller.support.messages import some
from controller.support.stopping import StopToken

_log = logging.getLogger("epicycle")


Comparer = Callable[[Provenance, manifest.Checkpoint | None, TaskTrainer], Edits]


def train(
    experiment: Experiment,
    directory: str,
    *,
    evaluate: bool,
    is_default_dir: bool,
    began: float,
    fork: Fork | None = None,
    accept_changes: bool = False,
    compare: Comparer = provenance.find_edits,
) -> int:
    """Returns the exit code. With several workers, it ends the process instead."""
    origin, replicas = origins.of(experiment), experiment.replicas
    heartbeat = replicas.heartbeat
    deadline = began + (experiment.max_run_secs or math.inf)
    limits = watchdog.Limits(lambda: time.monotonic() >= deadline, experiment.stall_secs)
    with ending_together(heartbeat), origin.applied():
        if fork and replicas.workers.is_chief:
            _make_fork(fork, directory)
        hooks = steering.describe(experiment.hooks)
        replicas.workers.exchange(None)  # The others wait for its files.
        with watchdog.watching(limits, StopToken(halt=lambda: None)):
            trainer = experiment.build_trainer(directory, Acceptance(accept_changes))
        if heartbeat and not replicas.workers.is_chief:
            multi_worker.FollowingWorker(trainer, directory).obey()
        with watchdog.watching(limits, StopToken(halt=lambda: None)):
            # A trainer that does not evaluate still prunes by best_metric, so that is checked.
            is_scored = evaluate or experiment.objective
            evaluators = experiment.build_evaluators(trainer) if is_scored else {}
            controller = experiment.build_controller(
                trainer, evaluators, directory, evaluate=evaluate
            )
        config = origin.config()  # Only now are the defaults that were used known.
        if is_default_dir and manifest.committed_steps(directory):
            _refuse_another_experiment(config, directory)
        origin.warn_of_unused()
        if heartbeat:
            heartbeat.on_signal = controller.interrupt
        per_epoch = float(experiment.epoch.if_known or 0)

        def find_edits(checkpoint: manifest.Checkpoint | None) -> Edits:
            now = provenance.describe(experiment, trainer, evaluators, hooks, config)
            return compare(now, checkpoint, trainer)

        with contextlib.closing(trainer.feed):
            result = controller.run(
                experiment.train_steps,
                startup_secs=time.monotonic() - began,
                config=config,
                display=functools.partial(progress.showing_training, trainer, directory, per_epoch),
                find_edits=find_edits,
            )
        _log.info("%s", summary.render(status.gather(directory), result.metrics))
    if heartbeat:
        heartbeat.end(result.exit_code)
    return result.exit_code


def _make_fork(fork: Fork, directory: str) -> None:
    checkpoint = selection.select(fork.parent, str(fork.step), None)
    require_task_state(checkpoint)
    with locks.training_lock(directory):
        record = fork.write(directory, checkpoint)
        bests = [selection.select(fork.parent, str(step), None) for step in fork.best_steps()]
        for each in (*bests, checkpoint):
            store.copy(each, directory, each.read_state() | {"run": record.copy_for_checkpoint()})
    _log.info("Forked from %s.", checkpoint.prefix)
    saved = manifest.list_checkpoints(fork.parent)[0][-1:]
    lost = [name for each in saved for name in each.read_state()["hooks"]]
    if lost and checkpoint.directory != fork.parent:
        _log.warning(
            "A replay holds no state of hooks, so %s start afresh, and the fork may differ from "
            "its parent.",
            some(lost, "hook"),
        )


def _refuse_another_experiment(config: Config, directory: str) -> None:
    """Keeps two experiments from merging in a directory that the user did not name."""
    earlier = stored_config.read(directory)
    changes = config.changes_from(earlier) if earlier else []
    if others := [each for each in changes if not config.keeps_the_experiment(each.setting)]:
        raise ConfigError(
            f"{directory} holds a run with other settings:"
            + "".join(f"\n  {each}" for each in others)
            + "\nPass --model_dir=<a new directory> to start another run, or "
            f"--model_dir={os.path.relpath(directory)} to go on with this one."
        )
