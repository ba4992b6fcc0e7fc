"""An early stop, which holds across launches until the user changes a setting."""

import dataclasses
from collections.abc import Mapping
from fractions import Fraction

from controller.migration import stop as migration
from controller.policy.cadence import Cadence
from controller.policy.objective import Objective
from controller.records.config import Config
from controller.types import Json


@dataclasses.dataclass(frozen=True)
class StopSettings:
    """The settings of a launch that bear on a stop. `cadences` are those of the user's hooks."""

    train_steps: int
    patience: int | None
    min_delta: float
    objective: Objective | None
    cadences: Mapping[str, Cadence]
    config: Config | None

    def stop(self, step: int, reason: str | None) -> "Stop | None":
        """Returns a stop under these settings, or None if there is no reason for one."""
        return None if reason is None else Stop(step, reason, self.as_json())

    def as_json(self) -> dict[str, Json]:
        return {
            "train_steps": self.train_steps,
            "patience": [self.patience, self.min_delta],
            "objective": [self.objective.metric, self.objective.mode] if self.objective else None,
            "hooks": {name: _cadence_as_json(cadence) for name, cadence in self.cadences.items()},
            "config": _config_as_json(self.config),
        }


@dataclasses.dataclass(frozen=True)
class Stop:
    """An early stop as the journal records it. Its `settings` are from `StopSettings.as_json`."""

    step: int
    reason: str
    settings: Json

    def holds(self, now: StopSettings, stored: Config | None) -> bool:
        """Returns whether the settings are still those that the run stopped under.

        A setting that only one release knows of is no change.

        Args:
          stored: The run's config.gin, if this launch has a config too.
        """
        current = now.as_json()
        recorded = migration.upgraded_settings(self.settings, current, _config_as_json(stored))
        if recorded is None:
            return False
        shared_keys = (recorded.keys() & current.keys()) - {"config"}
        if any(current[key] != recorded[key] for key in shared_keys):
            return False
        if not (recorded["config"] and now.config):
            return True
        bindings, defaults = recorded["config"]
        return not now.config.changes_from(Config(imports=(), bindings=bindings, defaults=defaults))


def period_as_json(period: int | Fraction | None) -> int | str | None:
    """Returns a number of steps as JSON, in which a fraction is text such as "5/2"."""
    return str(period) if isinstance(period, Fraction) else period


def _cadence_as_json(cadence: Cadence) -> list[Json]:
    content = [period_as_json(cadence.every_steps), cadence.every_secs, list(cadence.at_steps)]
    return [*content, cadence.start] if cadence.start else content


def _config_as_json(config: Config | None) -> list[Mapping[str, str]] | None:
    return [config.bindings, config.defaults] if config else None
