"""Says how to make an Experiment again in another process, with some settings changed."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from controller.config import config_source
from controller.config.config_source import ConfigSource
from controller.errors import ConfigError

if TYPE_CHECKING:
    from controller.experiment import Experiment

Settings = Mapping[str, Any]  # Values for the Experiment and the Solver, by their names in gin.


class Recipe(Protocol):
    """Can be pickled, and then makes the Experiment once."""

    def make(self, settings: Settings) -> "Experiment":
        """Returns the Experiment, with these settings in the place of its own."""


@dataclasses.dataclass(frozen=True)
class _FromGin:
    source: ConfigSource

    def make(self, settings: Settings) -> "Experiment":
        self.source.override({name: repr(value) for name, value in settings.items()}, "tune")
        return self.source.load(for_training=True)


@dataclasses.dataclass(frozen=True)
class _FromPython:
    """An Experiment's arguments.

    Attributes:
      bindings: Whatever the script has bound in gin itself, as text.
    """

    arguments: dict[str, Any]
    solver_class: type
    solver_arguments: dict[str, Any]
    bindings: str

    def make(self, settings: Settings) -> "Experiment":
        import gin

        from controller.experiment import Experiment

        gin.parse_config(self.bindings)
        solver = self.solver_class(**self.solver_arguments | _of_owner("Solver", settings))
        arguments = self.arguments | _of_owner("Experiment", settings) | {"solver": solver}
        return Experiment(**arguments)


def of(experiment: "Experiment | ConfigSource") -> Recipe:
    """Returns the recipe for an Experiment, or for the gin files that describe one."""
    if isinstance(experiment, ConfigSource):
        source: ConfigSource | None = experiment
    else:
        source = config_source.source_of(experiment)
    if source:
        _require_one_machine(source.all_values().get("Experiment.strategy"))
        return _FromGin(source)
    import gin

    assert not isinstance(experiment, ConfigSource)
    _require_one_machine(experiment.arguments["strategy"])
    return _FromPython(
        arguments=experiment.arguments | {"hooks": [], "solver": None},
        solver_class=type(experiment.solver),
        solver_arguments=experiment.solver.arguments,
        bindings=gin.config_str(),
    )


def _require_one_machine(strategy: object) -> None:
    if strategy in ("multi_worker", "slurm"):
        raise ConfigError(
            f"tune runs on one machine, and Experiment.strategy is {strategy!r}. Set that to "
            "'auto' for it, and Experiment.batch_size to one worker's share.",
            setting="Experiment.strategy",
        )


def _of_owner(owner: str, settings: Settings) -> dict[str, Any]:
    """Returns the settings of the Experiment or of the Solver, by the names of its parameters."""
    prefix = f"{owner}."
    return {
        name.removeprefix(prefix): value
        for name, value in settings.items()
        if name.startswith(prefix)
    }
