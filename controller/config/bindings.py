"""Checks a script's names, hands its bindings to gin, and traces errors back to their lines."""

import collections
import contextlib
import inspect
import logging
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import gin

from controller.compat import gin_private
from controller.compat.gin_private import MACRO, Key, Reference
from controller.config import imports
from controller.config.script import Binding, Script, SourceLine
from controller.errors import ConfigError, RunError
from controller.records.config import Config
from controller.support import checks, secrets
from controller.support.secrets import MASK, without_credentials

_log = logging.getLogger("epicycle")

_MOVED = {
    "Solver.training_number_of_steps": "Experiment.train_steps",
    "Solver.train_steps": "Experiment.train_steps",
    "Solver.learning_rate": "Solver.base_learning_rate",
    "Solver.precision": "Experiment.precision",
    "Controller.train_steps": "Experiment.train_steps",
    "Experiment.steps_per_loop": "Controller.steps_per_loop",
    "Experiment.model_dir": "the flag --model_dir",
}
_SWEEP = "controller.sweeps.settings.Sweep"
# Its credentials are dropped, and not masked, since the environment can stand in for them.
_TRACKING_URIS = {("controller.hooks.mlflow.MLflowHook", "tracking_uri")}

_in_use = threading.RLock()


class Bindings:
    """One experiment's. They are gin's only within `applied`, so a process can hold several."""

    def __init__(self, script: Script, folders: Sequence[str], stored: Config | None) -> None:
        """`stored` is the run's own config, if the script is that. Its defaults may be gone."""
        self._script, self._folders, self._stored = script, folders, stored
        self._optional = stored.defaults if stored else {}
        self._by_key: dict[Key, Binding] = {}
        self._for_sweep: list[Binding] = []
        self._trackers: set[Key] = set()
        imports.import_all(script.imports, folders)
        self._state = gin_private.copy_of_state()
        with self.applied():
            for binding in script.bindings:
                self._bind(binding)
            for key, binding in self._by_key.items():
                self._check_macros(binding, [key[0]] if key[1] == MACRO else [])
        holders = [each for key, each in self._by_key.items() if key in self._trackers]
        self._trackers |= self._macros_behind([*holders, *self._for_sweep])
        self._uses_of_macros: dict[Key, set[str]] = collections.defaultdict(set)
        for binding in self._by_key.values():
            self._name_macros(binding.name, binding.value)

    def _name_macros(self, name: str, value: Any) -> None:
        """Notes the names under which each macro is used, since they may show it to be secret."""
        if isinstance(value, dict):
            for key, each in value.items():
                self._name_macros(name if secrets.is_secret_name(name) else str(key), each)
        elif isinstance(value, list | tuple):
            for each in value:
                self._name_macros(name, each)
        for macro in _macros_in(value) if isinstance(value, Reference) else ():
            self._uses_of_macros[key := (macro, MACRO, "value")].add(name)
            if key in self._by_key:
                self._name_macros(name, self._by_key[key].value)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Also traces what goes wrong to a gin line."""
        if not _in_use.acquire(blocking=False):
            raise RunError("Another thread is using gin's bindings, which are global. Wait for it.")
        try:
            with gin_private.swapped_in(self._state):
                yield
        except ConfigError as error:
            raise self._located(error) from error.__cause__
        except (RuntimeError, TypeError) as error:
            if missing := _missing_bindings(error, self._stored):
                raise missing from error
            raise
        finally:
            _in_use.release()

    def _bind(self, binding: Binding) -> None:
        secrets.masked(binding.name, binding.value)  # From now on no message shows it.
        if binding.name in self._optional and MASK in repr(binding.value):
            return  # The code still has that default.
        try:
            key = self._key(binding)
        except ConfigError:
            if binding.name not in self._optional:
                raise
        else:
            if key[1:] in _TRACKING_URIS:
                self._trackers.add(key)
            if key[1] == _SWEEP:  # Its mode reads them itself, and they describe no one run.
                self._for_sweep.append(binding)
                return
            gin.bind_parameter(key, self._resolved(binding.value, binding.place))
            self._by_key[key] = binding

    def _as_text(self, key: Key, value: Any) -> str | None:
        if key in self._trackers and isinstance(value, str):
            value = without_credentials(value)
        for name in (_name(key), *self._uses_of_macros.get(key, ())):
            value = secrets.masked(name, value)
        return gin_private.as_text(value)

    def require_secrets(self, *, calls_hooks: bool) -> None:
        """Refuses a stored config whose secrets have not been given again."""
        from controller.hooks.base import Hook

        def is_needed(key: Key) -> bool:
            owner = gin.get_configurable(key[1])
            return calls_hooks or not (inspect.isclass(owner) and issubclass(owner, Hook))

        needed = [each for key, each in self._by_key.items() if key[1] != MACRO and is_needed(key)]
        needed += [self._by_key[key] for key in self._macros_behind(needed) if key in self._by_key]
        if missing := [each.name for each in needed if MASK in repr(each.value)]:
            flags = "".join(f'\n    --gin_bindings="{name} = ..."' for name in sorted(missing))
            raise ConfigError(
                f"A run does not store secrets. Give them again, by --gin_file or with:{flags}"
            )

    def _macros_behind(self, bindings: Iterable[Binding]) -> set[Key]:
        keys = {(name, MACRO, "value") for each in bindings for name in _macros_in(each.value)}
        definitions = [self._by_key[key] for key in keys if key in self._by_key]
        return keys | (self._macros_behind(definitions) if definitions else set())

    def config(self) -> Config:
        """Every binding, and the defaults of whatever has been called so far."""
        bound = gin_private.bound()
        bindings = {_name(key): self._as_text(key, value) for key, value in bound.items()}
        defaults = {
            _name(key): self._as_text(key, value)
            for key, value in gin_private.used().items()
            if key[1] != "gin.constant" and not any(_reaches(each, key) for each in bound)
        }
        return Config(
            imports=tuple(self._script.imports),
            bindings={name: text for name, text in bindings.items() if text},
            defaults={name: text for name, text in defaults.items() if text},
            unstorable=tuple(name for name, text in bindings.items() if not text),
            import_folders=tuple(self._folders),
        )

    def non_defaults(self) -> dict[str, str]:
        """The bindings that differ from their parameter's default."""
        chosen = {}
        for key, value in gin_private.bound().items():
            default = gin_private.parameters(key[1])[0].get(key[2], inspect.Parameter.empty)
            text = self._as_text(key, value)
            if text is None or value != default:
                chosen[_name(key)] = text or "(set from Python)"
        return dict(sorted(chosen.items()))

    def _unused(self) -> list[Binding]:
        # The strategy is read ahead of the Experiment, which gin does not count as a use.
        ignoring = {*self._optional, "Experiment.strategy"}
        used = [*gin_private.used(), *self._macros_behind(self._for_sweep)]
        return [
            binding
            for key, binding in self._by_key.items()
            if binding.name not in ignoring and not any(_applies(key, each) for each in used)
        ]

    def warn_of_unused(self) -> None:
        macros = [key[0] for key in gin_private.used() if key[1] == MACRO]
        for binding in self._unused():
            near = "" if binding.parameter else checks.did_you_mean(binding.name, macros)
            _log.warning("%s", f"{binding.place}: nothing has used {binding.name}. {near}".strip())
        for name in self.config().unstorable:
            _log.warning(
                "The value of %s cannot be stored in config.gin. To evaluate or export this run, "
                "the code that binds it must be imported again.",
                name,
            )

    def _located(self, error: ConfigError) -> ConfigError:
        """Adds the line that set the error's setting, or the macro behind it."""
        found = [
            binding
            for (_, selector, parameter), binding in self._by_key.items()
            if error.setting in (binding.name, f"{selector.rpartition('.')[2]}.{parameter}")
        ]
        if not found:
            return error
        # Among several scopes, the one whose value the message quotes.
        binding = max(reversed(found), key=lambda each: f"not {each.value!r}." in error.message)
        while isinstance(binding.value, Reference) and binding.value.text.startswith("%"):
            if (key := (binding.value.text[1:], MACRO, "value")) not in self._by_key:
                break
            binding = self._by_key[key]
        return binding.place.error(error.message)

    def _key(self, binding: Binding) -> Key:
        if not binding.parameter:
            return binding.name, MACRO, "value"
        selector = self._selector(binding.selector, binding.place)
        known, takes_more = gin_private.parameters(selector)
        if binding.parameter not in known and not takes_more:
            moved = _MOVED.get(f"{binding.selector}.{binding.parameter}")
            remedy = f"Use {moved}." if moved else checks.did_you_mean(binding.parameter, known)
            raise binding.place.error(
                f"{binding.selector} has no parameter {binding.parameter!r}. "
                + (remedy or f"It has {', '.join(known) or 'none'}.")
            )
        return binding.scope, selector, binding.parameter

    def _selector(self, name: str, place: SourceLine) -> str:
        matches = gin_private.matching_selectors(name)
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise place.error(f"{name} is ambiguous. Write {' or '.join(sorted(matches))}.")
        module = imports.module_defining(name, self._folders)
        if module and module not in self._script.imports:
            remedy = f"Add the line: import {module}"
        elif module and not module.startswith("controller."):
            remedy = f"Put @gin.configurable above it in {module}."
        else:
            remedy = checks.did_you_mean(name, gin_private.registered_names())
            remedy += " If it is yours, add an `import` line for its module."
        raise place.error(f"Nothing configurable is named {name}. {remedy.strip()}")

    def _resolved(self, value: Any, place: SourceLine) -> Any:
        if isinstance(value, Reference):
            if value.text.startswith("@"):
                self._selector(value.text.strip("@()").rpartition("/")[2], place)
            return gin_private.resolve(value)
        if isinstance(value, dict):
            return dict(self._resolved(list(value.items()), place))
        if isinstance(value, list | tuple):
            return type(value)(self._resolved(item, place) for item in value)
        return value

    def _check_macros(self, binding: Binding, through: list[str]) -> None:
        defined = [key[0] for key in gin_private.bound() if key[1] == MACRO]
        for name in _macros_in(binding.value):
            if name in through:
                raise binding.place.error(f"%{name} is defined in terms of itself.")
            if name not in defined and not gin_private.is_constant(name):
                remedy = checks.did_you_mean(name, defined) or f"Add a binding: {name} = ..."
                raise binding.place.error(f"%{name} has no value. {remedy}")
            if definition := self._by_key.get((name, MACRO, "value")):
                self._check_macros(definition, [*through, name])


