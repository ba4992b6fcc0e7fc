"""Remembers where an Experiment's settings came from: gin, or the arguments that Python gave it."""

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


class PythonArguments:
    """Offers what `Bindings` does, for an Experiment that was made in Python."""

    def __init__(self, experiment: "Experiment") -> None:
        self._experiment = experiment
        self._arguments: dict[str, dict[str, Any]] = {
            "controller.experiment.Experiment": experiment.arguments | {"solver": None},
            "controller.solver.solver.Solver": experiment.solver.arguments,
        }

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """Does nothing, since there is nothing to bind."""
        return contextlib.nullcontext()

    def set_aside(self) -> contextlib.AbstractContextManager[None]:
        """Does nothing, since there is nothing to set aside."""
        return contextlib.nullcontext()

    def warn_of_unused(self) -> None:
        """Does nothing, since Python has refused any argument that is unknown."""

    def non_defaults(self) -> dict[str, str]:
        """Returns the arguments that differ from their parameter's default."""
        return dict(self.config().bindings)

    def config(self) -> Config:
        """Returns the arguments of the Experiment and of its Solver, as gin would have them."""
        given = {}
        defaults = {}
        unstorable = []
        for selector, arguments in self._arguments.items():
            parameters, _ = gin_private.parameters(selector)
            for parameter, default in parameters.items():
                name = f"{selector.rpartition('.')[2]}.{parameter}"
                text = gin_private.as_text(secrets.masked(name, arguments[parameter]))
                if text is None:
                    unstorable.append(name)
                elif text == gin_private.as_text(default):
                    defaults[name] = text
                else:
                    given[name] = text
        config = Config(imports=(), bindings=given, defaults=defaults, unstorable=tuple(unstorable))
        return self._experiment.stored_config(config)


def noted(experiment: "Experiment", bindings: Bindings) -> "Experiment":
    """Remembers that these bindings made the Experiment, and returns it."""
    _BINDINGS[experiment] = bindings
    return experiment


def of(experiment: "Experiment") -> Bindings | PythonArguments:
    """Returns the bindings that made the Experiment, or else its arguments."""
    return _BINDINGS.get(experiment) or PythonArguments(experiment)
