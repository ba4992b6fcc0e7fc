"""Digests Python code that no graph holds, such as a hook's, a generator's or a PyDataset's.

It reads bytecode, so comments and layout make no difference. A name of a global, a closure's
variable or an attribute is replaced by the value behind it, and a local name by a number. Calls of
`print` and of loggers are left out. The user's own functions are followed, and a library's are not.
"""

import csv
import dataclasses
import functools
import gc
import inspect
import io
import itertools
import numbers
import os
import re
import types
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, cast

import numpy as np
import pandas as pd
import tensorflow as tf

from controller.compat import keras_compat, tf_private
from controller.compat.variables import LAYERS, METRICS, OPTIMIZERS, tf_variable
from controller.data import rows
from controller.fingerprints import attributes, bytecode, digests, held_data, members, table_columns
from controller.fingerprints.bytecode import Instruction
from controller.fingerprints.members import UNKNOWN, is_the_users
from controller.fingerprints.outer_variables import OuterVariable, ScriptVariable, SharedAttribute
from controller.support.generators import MAX_TYPED_SEED

_BATCH_METHODS = (
    "__getitem__",
    "__len__",
    "on_epoch_begin",
    "on_epoch_end",
    "_get_batches_of_transformed_samples",  # What an ImageDataGenerator returns has this one.
)
_NAME_OF_A_LOG = re.compile(r"\.[a-z]\w{1,4}$|\d{6}")  # It has a file's ending, or a time stamp.
_PATTERN = re.compile("[*?%{]")  # Of a glob, or of a name that is filled in.
_MAX_DEPTH = 8


@dataclasses.dataclass
class Reading:
    """What was found in some code.

    Attributes:
      text: Its instructions and the values that they use, with a placeholder for each array.
      arrays, pipelines, folders: Those that it uses.
      variables: The weights of the layers with which it prepares data.
      called: The names of the attributes and methods that it looks up, other than on a metric.
        Those of something called `model` are also there as "model.<name>".
      assigned: The names of the attributes that it assigns to, other than its own object's.
      texts: The strings that it uses.
      packages: The libraries whose functions and objects it uses.
      bodies: Each of the user's functions that it reaches.
      uses, writes: Identify the globals and objects that it uses, and those that it changes.
      outer_state: The globals, closures' variables and classes' attributes that it changes.
      changes_batches: Whether it assigns to an attribute of a PyDataset.
      open_files: The files that it uses, and that something else has opened.
    """

    text: str = ""
    arrays: list[np.ndarray] = dataclasses.field(default_factory=list)
    pipelines: list[tf.data.Dataset] = dataclasses.field(default_factory=list)
    folders: list[str] = dataclasses.field(default_factory=list)
    variables: list[tf.Variable] = dataclasses.field(default_factory=list)
    called: set[str] = dataclasses.field(default_factory=set)
    assigned: set[str] = dataclasses.field(default_factory=set)
    texts: set[str] = dataclasses.field(default_factory=set)
    packages: set[str] = dataclasses.field(default_factory=set)
    bodies: list[bytecode.Body] = dataclasses.field(default_factory=list)
    uses: set[Hashable] = dataclasses.field(default_factory=set)
    writes: set[Hashable] = dataclasses.field(default_factory=set)
    outer_state: list[ScriptVariable] = dataclasses.field(default_factory=list)
    changes_batches: bool = False
    open_files: list[Any] = dataclasses.field(default_factory=list)

    def digest(self) -> str:
        """Returns one digest of the text and of the arrays, whose rows may be in any order."""
        arrays = [array for array in self.arrays if not rows.is_permutation(array)]
        return digests.of_parts(self.text, [rows.digest_in_any_order([array]) for array in arrays])


def read(value: object, *, reads_files: bool = False) -> Reading:
    """Reads a function, a generator, a PyDataset or any other value.

    Args:
      reads_files: Whether a file that it names is an input, whose contents then count.
    """
    reader = CodeReader(reads_files)
    reader.found.text = reader.describe(value, depth=0)
    reader.add_named_columns()
    return reader.found


def read_methods(
    owner: object, names: Iterable[str], *, except_of: Collection[type] = ()
) -> Reading:
    """Reads those of an object's methods that it has, even if its class is a library's.

    Args:
      except_of: The base classes whose versions of the methods are left out.
    """
    reader = CodeReader(reads_files=False, subject=owner)
    reader.found.text = reader.describe_methods(owner, names, except_of=except_of, depth=0)
    return reader.found


