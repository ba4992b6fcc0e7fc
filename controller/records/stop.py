"""An early stop, which holds across launches until the user changes a setting."""

import dataclasses
import hashlib
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from controller.policy.cadence import Cadence
from controller.policy.objective import Objective
from controller.records.config import Config

# The command line had hooks of these names, so a user's was known as "ProgressHook#2".
TAKEN_IN_FORMAT_1 = ("ConfigHook", "ProgressHook")


def as_json(period: int | Fraction | None) -> int | str | None:
    return str(period) if isinstance(period, Fraction) else period


@dataclasses.dataclass(frozen=True)
class Settings:
    """Those of a launch that bear on a stop. `cadences` are those of the user's hooks."""

    train_steps: int
    patience: int | None
    min_delta: float
    objective: Objective | None
    cadences: Mapping[str, Cadence]
    config: Config | None

    def stop(self, step: int, reason: str | None) -> "Stop | None":
        return None if reason is None else Stop(step, reason, self.as_json())

    def as_json(self) -> dict[str, Any]:
        return {
            "train_steps": self.train_steps,
            "patience": [self.patience, self.min_delta],
            "objective": self.objective and [self.objective.metric, self.objective.mode],
            "hooks": {
                name: [as_json(each.every_steps), each.every_secs, list(each.at_steps)]
                + [each.start] * bool(each.start)
                for name, each in self.cadences.items()
            },
            "config": self.config and [self.config.bindings, self.config.defaults],
        }

    def format_1_digest(self, stored: Config | None) -> str:
        """What format 1 would have recorded for these settings, beside that config.gin."""
        goal = self.objective
        words = goal and f"Objective(metric={goal.metric!r}, mode={goal.mode!r})"
        parts = [repr(sorted({**stored.defaults, **stored.bindings}.items()))] if stored else []
        parts.append(f"{self.patience} {self.min_delta} {words}")
        parts += [
            name
            + "#2" * (bool(stored) and name in TAKEN_IN_FORMAT_1)
            + f" Cadence(every_steps={each.every_steps}, every_secs={each.every_secs}, "
            f"at_steps={each.at_steps})"
            for name, each in self.cadences.items()
        ]
        return hashlib.sha256(repr([self.train_steps, *parts]).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Stop:
    step: int
    reason: str
    settings: Any  # From `Settings.as_json`, or in format 1 a digest.

    def holds(self, now: Settings, stored: Config | None) -> bool:
        """A setting that only one release knows of is no change."""
        if isinstance(self.settings, str):
            config, is_same = stored, self.settings == now.format_1_digest(stored)
        else:
            config = self.settings["config"] and Config((), *self.settings["config"])
            current = now.as_json() | {"config": self.settings["config"]}
            is_same = all(current.get(key, old) == old for key, old in self.settings.items())
        return is_same and not (config and now.config and now.config.changes_from(config))
