"""Finds the attributes, globals and closures' variables that the code of an eager step uses."""

import collections
import dataclasses
import inspect
import types
from collections.abc import Collection, Iterator

from controller.compat import eager_private
from controller.engine.parts import ModelParts
from controller.fingerprints import bytecode, model_code
from controller.fingerprints.members import is_the_users
from controller.fingerprints.model_code import ModelCode
from controller.task import Task, overrides

MISSING = object()  # It is the value of a name that has not been assigned.

# Keras keeps these for itself, or the run follows them in another way.
_OF_KERAS = frozenset({"built", "stop_evaluating", "stop_predicting", "stop_training", "trainable"})
_RECORDING_METHODS = ("add", "append", "extend")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Place:
    """A name under which Python keeps a value.

    Attributes:
      path: Says whose it is, as "task", "model/head" or "global" do.
      holder: The object, dict or closure's cell that has it.
      is_state: Whether the step's code, or a method of the holder, changes it.
      is_read: Whether the code does more with it than assign it and append to it.
    """

    path: str
    name: str
    holder: object
    is_state: bool
    is_read: bool

    @property
    def key(self) -> str:
        return f"{self.path}/{self.name}"

    def get(self) -> object:
        """Returns the value, or MISSING. It runs none of the user's code."""
        if isinstance(self.holder, types.CellType):
            is_empty = self.holder == types.CellType()
            return MISSING if is_empty else self.holder.cell_contents
        if isinstance(self.holder, dict):
            return self.holder.get(self.name, MISSING)
        of_class = inspect.getattr_static(type(self.holder), self.name, MISSING)
        return vars(self.holder).get(self.name, of_class)

    def set(self, value: object) -> None:
        """Assigns the value, and goes around Keras's tracking. MISSING deletes the name."""
        if isinstance(self.holder, types.CellType):
            if value is MISSING:
                del self.holder.cell_contents
            else:
                self.holder.cell_contents = value
            return
        namespace = self.holder if isinstance(self.holder, dict) else vars(self.holder)
        if value is MISSING:
            namespace.pop(self.name, None)
        else:
            namespace[self.name] = value


def of_training(parts: ModelParts) -> list[Place]:
    """Returns the places that the training step uses."""
    code = code_of_step(parts, of_task="train_step", of_model="train_step")
    return _places_in(code, parts)


def of_all_steps(parts: ModelParts) -> list[Place]:
    """Returns the places that training or evaluation uses."""
    code = code_of_step(parts, of_task="train_step", of_model="train_step")
    code.add_methods(parts.task, ["validation_step"], except_of=[Task])
    code.add_own_methods(parts.model, ["test_step"])
    return _places_in(code, parts)


def code_of_step(parts: ModelParts, *, of_task: str, of_model: str) -> ModelCode:
    """Reads the layers, the losses, and the Task's and the model's step with these names."""
    task = parts.task
    code = ModelCode()
    for layer in parts.layers.values():
        code.add(layer)
    code.add_methods(task, [of_task, "build_losses"], except_of=[Task])
    code.add(task.solver.losses.settings())
    if overrides(task, of_task):  # Only then can it call what Keras's `fit` would.
        code.add_own_methods(parts.model, [of_model, "compute_loss", "compute_metrics"])
        code.add(eager_private.compiled_losses(parts.model))
    return code


def _places_in(code: ModelCode, parts: ModelParts) -> list[Place]:
    """Returns the places that `code`, the compiled metrics and the model's optimizers use."""
    code.add(eager_private.compiled_metrics(parts.model))
    code.add(list(parts.optimizers.values()))
    use = _NameUse.of(code.reach.bodies)
    places: list[Place] = []
    for path, owner in _owners(code, parts).items():
        places += _attributes_of(owner, path, use)
    for path, name, holder in _outer_variables(code):
        is_state = name in use.changed_variables
        places.append(
            Place(path=path, name=name, holder=holder, is_state=is_state, is_read=name in use.read)
        )
    items = [item for place in places for item in _items_of(place, code.reach.texts)]
    return places + items


@dataclasses.dataclass
class _NameUse:
    """What some code does with names, whoever owns them."""

    changed_attributes: set[str] = dataclasses.field(default_factory=set)
    changed_variables: set[str] = dataclasses.field(default_factory=set)
    read: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def of(cls, bodies: Collection[bytecode.Body]) -> "_NameUse":
        use = cls()
        for body in bodies:
            instructions = body.instructions
            use.changed_attributes |= bytecode.changed_attributes(instructions)
            use.changed_variables |= bytecode.mutated_names(instructions)
            for instruction, following in zip(
                instructions, [*instructions[1:], None], strict=False
            ):
                use._note(instruction, following)
        return use

    def _note(
        self, instruction: bytecode.Instruction, following: bytecode.Instruction | None
    ) -> None:
        if instruction.op in ("STORE_GLOBAL", "STORE_DEREF"):
            self.changed_variables.add(instruction.argument)
        elif instruction.is_lookup or instruction.op in ("LOAD_GLOBAL", "LOAD_DEREF"):
            only_records = following and following.argument in _RECORDING_METHODS
            if not only_records:
                self.read.add(instruction.argument)


def _owners(code: ModelCode, parts: ModelParts) -> dict[str, object]:
    """Returns the Task, its layers, and the other objects that the code reaches, by path."""
    owners: dict[str, object] = {"task": parts.task, **parts.layers}
    known = set(map(id, owners.values()))
    counts = collections.Counter[str]()
    for owner in code.reach.objects:
        if id(owner) not in known:
            kind = type(owner).__name__
            owners[f"{kind}/{counts[kind]}"] = owner
            counts[kind] += 1
    return owners


def _attributes_of(owner: object, path: str, use: _NameUse) -> Iterator[Place]:
    kind: type = type(owner)
    held = set(vars(owner))
    for base in filter(is_the_users, kind.__mro__):
        held |= {name for name, member in vars(base).items() if not hasattr(member, "__get__")}
    changed = model_code.state_attributes(kind) | (use.changed_attributes & held)
    read = use.read | model_code.stock_arguments(kind)
    for name in sorted((changed | (read & held)) - _OF_KERAS):
        is_state = name in changed
        yield Place(path=path, name=name, holder=owner, is_state=is_state, is_read=name in read)


def _outer_variables(code: ModelCode) -> Iterator[tuple[str, str, object]]:
    """Yields the path, the name and the holder of each global and each closure's variable."""
    counts = collections.Counter[tuple[str, str]]()
    for name, holder in code.reach.outer_variables:
        scope = "global" if isinstance(holder, dict) else "closure"
        yield f"{scope}/{counts[scope, name]}", name, holder
        counts[scope, name] += 1


def _items_of(place: Place, texts: Collection[str]) -> Iterator[Place]:
    """Yields those items of a dict that the code names. Any other key may come from the data."""
    holder = place.get()
    if not isinstance(holder, dict):
        return
    for name in sorted(text for text in texts if text in holder):
        yield dataclasses.replace(place, path=place.key, name=name, holder=holder)
