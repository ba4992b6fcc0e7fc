"""Reads from a callback's code what it changes: its `logs`, its attributes or the script's."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from controller.fingerprints import bytecode, python_code
from controller.fingerprints.bytecode import Body, Instruction
from controller.fingerprints.outer_variables import ScriptVariable, SharedAttribute
from controller.hooks.keras_callbacks import callback_states
from controller.types import Callback

_METHODS = tuple(
    f"on_{event}_{moment}"
    for event in ("train", "epoch", "batch", "train_batch", "test", "test_batch")
    for moment in ("begin", "end")
)
_NOT_OF_EPOCHS = tuple(name for name in _METHODS if "batch" in name or "test" in name)
_PLAIN_BASES = {"Callback", "LambdaCallback"}
_CALCULATING_PACKAGES = {"builtins", "collections", "copy", "math", "numpy", "pandas", "statistics"}
_FILE_PACKAGES = {"_csv", "_io", "csv", "io", "json", "os", "pathlib"}
_WRITING_CALLS = {
    *("save", "savefig", "savetxt", "savez", "to_csv", "to_json"),
    *("write", "write_text", "writerow", "writerows"),
}
_APPENDING = {"a", "a+", "ab", "ab+", "a+b", "at", "at+", "a+t"}
# The calls that begin so read a file, or do to one what cannot be done twice.
_USING_OLD_FILES = (
    *("DictReader", "fromfile", "genfromtxt", "load", "read", "seek"),
    *("popen", "remove", "rename", "system", "unlink"),
)
# These are the instructions of `{}` and of `dict()`.
_EMPTY_DICTS = ([("BUILD_MAP", 0)], [("LOAD_GLOBAL", "dict"), ("PRECALL", 0), ("CALL", 0)])


class Effects:
    """What the methods that the user has written for a callback do.

    Attributes:
      reading: Their code, and the values that it uses.
    """

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._stock = callback_states.stock_bases(callback)
        self.reading = python_code.read_methods(callback, _METHODS, except_of=self._stock)
        self.reading.outer_state += list(self._attributes_of_its_class())

    @property
    def changes_logs(self) -> bool:
        """Whether it changes `logs`, which reach the history and the callbacks after it."""
        bodies = self.reading.bodies
        methods = [body for body in bodies if body.code in self._code_of_methods]
        uses = [use for body in methods for use in _uses_of(body.parameters[-1:], body)]
        if any(map(_changes_a_dict, uses)):
            return True
        is_handed_on = any(not (use[0].is_lookup or _is_subscripted(use)) for use in uses)
        helpers = [body for body in bodies if body not in methods]
        in_helpers = (use for body in helpers for use in _uses_of(body.parameters, body))
        return is_handed_on and any(map(_changes_a_dict, in_helpers))

    @property
    def saves_the_model(self) -> bool:
        return not self.reading.called.isdisjoint({"save_weights", "model.save"})

    @property
    def opens_files(self) -> bool:
        """Whether it may open a file, as a library does that writes one for it."""
        reading = self.reading
        return "io" in reading.packages or not reading.called.isdisjoint({"open", *_WRITING_CALLS})

    @property
    def builds_on_files(self) -> bool:
        """Whether it reads a file, or does to one what cannot be done twice."""
        return any(name.startswith(_USING_OLD_FILES) for name in self.reading.called)

    @property
    def writes_files(self) -> bool:
        """Whether it opens or writes a file, other than by saving the model."""
        writes = "io" in self.reading.packages or not self.reading.called.isdisjoint(_WRITING_CALLS)
        prints = any(map(_prints_to_a_file, self.reading.bodies))
        return (writes or prints) and not self.saves_the_model

    @property
    def attribute_names(self) -> list[str]:
        """The attributes that it uses, in the order of their first use, and `script_variables`."""
        instructions = (each for body in self.reading.bodies for each in body.instructions)
        attributes = dict.fromkeys(each.argument for each in instructions if "_ATTR" in each.op)
        return [*attributes, *self.script_variables]

    @property
    def script_variables(self) -> dict[str, ScriptVariable]:
        """The variables outside the callback that it changes, each under "<its name>"."""
        return {f"<{variable.name}>": variable for variable in self.reading.outer_state}

    @property
    def changed_attributes(self) -> set[str]:
        """The names of the attributes that it assigns to or fills, of any object."""
        bodies = self.reading.bodies
        return set().union(*(bytecode.changed_attributes(body.instructions) for body in bodies))

    @property
    def fills_the_scripts_variables(self) -> bool:
        """Whether it keeps something in a global or in a closure."""
        return bool(self.reading.outer_state)

    def shares_a_variable_with(self, other: "Effects") -> bool:
        """Returns whether both callbacks change one variable of the script's."""
        pairs = itertools.product(self.reading.outer_state, other.reading.outer_state)
        return any(ours.name == theirs.name and ours.home is theirs.home for ours, theirs in pairs)

    @property
    def has_filled_nothing(self) -> bool:
        """Whether all that it fills outside itself is still empty."""
        return not tf.nest.flatten([variable.get() for variable in self.reading.outer_state])

    @property
    def needs_only_the_history(self) -> bool:
        """Whether it only calculates with each epoch's `logs`, and so can be shown them again."""
        return self._works_on_logs_alone(_CALCULATING_PACKAGES) and not self.writes_files

    @property
    def only_writes_the_history(self) -> bool:
        """Whether it writes files, and makes them of each epoch's `logs` alone."""
        return self.writes_files and self._works_on_logs_alone(
            _CALCULATING_PACKAGES | _FILE_PACKAGES
        )

    @property
    def can_write_its_files_anew(self) -> bool:
        """Whether showing it the epochs again leaves its files as if it had seen them once."""
        modes = {str(getattr(file, "mode", "")) for file in self.reading.open_files}
        appends = not _APPENDING.isdisjoint(self.reading.texts | modes)
        return self.only_writes_the_history and not (appends or self.builds_on_files)

    def _works_on_logs_alone(self, packages: set[str]) -> bool:
        """Returns whether it needs nothing but each epoch's `logs`, and these libraries."""
        if not {base.__name__ for base in self._stock} <= _PLAIN_BASES:
            return False
        if callback_states.needs_batches(self._callback, _NOT_OF_EPOCHS) or self.changes_logs:
            return False
        reading = self.reading
        uses_more = reading.assigned or not reading.called.isdisjoint({"model", "random"})
        return reading.packages <= packages and not uses_more

    def _attributes_of_its_class(self) -> Iterator[SharedAttribute]:
        """Yields those that it changes through `self`, as a list in the class's body."""
        bodies = self.reading.bodies
        names = set().union(*(bytecode.filled_attributes(body.instructions) for body in bodies))
        assigned = set()
        if any(map(_looks_up_a_class, bodies)):
            names = self.changed_attributes
            instructions = (each for body in bodies for each in body.instructions)
            assigned = {each.argument for each in instructions if each.op == "STORE_ATTR"}
        own_classes = [base for base in type(self._callback).__mro__ if base not in self._stock]
        for name in sorted(names - vars(self._callback).keys()):
            home = next((base for base in own_classes[:-1] if name in vars(base)), None)
            if home and not hasattr(vars(home)[name], "__get__"):  # That is a property or a method.
                shared = SharedAttribute(name, home)
                # `type(self).name = value` writes to the subclass, wherever the name was defined.
                is_of_subclass = name in assigned and shared not in self.reading.outer_state
                yield SharedAttribute(name, type(self._callback)) if is_of_subclass else shared

    @functools.cached_property
    def _code_of_methods(self) -> list[object]:
        """The code of each function that Keras calls, or that `super` leads to."""
        owners = [self._callback, *type(self._callback).__mro__]
        members = [vars(owner).get(name) for owner in owners for name in _METHODS]
        functions = [inspect.unwrap(member) for member in members if callable(member)]
        return [getattr(function, "__code__", None) for function in functions]


