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

_Arguments = dict[str, Any]


def remake(
    directory: str, source: "Experiment | ConfigSource | None", start: Start
) -> "Experiment":
    """Returns the Experiment that the launch of `start` trained.

    Args:
      source: What the user has given now. It supplies what a stored config cannot hold, such as
        secrets or a Task that was made in Python.
    """
    assert start.config
    config = Config.parse(start.config)
    overrides = {"hooks": [], "max_run_secs": None, **_devices_as_they_were(start, config)}
    if source is None:
        source = ConfigSource()
    elif not isinstance(source, ConfigSource):
        if isinstance(origins.of(source), origins.PythonArguments):
            return _remake_in_python(source, config, overrides)
        source = ConfigSource()
    our_bindings = [f"Experiment.{name} = {value!r}" for name, value in overrides.items()]
    if start.warm_start and source.given("WarmStart.checkpoint") is None:
        our_bindings.append(f"WarmStart.checkpoint = {start.warm_start!r}")
    as_launched = dataclasses.replace(
        source,
        gin_files=(),
        deeplab2_config=None,
        bindings=[*_new_bindings(source, directory), *our_bindings],
        stored_in=directory,
        stored_text=start.config,
    )
    return as_launched.load(for_training=True)


def _devices_as_they_were(start: Start, config: Config) -> _Arguments:
    """Returns the arguments that give the launch's replicas, XLA and kernels, in one process."""
    conditions = start.conditions
    overrides: _Arguments = {}
    if config.values().get("Experiment.strategy", "auto") in ("auto", "multi_worker", "slurm"):
        if conditions.get("replicas", 1) > 1:
            is_on_cpus = conditions["device"] == "CPU"
            overrides["strategy"] = "mirrored"
            overrides["num_virtual_cpus"] = conditions["replicas"] if is_on_cpus else None
        else:
            overrides["strategy"] = "default" if conditions.get("replicas") == 1 else "auto"
    if conditions.get("XLA") == "off":
        overrides["jit_compile"] = False
    if conditions.get("kernels") == "stock":
        overrides["fast_kernels"] = False
    return overrides


def _new_bindings(source: ConfigSource, directory: str) -> list[str]:
    """Returns the user's bindings, but for a training command's, which were the last launch's."""
    stored = stored_config.read(directory) if source.gin_files else None
    last = stored.values() if stored else {}

    def is_new(binding: str) -> bool:
        given = ConfigSource(bindings=[binding]).given_values().items()
        return not given or any(name not in last or last[name] != value for name, value in given)

    return list(filter(is_new, source.bindings))


def _remake_in_python(
    experiment: "Experiment", config: Config, overrides: _Arguments
) -> "Experiment":
    """Returns a copy of the Experiment with the plain values that `config` has."""
    from controller.experiment import Experiment

    values = config.values()
    as_stored: dict[str, _Arguments] = {"Experiment": {}, "Solver": {}}
    for change in config.changes_from(origins.of(experiment).config()):
        owner, _, name = change.setting.rpartition(".")
        if owner in as_stored and change.new and "@" not in change.new:
            as_stored[owner][name] = values[change.setting]
    solver = experiment.solver
    if as_stored["Solver"]:
        solver = type(solver)(**solver.arguments | as_stored["Solver"])
    arguments = {**experiment.arguments, **as_stored["Experiment"], "solver": solver, **overrides}
    return Experiment(**arguments)