class CodeReader:
    """Turns values into text, following code to the values that it uses, and fills a `Reading`.

    Each method takes the `depth` at which the value was met, and gives up past `_MAX_DEPTH`.

    Args:
      subject: The object whose methods are read. What they assign to it is not `assigned`.
    """

    def __init__(self, reads_files: bool, subject: object = None) -> None:
        self.found = Reading()
        self._reads_files = reads_files
        self._subject = subject
        # It holds each value that has been seen, so that no id is used again.
        self._seen: dict[tuple[int, int], object] = {}
        self._numbers_of_attributes: dict[str, int] = {}  # In the order of their first use.
        self._cells: dict[tuple[str, int], types.CellType] = {}  # By name, and id of the value.
        # By id, each table that is read by the names of its columns, and those names.
        self._tables: dict[int, tuple[pd.DataFrame, set[str]]] = {}

    def describe(self, value: object, depth: int) -> str:
        """Returns text that stands for any value. It never raises."""
        try:
            return self._describe_value(value, depth)
        except Exception as error:
            # As for a file that has been closed. The code may never use the value, and if it does,
            # it raises this for itself.
            return f"a value that raises {type(error).__name__}"

    def describe_methods(
        self, owner: object, names: Iterable[str], *, except_of: Collection[type], depth: int
    ) -> str:
        """Returns text that stands for every version of these methods of `owner`."""
        texts = []
        for name in names:
            if name in vars(owner):  # A LambdaCallback keeps its functions there.
                texts.append((name, self.describe(vars(owner)[name], depth)))
            for method in members.definitions(type(owner), name, except_of):
                # A method that only prints has no instructions left.
                if bytecode.instructions_of(method.__code__, method.__globals__):
                    texts.append((name, self._describe_function(method, owner, depth)))
        return repr(texts)

    def add_named_columns(self) -> None:
        """Adds to the arrays found the columns of each table that the code reads only by name."""
        for table, names in self._tables.values():
            if self._is_new(table):  # Otherwise some code uses all of it.
                # The code may assign another of its strings to the variable that holds a name.
                self.found.arrays += table_columns.arrays_of(table, names | self.found.texts)

    def _describe_value(self, value: object, depth: int) -> str:
        """Describes plain values, data and containers, and passes other objects on."""
        if isinstance(value, str | os.PathLike):
            return self._describe_text(os.fsdecode(value))
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            return "a time" if attributes.is_a_time(value) else f"{float(value):.12g}"
        if value is None or isinstance(value, bool | bytes | range | slice):
            return repr(value)
        columns = held_data.as_arrays(value)
        if columns is not None:
            return self._describe_data(value, columns)
        if depth > _MAX_DEPTH:
            return "too deep"
        if isinstance(value, Mapping):
            return repr(sorted(self.describe(item, depth + 1) for item in value.items()))
        if isinstance(value, list | tuple | set | frozenset):
            items = [self.describe(item, depth + 1) for item in value]
            return repr(sorted(items) if isinstance(value, set | frozenset) else items)
        return self._describe_object(value, depth + 1)

    def _describe_text(self, text: str) -> str:
        self.found.texts.add(text)
        if not self._reads_files:
            return "a path" if os.path.isabs(text) or _NAME_OF_A_LOG.search(text) else repr(text)
        if held_data.is_folder(text):
            self.found.folders.append(text)
            return "a folder"
        folder, name = os.path.split(text)
        if _PATTERN.search(name) and held_data.is_folder(folder):
            self.found.folders.append(folder)
            return f"{name!r} in a folder"
        return held_data.describe_path(text)

    def _describe_data(self, value: object, columns: list[np.ndarray]) -> str:
        """Returns a placeholder for data, and puts its columns among the `arrays` found."""
        is_floats = len(columns) == 1 and columns[0].ndim == 1 and columns[0].dtype.kind == "f"
        if is_floats and not self._reads_files:  # A table of rates, say, whose order matters.
            return digests.of_constant(columns[0])
        if self._is_new(value):
            self.found.arrays += columns
        return f"a table of {list(value)}" if isinstance(value, pd.DataFrame) else "an array"

    def _describe_object(self, value: Any, depth: int) -> str:
        """Describes an object by the code that it runs, or else by its contents, once."""
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords), depth)
        if inspect.isgenerator(value):
            return self._describe_generator(value, depth)
        if inspect.ismethod(value) and is_the_users(value.__func__):
            return self._describe_function(value.__func__, value.__self__, depth)
        if inspect.isfunction(value) and is_the_users(value):
            return self._describe_function(value, UNKNOWN, depth)
        if not is_the_users(value if inspect.ismodule(value) else type(value)):
            self.found.packages.add(members.package_of(value))
        if isinstance(value, keras_compat.PY_DATASETS) and self._is_new(value, _BATCH_METHODS):
            return self.describe_methods(value, _BATCH_METHODS, except_of=(), depth=depth - 1)
        if not self._is_new(value):
            return "as above"
        text = self._describe_known_kind(value, depth)
        return self._describe_other_kind(value, depth) if text is None else text

    def _describe_known_kind(self, value: Any, depth: int) -> str | None:
        """Describes a library's object whose insides matter, and returns None for any other."""
        if isinstance(value, tf.data.Dataset):
            self.found.pipelines.append(value)
            return "a pipeline"
        if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
            return self.describe(gc.get_referents(value), depth - 1)  # What `zip` was given, say.
        if wrapped := tf_private.functions_wrapped_by(value):
            return repr([self.describe(function, depth - 1) for function in wrapped])
        if self._reads_files and (text := self._describe_preprocessing(value, depth)):
            return text
        if isinstance(value, keras_compat.SCHEDULES) and keras_compat.is_stock(value):
            return type(value).__name__ + self.describe(value.get_config(), depth)
        if inspect.ismethod(value) and type(value.__self__).__name__ == "ImageDataGenerator":
            return self.describe(attributes.of(value.__self__), depth)
        if isinstance(value, np.random.Generator):
            seed = getattr(value.bit_generator.seed_seq, "entropy", None)
            if isinstance(seed, int) and seed < MAX_TYPED_SEED:
                return f"draws from the seed {seed}"
        if isinstance(value, attributes.NAMESPACES):
            return self.describe(vars(value), depth)
        return None

    def _describe_preprocessing(self, value: Any, depth: int) -> str | None:
        """Describes a layer, a scaler or a library's transform by its settings."""
        if inspect.ismethod(value) and members.is_an_estimator(value.__self__):
            return value.__name__ + self.describe(value.__self__, depth)
        if members.is_an_estimator(value):
            settings = attributes.settings_of_estimator(value)
            return digests.of_parts([self.describe(setting, depth) for setting in settings])
        is_a_transform = (
            callable(value)
            and attributes.is_plain_object(value)
            and not (inspect.isroutine(value) or is_the_users(type(value)))
        )
        if isinstance(value, LAYERS) and value.built:
            self.found.variables += map(tf_variable, value.weights)
        if is_a_transform or isinstance(value, LAYERS):
            return self.describe(attributes.settings_of_layer(value), depth)
        return None

    def _describe_other_kind(self, value: Any, depth: int) -> str:
        """Describes the user's objects and classes by their members, and a library's by name."""
        if attributes.is_plain_object(value) and is_the_users(type(value)):
            if calls := members.definitions(type(value), "__call__"):
                return repr([self._describe_function(call, value, depth) for call in calls])
            held = attributes.of(value).values()
            return repr(sorted(self.describe(attribute, depth) for attribute in held))
        if inspect.isclass(value) and is_the_users(value):
            methods = filter(inspect.isfunction, vars(value).values())
            return repr([self._describe_function(method, UNKNOWN, depth) for method in methods])
        if inspect.isroutine(value):
            return _name_of_function(value)
        if inspect.ismodule(value) or inspect.isclass(value) or isinstance(value, np.ufunc):
            return value.__name__
        return "an object" if is_the_users(type(value)) else type(value).__name__

    def _describe_function(self, function: Callable[..., object], owner: object, depth: int) -> str:
        """Describes a function's defaults and code. `owner` is its `self`, or UNKNOWN."""
        function = inspect.unwrap(function)
        if not inspect.isfunction(function) or not self._is_new(function, owner):
            return "as above"
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        empty_cell = types.CellType()
        known = {name: cell.cell_contents for name, cell in cells.items() if cell != empty_cell}
        self._cells.update({(name, id(value)): cells[name] for name, value in known.items()})
        if owner is not UNKNOWN and code.co_argcount:
            known[code.co_varnames[0]] = owner
        defaults = self.describe((function.__defaults__, function.__kwdefaults__), depth)
        return defaults + self._describe_code(code, known, function.__globals__, depth)

    def _describe_generator(
        self, generator: "types.GeneratorType[Any, Any, Any]", depth: int
    ) -> str:
        """Describes a generator's code, with the values of its arguments and its closure."""
        code = generator.gi_code
        frame = generator.gi_frame
        if frame is None:
            return "a generator that has ended"
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        given = {*parameters, *code.co_freevars}
        known = {name: value for name, value in frame.f_locals.items() if name in given}
        return self._describe_code(code, known, frame.f_globals, depth)

    def _describe_code(
        self,
        code: types.CodeType,
        known: Mapping[str, object],
        globals_: Mapping[str, object],
        depth: int,
    ) -> str:
        """Returns a digest of the instructions, with each known variable replaced by its value.

        Args:
          known: The values of those local and closure variables that can be seen from outside.
        """
        instructions = bytecode.instructions_of(code, globals_)
        mutated = bytecode.mutated_names(instructions)
        self.found.bodies.append(bytecode.Body(code, instructions))
        # The value of a variable that the code changes is state, and so does not count.
        state = mutated | {
            instruction.argument
            for instruction in instructions
            if instruction.op in ("STORE_GLOBAL", "STORE_DEREF")
        }
        if "setattr" in code.co_names:  # It is how a lambda assigns.
            self.found.assigned |= {each for each in code.co_consts if isinstance(each, str)}
        for owner, lookup in itertools.pairwise(instructions):
            if lookup.is_lookup and owner.argument == "model":
                self.found.called.add(f"model.{lookup.argument}")
        changed_attributes = bytecode.changed_attributes(instructions)
        numbers_of_locals: dict[str, int] = {}

        def value_at(start: int) -> tuple[object, int]:
            load = instructions[start]
            is_assigned = Instruction("STORE_FAST", load.argument, -1) in instructions
            value = (globals_ if load.is_global else known).get(load.argument, UNKNOWN)
            if value is UNKNOWN or is_assigned or load.argument in state:
                return UNKNOWN, start + 1
            passed, end = members.follow(value, instructions, start + 1, self._attribute)
            return passed[-1], end

        tokens = []
        place = 0
        while place < len(instructions):
            instruction = instructions[place]
            place += 1
            if not instruction.is_variable:
                token = self._describe_instruction(instruction, known, globals_, depth)
                # In `value.name += 1` the attribute has been described as it was loaded.
                is_update = instruction.op == "STORE_ATTR" and instructions[place - 2].op == "SWAP"
                tokens.append(instruction.op if is_update else token)
                continue
            name = instruction.argument
            scope = globals_ if instruction.is_global else known
            value = scope.get(name, UNKNOWN)
            if instruction.is_global:
                self._note_use((id(globals_), name), is_written=instruction.op == "STORE_GLOBAL")
            self._note_object(value, is_written=name in mutated)
            if instruction.is_global or (name in code.co_freevars and name in known):
                self._note_outer_state(value, instructions[place - 1 :], globals_)
            if value is not UNKNOWN and name not in state:
                start = place
                token, place = self._describe_use(value, instructions, place, value_at, depth)
                token += self._number_state(instructions[start:place], changed_attributes)
            elif instruction.is_global and name not in state:
                token = name  # It is a builtin.
                if name == "open":
                    self.found.packages.add("io")
            else:
                number = numbers_of_locals.setdefault(name, len(numbers_of_locals))
                token = f"{instruction.op} {number}"
            tokens.append(token)
        return digests.of_parts(tokens)

    def _describe_instruction(
        self,
        instruction: Instruction,
        known: Mapping[str, object],
        globals_: Mapping[str, object],
        depth: int,
    ) -> str:
        """Describes an instruction that names no variable."""
        argument = instruction.argument
        if isinstance(argument, types.CodeType):  # It is an inner function or a comprehension.
            closure = {name: known[name] for name in argument.co_freevars if name in known}
            return self._describe_code(argument, closure, globals_, depth)
        if instruction.op == "LOAD_CONST":
            return self.describe(argument, depth)
        if instruction.op == "IMPORT_NAME":
            self.found.packages.add(argument.partition(".")[0])
        elif instruction.is_lookup:
            self.found.called.add(argument)
        elif instruction.op == "STORE_ATTR":
            self.found.assigned.add(argument)
        return f"{instruction.op} {argument}"

    def _describe_use(
        self,
        value: object,
        instructions: Sequence[Instruction],
        start: int,
        value_at: table_columns.ValueAt,
        depth: int,
    ) -> tuple[str, int]:
        """Describes what the code does with a value that it has loaded. Returns where that ends."""
        passed, place = members.follow(value, instructions, start, self._attribute)
        value = passed[-1]
        for each in passed:
            self._note_object(each, is_written=False)
        followed = instructions[start:place]
        self.found.called |= {lookup.argument for lookup in followed if lookup.is_lookup}

        ops = bytecode.next_two_ops(instructions, place)
        is_updated = ops == ["COPY", "LOAD_ATTR"]  # As in `value.name += 1`.
        is_assigned = ops[:1] == ["STORE_ATTR"]
        is_filled = bytecode.is_mutation(instructions[place:])
        self._note_object(value, is_written=is_updated or is_assigned or is_filled)
        if is_updated or is_assigned:
            self.found.changes_batches |= isinstance(value, keras_compat.PY_DATASETS)
        if is_updated:
            attribute = self._attribute(value, instructions[place + 1].argument)
            return self.describe(attribute, depth + 1), place + 2
        if is_assigned:
            if value is not self._subject:
                self.found.assigned.add(instructions[place].argument)
            return "an assignment", place + 1
        if isinstance(value, METRICS) and ops and instructions[place].is_lookup:
            return f"{type(value).__name__}.{instructions[place].argument}", place + 1
        if isinstance(value, pd.DataFrame) and value.columns.nlevels == 1 and self._reads_files:
            finder = table_columns.ColumnFinder(value, instructions, value_at)
            if finder.follow_load(start - 1, place):
                _, names = self._tables.setdefault(id(value), (value, set()))
                names |= finder.names
                number = list(self._tables).index(id(value))
                return f"table {number}" if finder.names else f"{len(value)} rows", place
        return self.describe(value, depth + 1), place

    def _number_state(self, followed: Sequence[Instruction], changed: Collection[str]) -> str:
        """Tells apart the attributes that the code changes, since two may begin with one value."""
        numbers = self._numbers_of_attributes
        names = [each.argument for each in followed if "_ATTR" in each.op]
        state = [name for name in names if name in changed]
        return "".join(f" #{numbers.setdefault(name, len(numbers))}" for name in state)

    def _attribute(self, owner: object, name: str) -> object:
        """Returns what the code would find under an attribute's name, or UNKNOWN."""
        return members.attribute(owner, name)

    def _note_object(self, value: object, *, is_written: bool) -> None:
        """Notes a use of something through which one piece of code can steer another."""
        if (file := _file_behind(value)) is not None:
            self.found.open_files.append(file)
        is_holder = isinstance(value, (dict, list, np.ndarray, *attributes.NAMESPACES))
        if is_holder or (is_the_users(type(value)) and value is not self._subject):
            self._note_use(id(value), is_written=is_written)

    def _note_outer_state(
        self, value: object, use: Sequence[Instruction], globals_: Mapping[str, object]
    ) -> None:
        """Notes a variable from outside the code, if the instructions that `use` it change it."""
        is_saved_anyway = value is self._subject or isinstance(value, (*LAYERS, *OPTIMIZERS))
        is_shared = inspect.ismodule(value) or inspect.isclass(value)
        if is_saved_anyway or (is_shared and not is_the_users(value)):  # Such is `np.append`.
            return
        if not (use[0].op.startswith("STORE_") or bytecode.changes_within(use[1:])):
            return
        name = use[0].argument
        attribute = next((each.argument for each in use[1:3] if "_ATTR" in each.op), None)
        if is_shared:
            if attribute:
                self.found.outer_state.append(SharedAttribute(attribute, cast(type, value)))
            return
        if use[0].is_global:
            self.found.outer_state.append(OuterVariable(name, cast(dict[str, Any], globals_)))
        else:  # A variable that is in no closure, as a method's `self`, gets a cell of its own.
            cell = self._cells.get((name, id(value))) or types.CellType(value)
            self.found.outer_state.append(OuterVariable(name, cell))

    def _note_use(self, identity: Hashable, *, is_written: bool) -> None:
        self.found.uses.add(identity)
        if is_written:
            self.found.writes.add(identity)

    def _is_new(self, value: object, owner: object = None) -> bool:
        """Returns whether this is the first time that it is asked about this pair."""
        key = (id(value), id(owner))
        is_new = key not in self._seen
        self._seen[key] = (value, owner)
        return is_new


def _file_behind(value: object) -> io.IOBase | None:
    """Returns the value if it is a file, or the file that it writes to if it is a CSV writer."""
    if isinstance(value, csv.DictWriter):
        value = value.writer
    if type(value).__module__ == "_csv":  # A writer keeps only its file's bound `write`.
        methods = filter(inspect.isbuiltin, gc.get_referents(value))
        value = next((method.__self__ for method in methods), None)
    return value if isinstance(value, io.IOBase) else None


def _name_of_function(function: Any) -> str:
    """Names a library's function with its module, since each network has a `preprocess_input`."""
    module = str(getattr(function, "__module__", None) or "").rpartition(".")[2]
    return f"{module}.{function.__name__}"