def _missing_bindings(error: Exception, stored: Config | None) -> ConfigError | None:
    """Recognises gin's two complaints about a parameter that has no value."""
    text = str(error)
    if match := re.match(r"Required bindings for `(.+?)` not provided in config: \[(.+?)\]", text):
        owner, names = match.groups()
    elif match := re.match(
        r".* missing \d+ required [\w -]+: (.+?)\n(?:  (?!In call).*\n)*"
        r"  In call to configurable '(.+?)'",
        text,
    ):
        names, owner = match.groups()
        if not re.match(rf"([\w.<>]+\.)?{re.escape(owner)}\b", text):
            return None  # A bad call in the user's own code.
    else:
        return None
    if stored and "Experiment.task" in stored.unstorable:
        return ConfigError(
            "This run's Task was made in Python, so its config.gin cannot make it again. Pass the "
            "Experiment too: controller.Run(model_dir, experiment)."
        )
    lines = [f"\n    {owner}.{name} = ..." for name in re.findall(r"'(\w+)'", names)]
    return ConfigError("A setting has no value. Add to a gin file:" + "".join(lines))


def _macros_in(value: Any) -> Iterator[str]:
    if isinstance(value, Reference) and value.text.startswith("%"):
        yield value.text[1:]
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _macros_in(item)


def _name(key: Key) -> str:
    scope, selector, parameter = key
    if selector == MACRO:
        return scope
    return f"{scope}/{gin_private.short_name(selector)}.{parameter}".removeprefix("/")


def _reaches(binding: Key, call: Key) -> bool:
    """Also through a subclass, whose default would override the binding if it were stored."""
    is_inherited = gin_private.inherits_from(call[1], binding[1])
    return _applies(binding, (call[0], binding[1], call[2]) if is_inherited else call)


def _applies(binding: Key, call: Key) -> bool:
    """A binding reaches calls in its own scope and in the scopes within it."""
    return binding[1:] == call[1:] and (
        not binding[0] or f"{call[0]}/".startswith(f"{binding[0]}/")
    )