def _uses_of(parameters: Sequence[str], body: Body) -> Iterator[Sequence[Instruction]]:
    """Yields the instructions that follow each load of an argument, under any name that it gets.

    A name that is given a copy of the argument no longer counts.
    """
    names = set(parameters) - {"self"}
    instructions = body.instructions
    for place, instruction in enumerate(instructions):
        if not instruction.is_variable or instruction.is_global:
            continue
        if not instruction.op.startswith("STORE_"):
            if instruction.argument in names and instructions[place + 1 :]:
                yield instructions[place + 1 :]
            continue
        last = _last_of_value(instructions[:place])
        if last and last.is_variable and last.argument in names:
            names.add(instruction.argument)
        elif last:
            names.discard(instruction.argument)


def _last_of_value(instructions: Sequence[Instruction]) -> Instruction | None:
    """Returns the last instruction of a value, apart from an empty dict that stands in for None.

    So for `logs or {}` it is the load of `logs`, and for `{}` alone there is none.
    """
    pairs = [(each.op, each.argument) for each in instructions[-3:]]
    for empty in _EMPTY_DICTS:
        if pairs[-len(empty) :] == empty:
            before = instructions[: -len(empty)]
            is_a_default = before and before[-1].op in ("JUMP_IF_TRUE_OR_POP", "JUMP_FORWARD")
            return before[-2] if is_a_default else None
    return instructions[-1] if instructions else None


def _looks_up_a_class(body: Body) -> bool:
    """Returns whether it has such as `type(self)` or `self.__class__`."""
    return any(each.argument in ("type", "__class__") for each in body.instructions)


def _prints_to_a_file(body: Body) -> bool:
    """Returns whether a call has the keyword `file`. A `print` to the terminal is left out."""
    return any(each.op == "KW_NAMES" and "file" in each.argument for each in body.instructions)


def _changes_a_dict(following: Sequence[Instruction]) -> bool:
    """Returns whether these instructions change the value before them as one would a dict."""
    return bytecode.is_mutation(following) and following[0].argument not in ("append", "extend")


def _is_subscripted(following: Sequence[Instruction]) -> bool:
    return bytecode.next_two_ops(following, 0)[1:] == ["BINARY_SUBSCR"]
