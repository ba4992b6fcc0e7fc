"""Where an Experiment's settings came from: gin, or the arguments that Python gave it."""

import contextlib
import weakref
from typing import TYPE_CHECKING, Any

from controller.compat import gin_private
from controller.config.bindings import Bindings
from controller.records.config import Config
from controller.support import secrets

if TYPE_CHECKING:
    from controller.experiment import Experiment

_BINDINGS: "weakref.WeakKeyDictionary[Experiment, Bindings]" = weakref.WeakKeyDictionary()


class Arguments:
    """Offers what `Bindings` does, for an Experiment that was made in Python."""

    def __init__(self, experiment: "Experiment") -> None:
        self._experiment = experiment
        self._arguments: dict[str, dict[str, Any]] = {
            "controller.experiment.Experiment": experiment.arguments | {"solver": None},
            "controller.solver.solver.Solver": experiment.solver.arguments,
        }

    def applied(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def warn_of_unused(self) -> None:
        """Python has refused any argument that is unknown."""

    def config(self) -> Config:
        given: dict[str, str] = {}
        defaults: dict[str, str] = {}
        unstorable = []
        for selector, arguments in self._arguments.items():
            for parameter, default in gin_private.parameters(selector)[0].items():
                name = f"{selector.rpartition('.')[2]}.{parameter}"
                value = secrets.masked(name, arguments[parameter])
                if (text := gin_private.as_text(value)) is None:
                    unstorable.append(name)
                else:
                    (defaults if text == gin_private.as_text(default) else given)[name] = text
        return self._experiment.stored_config(Config((), given, defaults, tuple(unstorable)))


def noted(experiment: "Experiment", bindings: Bindings) -> "Experiment":
    _BINDINGS[experiment] = bindings
    return experiment


def of(experiment: "Experiment") -> Any:
    return _BINDINGS.get(experiment) or Arguments(experiment)
