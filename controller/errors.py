"""Defines the errors whose message says all, so that the command line shows no traceback."""

import re

# Every control code but the tab and the new line, and the codes that reverse the direction of text.
_CONTROL_CODES = re.compile("[\\x00-\\x08\\x0b-\\x1f\\x7f-\\x9f\\u202a-\\u202e\\u2066-\\u2069]")


def printable(text: str) -> str:
    """Escapes control codes, so that a cell or a file's name cannot drive the terminal."""
    return _CONTROL_CODES.sub(lambda match: ascii(match[0])[1:-1], text)


class EpicycleError(Exception):
    """The base of the errors that Epicycle explains to the user.

    Attributes:
      exit_code: What the command line exits with.
      message: The message as it was given. gin appends to `str(error)`.
      setting: The gin parameter at fault, so that its file and line can be shown.
    """

    exit_code: int
    # This stops AutoGraph from wrapping the error when it is raised inside a traced step.
    ag_pass_through = True

    def __init__(self, message: str, *, setting: str | None = None) -> None:
        super().__init__(printable(message))
        self.message = message
        self.setting = setting


class ConfigError(EpicycleError, ValueError):
    """A setting or an input is wrong, and launching again will not help."""

    exit_code = 2


class RunError(EpicycleError, RuntimeError):
    """The run cannot go on: it diverged, or its files cannot be written or read."""

    exit_code = 1


class Diverged(RunError):
    """The loss or a weight is no longer finite.

    Attributes:
      began_at: The step at which the loss began to blow up, if it did so before.
    """

    began_at: int | None = None


class Terminated(SystemExit):
    """The run was stopped and saved. `code` is 128 + a signal's number, or 75 if time ran out."""


class DamagedCheckpoint(RunError):
    """A checkpoint's files are not those that were committed."""


class FileError(RunError, OSError):
    """A file could not be read or written. It exits 2 if another try would fail likewise."""


class WriteError(FileError):
    """A file could not be written."""
