"""Checks that an optional library is installed."""

import importlib.util

from controller.errors import ConfigError


def require(module: str, extra: str, user: str) -> None:
    """Raises a ConfigError unless `module` is installed.

    Args:
      extra: The extra of Epicycle's that installs it.
      user: The feature that needs it, as the message should name it.
    """
    if importlib.util.find_spec(module) is None:
        raise ConfigError(
            f"{user} needs {module}, which is not installed. Install Epicycle's `{extra}` extra: "
            f"pip install '.[{extra}]' in its checkout."
        )
