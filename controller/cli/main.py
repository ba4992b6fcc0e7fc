"""The entry point of launch.py and of the `epicycle` command."""

import contextlib
import errno
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence

from absl.flags import FlagValues

import controller
from controller import api
from controller.cli import (
    blame_report,
    compare_report,
    diff_report,
    flags,
    plan_report,
    status_report,
)
from controller.display import console, inspection
from controller.errors import EpicycleError, Terminated
from controller.support import files, stopping, text
from controller.types import Json

_log = logging.getLogger("epicycle")
_DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, *files.TRANSIENT_ERRORS)


def main() -> None:
    """Runs the command line, and ends the process with its exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    with stopping.quitting_on_signals():
        sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Does what the `arguments` ask, and returns the exit code.

    Epicycle's own errors and trouble with the disk become a message. An exception from the user's
    own code keeps its traceback.
    """
    if flags.wants_help(arguments):
        print(flags.help_text(os.path.basename(sys.argv[0])))
        return 0
    if "--version" in arguments:
        print(f"epicycle {controller.__version__}")
        return 0
    with console.printing_messages():
        try:
            return _run_mode(flags.parse(arguments))
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except Terminated as stop:
            return int(stop.code or 0)
        except EpicycleError as error:
            _log.error("%s", error.message)
            return error.exit_code
        except OSError as error:
            if error.errno not in _DISK_TROUBLE and not isinstance(error, TimeoutError):
                raise
            _log.error("%s", error)
            return 1


def _run_mode(options: FlagValues) -> int:
    """Calls the API for `--mode`, and returns the exit code."""
    mode = options.mode
    directory = flags.model_dir(options)
    if mode == "status":
        return _print_report(api.status(directory), status_report.render, options)
    if mode == "compare":
        return _print_report(api.compare(directory), compare_report.render, options)

    source = api.ConfigSource(
        gin_files=options.gin_file,
        bindings=options.gin_bindings,
        deeplab2_config=options.deeplab2_config,
        stored_in=directory if options.model_dir else None,
        show_tf_logs=options.show_tf_logs,
    )
    if mode in flags.TRAINING_MODES:
        return _train(source, directory, options)
    if mode == "sweep":
        return api.sweep(source, directory)
    if mode == "tune":
        with _keeping_json_clean(options):
            tuning = api.tune(source, max_memory_gb=options.max_memory_gb)
        return _print_report(tuning.report, lambda _: f"\n{tuning}", options)
    if mode == "continuous_eval":
        return api.evaluate_continuously(source, directory)
    if mode == "plan":
        with _keeping_json_clean(options):
            report = api.plan(source, directory)
        return _print_report(report, plan_report.render, options)
    if mode == "blame":
        with _keeping_json_clean(options):
            report = api.Run(directory, source).blame(options.checkpoint)
        return _print_report(report, blame_report.render, options)
    if mode == "inspect":
        return _inspect(api.Run(directory, source), options)
    if mode == "diff":
        return _diff(api.Run(directory, source), options)
    _use_checkpoint(api.Run(directory, source), options)
    return 0


def _train(source: api.ConfigSource, directory: str, options: FlagValues) -> int:
    trained = api.train(
        source,
        directory,
        evaluate=options.mode == "train_and_eval",
        fork_from=options.fork_from,
        checkpoint=options.checkpoint,
        accept_changes=options.accept_changes,
    )
    return stopping.EXIT_OUT_OF_TIME if trained.is_out_of_time else 0


def _use_checkpoint(trained: api.Run, options: FlagValues) -> None:
    """Replays, evaluates, predicts with or exports the checkpoint that `--checkpoint` names."""
    if options.mode == "replay":
        trained.replay(options.checkpoint)
    elif options.mode == "eval":
        trained.evaluate(
            options.checkpoint,
            output=options.output,
            split=options.split,
            accept_changes=options.accept_changes,
        )
    elif options.mode == "predict":
        trained.predict(
            options.split,
            checkpoint=options.checkpoint,
            output=options.output,
            accept_changes=options.accept_changes,
        )
    else:
        trained.export(
            options.checkpoint,
            format=options.export_format,
            output=options.output,
            accept_changes=options.accept_changes,
        )


def _inspect(trained: api.Run, options: FlagValues) -> int:
    first, last = api.parse_steps(options.checkpoint)
    with _keeping_json_clean(options):
        report = api.inspection_report(trained, first, last, options.output)
    return _print_report(report, inspection.render, options)


def _diff(trained: api.Run, options: FlagValues) -> int:
    # Bindings that come with gin files are this run's own. Others, as of moved data, are for both.
    bindings = [] if options.gin_file else options.gin_bindings
    source = api.ConfigSource(bindings=bindings, show_tf_logs=options.show_tf_logs)
    with _keeping_json_clean(options):
        report = trained.diff(api.Run(options.other, source))
    return _print_report(report, diff_report.render, options)


def _keeping_json_clean(options: FlagValues) -> contextlib.AbstractContextManager[object]:
    """Returns a context that, under `--json`, sends whatever the user's code prints to stderr."""
    return contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout)


def _print_report(report: Json, render: Callable[[Json], str], options: FlagValues) -> int:
    """Prints a report as JSON or as text, and returns the exit code of success."""
    if options.json:
        console.show(text.as_strict_json(report, indent=2), sys.stdout)
    else:
        console.show(render(report), sys.stdout)
    return 0
