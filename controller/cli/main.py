"""The entry point of launch.py and of the `epicycle` command."""

import contextlib
import errno
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import controller
from controller import api
from controller.cli import blame_report, compare_report, flags, plan_report, status_report
from controller.display import console
from controller.errors import EpicycleError, Terminated
from controller.support import files, stopping

_log = logging.getLogger("epicycle")
_DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, *files.PASSING_ERRORS)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    with stopping.quitting_on_signals():
        sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Returns the exit code. An exception from the user's own code keeps its traceback."""
    if flags.wants_help(arguments):
        print(flags.help_text(os.path.basename(sys.argv[0])))
        return 0
    if "--version" in arguments:
        print(f"epicycle {controller.__version__}")
        return 0
    with console.printing_messages():
        try:
            return _run(flags.parse(arguments))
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


def _run(options: Any) -> int:
    mode, directory = options.mode, flags.model_dir(options)
    if mode == "status":
        return _show(api.status(directory), status_report.render, options)
    if mode == "compare":
        return _show(api.compare(directory), compare_report.render, options)
    recipe = api.ConfigSource(
        options.gin_file,
        options.gin_bindings,
        options.deeplab2_config,
        stored_in=options.model_dir and directory,
        show_tf_logs=options.show_tf_logs,
    )
    if mode in flags.TRAINING_MODES:
        trained = api.train(
            recipe,
            directory,
            evaluate=mode == "train_and_eval",
            fork_from=options.fork_from,
            checkpoint=options.checkpoint,
            accept_changes=options.accept_changes,
        )
        return stopping.EXIT_OUT_OF_TIME if trained.is_out_of_time else 0
    if mode == "sweep":
        return api.sweep(recipe, directory)
    if mode == "continuous_eval":
        return api.evaluate_continuously(recipe, directory)
    # Whatever the user's code prints must stay out of JSON.
    apart = contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout)
    if mode == "plan":
        with apart:
            report = api.plan(recipe, directory)
        return _show(report, plan_report.render, options)
    if mode == "blame":
        with apart:
            report = api.Run(directory, recipe).blame(options.checkpoint)
        return _show(report, blame_report.render, options)
    run, accept = api.Run(directory, recipe), {"accept_changes": options.accept_changes}
    if mode == "replay":
        run.replay(options.checkpoint)
    elif mode == "eval":
        run.evaluate(options.checkpoint, options.output, options.split, **accept)
    elif mode == "predict":
        run.predict(options.split, options.checkpoint, options.output, **accept)
    else:
        run.export(options.checkpoint, options.export_format, options.output, **accept)
    return 0


def _show(report: Any, render: Callable[[Any], str], options: Any) -> int:
    if options.json:
        strict = json.loads(json.dumps(report), parse_constant=lambda _: None)  # NaN is no JSON.
        console.show(json.dumps(strict, indent=2), sys.stdout)
    else:
        console.show(render(report), sys.stdout)
    return 0
