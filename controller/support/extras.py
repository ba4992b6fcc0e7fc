"""The optional libraries."""

import importlib.util

from controller.errors import ConfigError


def require(module: str, extra: str, user: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ConfigError(
            f"{user} needs {module}, which is not installed. Install Epicycle's `{extra}` extra: "
            f"pip install '.[{extra}]' in its checkout."
        )
