"""The entry point of launch.py and of the `epicycle` command."""

import io
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence

from controller.cli import console, flags, status
from controller.errors import EpicycleError
from controller.support import interruption

_log = logging.getLogger("epicycle")


def main() -> None:
    # Until training starts there is nothing to save. A container's first process would otherwise
    # ignore SIGTERM.
    for number in interruption.STOP_SIGNALS:
        signal.signal(number, interruption.quit_at_once)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Returns the exit code. An exception from the user's own code keeps its traceback."""
    began = time.monotonic()
    if flags.wants_help(arguments):
        print(flags.help_text(os.path.basename(sys.argv[0])))
        return 0
    with console.printing_messages():
        try:
            return _run(flags.parse(arguments), began)
        except EpicycleError as error:
            _log.error("%s", error.message)
            return error.exit_code


def _run(options: flags.Options, began: float) -> int:
    if options.mode == "status":
        report = status.gather(options.model_dir)
        text = json.dumps(report, indent=2) if options.json else status.render(report)
        console.show(text, sys.stdout)
        return 0

    from controller.cli.launcher import Launcher

    return Launcher(options, began).run()
