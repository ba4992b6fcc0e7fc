"""Hands a script's bindings to gin, reports them for storing, and traces errors to their lines."""

import collections
import contextlib
import inspect
import logging
import re
import threading
from collections.abc import Iterable, Iterator, Sequence

import gin

from controller.compat import gin_private
from controller.compat.gin_private import Key, Reference
from controller.config import imports
from controller.config.lookup import NameLookup
from controller.config.script import Binding, Script
from controller.errors import ConfigError, RunError
from controller.records.config import Config
from controller.support import checks, secrets
from controller.support.secrets import MASK, without_credentials

_log = logging.getLogger("epicycle")

_SWEEP = "controller.sweeps.settings.Sweep"
# Its credentials are dropped, and not masked, since the environment can stand in for them.
_TRACKING_URI = ("controller.hooks.mlflow.MLflowHook", "tracking_uri")

# gin's two complaints about a parameter that has no value.
_REQUIRED_BINDINGS = re.compile(
    r"Required bindings for `(?P<owner>.+?)` not provided in config: \[(?P<names>.+?)\]"
)
_MISSING_ARGUMENTS = re.compile(
    r".* missing \d+ required [\w -]+: (?P<names>.+?)\n(?:  (?!In call).*\n)*"
    r"  In call to configurable '(?P<owner>.+?)'"
)

_in_use = threading.RLock()


