"""Reads an early stop of format 1, which recorded a digest in place of its settings."""

import hashlib
from collections.abc import Mapping

from controller.migration import names
from controller.types import Json


def upgraded_settings(
    recorded: Json, current: Mapping[str, Json], stored_config: list[Mapping[str, str]] | None
) -> Mapping[str, Json] | None:
    """Returns the settings that a stop was recorded with, or None if all it tells is they differ.

    A digest can only be confirmed, by taking the same digest of the current settings.

    Args:
      recorded: What the journal holds.
      current: This launch's settings, as the journal would hold them.
      stored_config: The bindings and the defaults in config.gin, if this launch has a config.
    """
    if not isinstance(recorded, str):
        return recorded
    if recorded != _digest(current, stored_config):
        return None
    return {**current, "config": stored_config}


def _digest(settings: Mapping[str, Json], stored_config: list[Mapping[str, str]] | None) -> str:
    """Returns what format 1 would have recorded, which was made of the reprs of its classes."""
    parts = [settings["train_steps"]]
    if stored_config:
        bindings, defaults = stored_config
        parts.append(repr(sorted({**defaults, **bindings}.items())))

    objective = None
    if settings["objective"]:
        metric, mode = settings["objective"]
        objective = f"Objective(metric={metric!r}, mode={mode!r})"
    patience, min_delta = settings["patience"]
    parts.append(f"{patience} {min_delta} {objective}")

    for name, (every_steps, every_secs, at_steps, *_) in settings["hooks"].items():
        # Only the command line stored a config, and only it had those hooks.
        if stored_config and name in names.HOOKS_OF_FORMAT_1:
            name += "#2"
        parts.append(
            f"{name} Cadence(every_steps={every_steps}, every_secs={every_secs}, "
            f"at_steps={tuple(at_steps)})"
        )
    return hashlib.sha256(repr(parts).encode()).hexdigest()
