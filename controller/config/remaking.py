"""Makes an Experiment again, as one of a run's launches had it, but without its hooks."""

import dataclasses
from typing import TYPE_CHECKING, Any

from controller.config import origins
from controller.config.config_source import ConfigSource
from controller.records import stored_config
from controller.records.config import Config
from controller.records.timeline import Start

if TYPE_CHECKING:
    from controller.experiment import Experiment


def remake(
    directory: str, source: "Experiment | ConfigSource | None", start: Start
) -> "Experiment":
    assert start.config
    config = Config.parse(start.config)
    changes = {"hooks": [], "max_run_secs": None, **_as_it_ran(start, config)}
    if source is None or isinstance(source, ConfigSource):
        recipe = source or ConfigSource()
    elif isinstance(origins.of(source), origins.Arguments):
        return _in_python(source, config, changes)
    else:
        recipe = ConfigSource()
    ours = [f"Experiment.{name} = {value!r}" for name, value in changes.items()]
    if start.warm_start and recipe.given("WarmStart.checkpoint") is None:
        ours.append(f"WarmStart.checkpoint = {start.warm_start!r}")
    return dataclasses.replace(
        recipe,
        gin_files=(),
        deeplab2_config=None,
        bindings=[*_news(recipe, directory), *ours],
        stored_in=directory,
        stored_text=start.config,
    ).load(for_training=True)


def _as_it_ran(start: Start, config: Config) -> dict[str, Any]:
    """One process stands in for all workers."""
    then, changes = start.conditions, dict[str, Any]()
    if config.values().get("Experiment.strategy", "auto") in ("auto", "multi_worker", "slurm"):
        changes["strategy"] = "default" if then.get("replicas") == 1 else "auto"
    if then.get("replicas", 1) > 1 and changes:
        changes["strategy"] = "mirrored"
        changes["num_virtual_cpus"] = then["replicas"] if then["device"] == "CPU" else None
    return changes | ({"jit_compile": False} if then.get("XLA") == "off" else {})


def _news(recipe: ConfigSource, directory: str) -> list[str]:
    """Its bindings, but for those of a training command, which were only the last launch's."""
    stored = stored_config.read(directory) if recipe.gin_files else None
    last = stored.values() if stored else {}

    def is_new(binding: str) -> bool:
        given = ConfigSource(bindings=[binding]).given_values().items()
        return not given or any(name not in last or last[name] != value for name, value in given)

    return list(filter(is_new, recipe.bindings))


def _in_python(experiment: "Experiment", config: Config, changes: dict[str, Any]) -> "Experiment":
    from controller.experiment import Experiment

    values, differing = config.values(), config.changes_from(origins.of(experiment).config())
    then: dict[str, dict[str, Any]] = {"Experiment": {}, "Solver": {}}
    for change in differing:
        owner, _, name = change.setting.rpartition(".")
        if owner in then and change.new and "@" not in change.new:
            then[owner][name] = values[change.setting]
    solver = experiment.solver
    if then["Solver"]:
        solver = type(solver)(**solver.arguments | then["Solver"])
    changes = {**then["Experiment"], "solver": solver, **changes}
    return Experiment(**experiment.arguments | changes)
