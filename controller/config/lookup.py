"""Finds the configurable that a name in a gin file means, or says what is wrong with the name."""

from collections.abc import Collection, Sequence

from controller.compat import gin_private
from controller.compat.gin_private import Key, Reference
from controller.config import imports
from controller.config.script import Binding, SourceLine
from controller.migration import names
from controller.support import checks

# Settings that users look for in the wrong place, and the right one.
_BELONGS_ELSEWHERE = {
    "Solver.training_number_of_steps": "Experiment.train_steps",
    "Solver.train_steps": "Experiment.train_steps",
    "Solver.learning_rate": "Solver.base_learning_rate",
    "Solver.precision": "Experiment.precision",
    "Controller.train_steps": "Experiment.train_steps",
    "Experiment.steps_per_loop": "Controller.steps_per_loop",
    "Experiment.model_dir": "the flag --model_dir",
}


class NameLookup:
    """Looks names up in gin's registry, once a script's modules have been imported.

    Args:
      imported: The modules that the script imports.
      folders: Where the user's modules are, to suggest one that it should import.
    """

    def __init__(self, imported: Collection[str], folders: Sequence[str]) -> None:
        self._imported = imported
        self._folders = folders

    def key_of(self, binding: Binding) -> Key:
        """Returns gin's key for a binding, or raises if it names no parameter that exists."""
        if not binding.parameter:
            return Key.of_macro(binding.name)
        selector = self._selector(binding.selector, binding.place)
        known, takes_more = gin_private.parameters(selector)
        if binding.parameter in known or takes_more:
            return Key(binding.scope, selector, binding.parameter)
        if elsewhere := _BELONGS_ELSEWHERE.get(f"{binding.selector}.{binding.parameter}"):
            remedy = f"Use {elsewhere}."
        else:
            listing = f"It has {', '.join(known) or 'none'}."
            remedy = checks.did_you_mean(binding.parameter, known) or listing
        raise binding.place.error(
            f"{binding.selector} has no parameter {binding.parameter!r}. {remedy}"
        )

    def resolved(self, value: object, place: SourceLine) -> object:
        """Returns a binding's value with gin's own references in place of ours."""
        if isinstance(value, Reference):
            return gin_private.resolve(self._checked(value, place))
        if isinstance(value, dict):
            return {
                self.resolved(key, place): self.resolved(item, place) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return type(value)(self.resolved(item, place) for item in value)
        return value

    def _checked(self, reference: Reference, place: SourceLine) -> Reference:
        """Returns the reference under a name that gin knows, which a stored one may not have."""
        if reference.macro:
            return reference
        selector = self._selector(reference.selector, place)
        if gin_private.matching_selectors(reference.selector) == [selector]:
            return reference
        return reference.with_selector(gin_private.short_name(selector))

    def _selector(self, name: str, place: SourceLine) -> str:
        matches = gin_private.matching_selectors(name)
        if len(matches) == 1:
            return matches[0]
        namesakes = gin_private.matching_selectors(name.rpartition(".")[2])
        as_once_meant = names.selector_today(name, namesakes)
        if as_once_meant and place.is_stored:
            return as_once_meant
        if matches:
            raise place.error(f"{name} is ambiguous. Write {' or '.join(sorted(matches))}.")
        if as_once_meant:
            raise place.error(f"{name} has moved. Write {gin_private.short_name(as_once_meant)}.")
        raise place.error(f"Nothing configurable is named {name}. {self._remedy_for_unknown(name)}")

    def _remedy_for_unknown(self, name: str) -> str:
        module = imports.module_defining(name, self._folders)
        if module and module not in self._imported:
            return f"Add the line: import {module}"
        if module and not module.startswith("controller."):
            return f"Put @gin.configurable above it in {module}."
        suggestion = checks.did_you_mean(name, gin_private.registered_names())
        return f"{suggestion} If it is yours, add an `import` line for its module.".strip()