class Bindings:
    """One experiment's bindings.

    They are gin's only within `applied`, so a process can hold those of several experiments.

    Args:
      folders: Where the script's modules are imported from.
      stored: The run's own config, if the script is that. A parameter among its defaults may no
        longer exist.
    """

    def __init__(self, script: Script, folders: Sequence[str], stored: Config | None) -> None:
        self._script = script
        self._folders = folders
        self._stored = stored
        self._stored_defaults = stored.defaults if stored else {}
        self._lookup = NameLookup(script.imports, folders)
        self._by_key: dict[Key, Binding] = {}
        self._for_sweep: list[Binding] = []
        # The names under which each macro is used, since they may show it to be secret.
        self._uses_of_macros: dict[Key, set[str]] = collections.defaultdict(set)

        imports.import_all(script.imports, folders)
        self._state = gin_private.copy_of_state()
        with self.applied():
            for binding in script.bindings:
                self._bind(binding)
            for key, binding in self._by_key.items():
                self._check_macros(binding, through=[key.scope] if key.is_macro else [])
        self._uri_keys = self._keys_of_uris()
        for binding in self._by_key.values():
            self._note_uses_of_macros(binding.name, binding.value)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Makes these gin's bindings within the block, and traces its errors to a gin line."""
        if not _in_use.acquire(blocking=False):
            raise RunError("Another thread is using gin's bindings, which are global. Wait for it.")
        try:
            with gin_private.swapped_in(self._state):
                yield
        except ConfigError as error:
            raise self._located(error) from error.__cause__
        except (RuntimeError, TypeError) as error:
            if missing := _as_missing_bindings(error, self._stored):
                raise missing from error
            raise
        finally:
            _in_use.release()

    def set_aside(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context within `applied` in which nothing is bound, as in another program."""
        return gin_private.swapped_in(gin_private.GinState(bound={}, used={}, singletons={}))

    def require_secrets(self, *, calls_hooks: bool) -> None:
        """Refuses a stored config whose secrets have not been given again."""
        from controller.hooks.base import Hook

        def is_needed(key: Key) -> bool:
            owner = gin.get_configurable(key.selector)
            is_of_a_hook = inspect.isclass(owner) and issubclass(owner, Hook)
            return calls_hooks or not is_of_a_hook

        needed = [
            binding for key, binding in self._by_key.items() if not key.is_macro and is_needed(key)
        ]
        needed += self._bindings_of(self._macros_behind(needed))
        missing = sorted(binding.name for binding in needed if MASK in repr(binding.value))
        if missing:
            flags = "".join(f'\n    --gin_bindings="{name} = ..."' for name in missing)
            raise ConfigError(
                f"A run does not store secrets. Give them again, by --gin_file or with:{flags}"
            )

    def config(self) -> Config:
        """Returns every binding, and the defaults of whatever has been called so far."""
        bound = gin_private.bound()

        def is_default(call: Key) -> bool:
            is_constant = call.selector == "gin.constant"
            return not is_constant and not any(_reaches(binding, call) for binding in bound)

        bindings = {_name(key): self._as_text(key, value) for key, value in bound.items()}
        defaults = {
            _name(key): self._as_text(key, value)
            for key, value in gin_private.used().items()
            if is_default(key)
        }
        return Config(
            imports=tuple(self._script.imports),
            bindings={name: text for name, text in bindings.items() if text},
            defaults={name: text for name, text in defaults.items() if text},
            unstorable=tuple(name for name, text in bindings.items() if not text),
            import_folders=tuple(self._folders),
        )

    def non_defaults(self) -> dict[str, str]:
        """Returns the bindings that differ from their parameter's default."""
        chosen = {}
        for key, value in gin_private.bound().items():
            defaults, _ = gin_private.parameters(key.selector)
            default = defaults.get(key.parameter, inspect.Parameter.empty)
            text = self._as_text(key, value)
            if text is None or value != default:
                chosen[_name(key)] = text or "(set from Python)"
        return dict(sorted(chosen.items()))

    def warn_of_unused(self) -> None:
        """Warns of each binding that nothing has used so far, or that cannot be stored."""
        macros = [key.scope for key in gin_private.used() if key.is_macro]
        for binding in self._unused():
            suggestion = "" if binding.parameter else checks.did_you_mean(binding.name, macros)
            message = f"{binding.place}: nothing has used {binding.name}. {suggestion}"
            _log.warning("%s", message.strip())
        for name in self.config().unstorable:
            _log.warning(
                "The value of %s cannot be stored in config.gin. To evaluate or export this run, "
                "the code that binds it must be imported again.",
                name,
            )

    def _bind(self, binding: Binding) -> None:
        secrets.masked(binding.name, binding.value)  # From now on no message shows it.
        is_stored_default = binding.name in self._stored_defaults
        if is_stored_default and MASK in repr(binding.value):
            return  # The code still has that default.
        try:
            key = self._lookup.key_of(binding)
        except ConfigError:
            if is_stored_default and binding.place.is_stored:
                return  # The parameter is gone, and the user never set it.
            raise
        if key.selector == _SWEEP:  # Its mode reads them itself, and they describe no one run.
            self._for_sweep.append(binding)
            return
        gin.bind_parameter(tuple(key), self._lookup.resolved(binding.value, binding.place))
        self._by_key[key] = binding

    def _check_macros(self, binding: Binding, through: list[str]) -> None:
        """Refuses a macro that has no value, or that is among those it was reached `through`."""
        defined = [key.scope for key in gin_private.bound() if key.is_macro]
        for name in _macros_in(binding.value):
            if name in through:
                raise binding.place.error(f"%{name} is defined in terms of itself.")
            if name not in defined and not gin_private.is_constant(name):
                remedy = checks.did_you_mean(name, defined) or f"Add a binding: {name} = ..."
                raise binding.place.error(f"%{name} has no value. {remedy}")
            if definition := self._by_key.get(Key.of_macro(name)):
                self._check_macros(definition, through=[*through, name])

    def _keys_of_uris(self) -> set[Key]:
        """Returns the settings and macros that may hold the address of a tracker or a database."""
        keys = {key for key in self._by_key if (key.selector, key.parameter) == _TRACKING_URI}
        return keys | self._macros_behind([*self._bindings_of(keys), *self._for_sweep])

    def _note_uses_of_macros(self, name: str, value: object) -> None:
        if isinstance(value, dict):
            for dict_key, item in value.items():
                inner_name = name if secrets.is_secret_name(name) else str(dict_key)
                self._note_uses_of_macros(inner_name, item)
        elif isinstance(value, list | tuple):
            for item in value:
                self._note_uses_of_macros(name, item)
        elif isinstance(value, Reference) and value.macro:
            key = Key.of_macro(value.macro)
            self._uses_of_macros[key].add(name)
            if key in self._by_key:
                self._note_uses_of_macros(name, self._by_key[key].value)

    def _macros_behind(self, bindings: Iterable[Binding]) -> set[Key]:
        """Returns the macros that the bindings use, directly or through other macros."""
        keys = {Key.of_macro(name) for binding in bindings for name in _macros_in(binding.value)}
        if definitions := self._bindings_of(keys):
            keys |= self._macros_behind(definitions)
        return keys

    def _bindings_of(self, keys: Iterable[Key]) -> list[Binding]:
        return [self._by_key[key] for key in keys if key in self._by_key]

    def _as_text(self, key: Key, value: object) -> str | None:
        """Returns the value in gin's syntax with no secret in it, or None if it has no text."""
        if key in self._uri_keys and isinstance(value, str):
            value = without_credentials(value)
        for name in (_name(key), *self._uses_of_macros.get(key, ())):
            value = secrets.masked(name, value)
        return gin_private.as_text(value)

    def _unused(self) -> list[Binding]:
        # The strategy is read ahead of the Experiment, which gin does not count as a use.
        ignored = {*self._stored_defaults, "Experiment.strategy"}
        used = [*gin_private.used(), *self._macros_behind(self._for_sweep)]
        return [
            binding
            for key, binding in self._by_key.items()
            if binding.name not in ignored and not any(_applies(key, call) for call in used)
        ]

    def _located(self, error: ConfigError) -> ConfigError:
        """Adds the line that set the error's setting, or the macro behind it."""
        found = []
        for key, binding in self._by_key.items():
            plain_name = f"{key.selector.rpartition('.')[2]}.{key.parameter}"
            if error.setting in (binding.name, plain_name):
                found.append(binding)
        if not found:
            return error
        # Among several scopes, it is the one whose value the message quotes.
        quoted = [binding for binding in found if f"not {binding.value!r}." in error.message]
        binding = (quoted or found)[-1]
        while isinstance(binding.value, Reference) and binding.value.macro:
            definition = self._by_key.get(Key.of_macro(binding.value.macro))
            if definition is None:
                break
            binding = definition
        return binding.place.error(error.message)


def _as_missing_bindings(error: Exception, stored: Config | None) -> ConfigError | None:
    """Rewords gin's complaint about a parameter that has no value. Any other error gives None."""
    text = str(error)
    match = _REQUIRED_BINDINGS.match(text)
    if not match:
        match = _MISSING_ARGUMENTS.match(text)
        if not match:
            return None
        if not re.match(rf"([\w.<>]+\.)?{re.escape(match['owner'])}\b", text):
            return None  # It is a bad call in the user's own code.
    if stored and "Experiment.task" in stored.unstorable:
        return ConfigError(
            "This run's Task was made in Python, so its config.gin cannot make it again. Pass the "
            "Experiment too: controller.Run(model_dir, experiment). After controller.fit, use the "
            "history.run that it returns."
        )
    parameters = re.findall(r"'(\w+)'", match["names"])
    lines = "".join(f"\n    {match['owner']}.{parameter} = ..." for parameter in parameters)
    return ConfigError(f"A setting has no value. Add to a gin file:{lines}")


def _macros_in(value: object) -> Iterator[str]:
    if isinstance(value, Reference) and value.macro:
        yield value.macro
    elif isinstance(value, dict):
        yield from _macros_in(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _macros_in(item)


def _name(key: Key) -> str:
    """Returns the shortest name by which a gin file can bind the key."""
    if key.is_macro:
        return key.scope
    name = f"{gin_private.short_name(key.selector)}.{key.parameter}"
    return f"{key.scope}/{name}" if key.scope else name


def _reaches(binding: Key, call: Key) -> bool:
    """Returns whether a binding applies to a call, perhaps of a subclass.

    The subclass's default would override the binding if it were stored.
    """
    if gin_private.inherits_from(call.selector, binding.selector):
        call = call._replace(selector=binding.selector)
    return _applies(binding, call)


def _applies(binding: Key, call: Key) -> bool:
    """Returns whether a binding applies to a call, as it does in its scope and those within it."""
    if binding.selector != call.selector or binding.parameter != call.parameter:
        return False
    return not binding.scope or f"{call.scope}/".startswith(f"{binding.scope}/")
