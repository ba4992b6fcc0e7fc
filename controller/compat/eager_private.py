"""Holds the private APIs that show what eager code does. tests/compat guards them.

A graph tells which variables a step uses, and what each tensor is computed from. Without one, the
only way to know is to watch the step run.
"""

import contextlib
import contextvars
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
import tf_keras
from keras.src.backend.common import global_state
from keras.src.random import seed_generator
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops import resource_variable_ops

from controller.compat import graphs, tf_private
from controller.compat.variables import LAYERS
from controller.types import ConcreteFunction, Layer, Model, Nest, Optimizer

_READING_OPS = (*graphs.READING_OPS, "DisableCopyOnRead", "Identity", "VarIsInitializedOp")
# Any other op's inputs are not kept, or a step would hold all its tensors until it ends.
_OPS_WITH_KEPT_INPUTS = frozenset({"Max", "Mean", "Min", "Prod", "StridedSlice", "Sum"})
_GLOBAL_SEEDS = "global_seed_generator"


# AutoGraph.


@contextlib.contextmanager
def without_autograph() -> Iterator[None]:
    """Has eager calls in the block run the user's own code, where a debugger can stop.

    AutoGraph would run a rewritten copy of it, also when nothing is traced.
    """
    converted_call = autograph.converted_call

    def call(
        function: Callable[..., Any],
        args: Sequence[object],
        kwargs: Mapping[str, object] | None,
        *others: object,
        **options: object,
    ) -> Any:
        if tf.executing_eagerly():
            return function(*args, **(kwargs or {}))
        return converted_call(function, args, kwargs, *others, **options)

    with mock.patch.object(autograph, "converted_call", call):
        yield


# The ops that have run.


@dataclasses.dataclass(frozen=True)
class LoggedOp:
    """An op that has run eagerly.

    Attributes:
      input_ids, output_ids: Its tensors, as `tensor_id` gives them.
      inputs: The tensors themselves, for a reduction or a slice.
      attributes: Each attribute's name, followed by its value.
    """

    type: str
    input_ids: list[int]
    output_ids: list[int]
    inputs: Sequence[tf.Tensor]
    attributes: Sequence[object]

    def get_attr(self, name: str) -> Any:
        """Returns an attribute's value, as the method of a `tf.Operation` does."""
        return dict(zip(self.attributes[::2], self.attributes[1::2], strict=True))[name]


_op_log: contextvars.ContextVar[list[LoggedOp]] = contextvars.ContextVar("op_log")


def tensor_id(tensor: object) -> int:
    """Returns a number that no other eager tensor ever has, or -1 for any other value."""
    return -1 if tf.is_symbolic_tensor(tensor) else getattr(tensor, "_id", -1)


@contextlib.contextmanager
def logging_ops() -> Iterator[None]:
    """Keeps the ops that this thread runs in the block, for `logged_ops`."""
    log: list[LoggedOp] = []

    def note(op_type: str, inputs: Sequence[Any], attributes: Any, outputs: Sequence[Any]) -> None:
        op = LoggedOp(
            type=op_type,
            input_ids=list(map(tensor_id, inputs)),
            output_ids=list(map(tensor_id, outputs)),
            inputs=inputs if op_type in _OPS_WITH_KEPT_INPUTS else (),
            attributes=attributes or (),
        )
        log.append(op)

    token = _op_log.set(log)
    try:
        with _reporting_ops(note):
            yield
    finally:
        _op_log.reset(token)


def logged_ops() -> list[LoggedOp]:
    """Returns the ops so far of the innermost `logging_ops`, in order."""
    return list(_op_log.get(()))


@contextlib.contextmanager
def _reporting_ops(note: Callable[..., None]) -> Iterator[None]:
    """Calls `note` after each eager op of this thread, with its type, tensors and attributes."""

    def callback(
        op_type: str | bytes,
        inputs: Sequence[tf.Tensor],
        attributes: Sequence[object],
        outputs: Sequence[tf.Tensor] | None,
        op_name: str | None = None,
        graph: tf.Graph | None = None,
    ) -> None:
        if graph is None:
            note(tf.compat.as_str(op_type), inputs, attributes, outputs or ())

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


# The variables that are used.


@dataclasses.dataclass
class VariableUse:
    """A variable that eager code has used.

    Attributes:
      variable: A weak reference, since eager code may make a variable and drop it again.
      before: Its value when it was first used.
      is_new: Whether it was made during the watch.
    """

    variable: weakref.ref[tf.Variable]
    handle: tf.Tensor
    before: tf.Tensor
    is_new: bool
    is_written: bool = False


class VariableWatch:
    """Notes what this thread does to variables, other than while it builds a layer.

    Attributes:
      uses: By the id of the variable's handle, in order of first use.
      op_types: The types of the ops that have run eagerly.
      functions: The traced functions that have been called.
    """

    def __init__(self) -> None:
        self.uses: dict[int, VariableUse] = {}
        self.op_types: set[str] = set()
        self.functions: list[ConcreteFunction] = []
        self._thread = threading.get_ident()
        self._is_paused = False
        self._made: dict[int, tf.Tensor] = {}  # It holds each handle, so that no id is reused.
        self._kept_alive: list[tf.Variable] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watches within the block."""
        variable_class = resource_variable_ops.BaseResourceVariable
        function_class = concrete_function.ConcreteFunction
        # An op is reported only once it has run, but every use of a variable begins with this.
        handle = property(self._get_handle, self._set_handle)
        call = self._noting_calls(function_class._call_flat)
        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.object(variable_class, "_handle", handle, create=True))
            patches.enter_context(mock.patch.object(function_class, "_call_flat", call))
            for kind in LAYERS:
                build = self._pausing(kind._maybe_build)
                patches.enter_context(mock.patch.object(kind, "_maybe_build", build))
            patches.enter_context(_reporting_ops(self._note_op))
            yield

    @property
    def _is_on(self) -> bool:
        is_ours = threading.get_ident() == self._thread
        return is_ours and not self._is_paused and tf.executing_eagerly()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        was_paused = self._is_paused
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _pausing(self, build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def paused_build(*args: object, **kwargs: object) -> Any:
            with self._paused() if self._is_on else contextlib.nullcontext():
                return build(*args, **kwargs)

        return paused_build

    def _get_handle(self, variable: tf.Variable) -> tf.Tensor:
        if "_handle" not in vars(variable):
            raise AttributeError("_handle")
        self._note_use(variable)
        return vars(variable)["_handle"]

    def _set_handle(self, variable: tf.Variable, handle: tf.Tensor) -> None:
        vars(variable)["_handle"] = handle
        if self._is_on and not _is_result_of_a_write(variable):
            self._made[id(handle)] = handle

    def _note_use(self, variable: tf.Variable) -> None:
        handle = vars(variable)["_handle"]
        if id(handle) in self.uses or not self._is_on or _is_result_of_a_write(variable):
            return
        dtype = vars(variable).get("_dtype")
        if dtype is None or tf.is_symbolic_tensor(handle):
            return
        with self._paused():
            if not tf.raw_ops.VarIsInitializedOp(resource=handle):  # It is still being made.
                return
            before = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        is_new = id(handle) in self._made
        self.uses[id(handle)] = VariableUse(weakref.ref(variable), handle, before, is_new)

    def _note_op(
        self, op_type: str, inputs: Sequence[tf.Tensor], attributes: Sequence[object], *_: object
    ) -> None:
        if not self._is_on:
            return
        self.op_types.add(op_type)
        if op_type in graphs.UNSEEDED_POOLINGS and not _has_a_seed(attributes):
            self.op_types.add(graphs.UNSEEDED_POOLINGS[op_type])
        if not op_type.startswith(_READING_OPS):
            self._note_writes(inputs)

    def _note_writes(self, handles: Sequence[tf.Tensor]) -> None:
        for handle in handles:
            if id(handle) in self.uses:
                self.uses[id(handle)].is_written = True

    def _noting_calls(self, call_flat: Callable[..., Nest]) -> Callable[..., Nest]:
        """Wraps the call of a traced function, whose variables only its graph shows."""

        def call(function: ConcreteFunction, *args: object, **kwargs: object) -> Nest:
            if not self._is_on:
                return call_flat(function, *args, **kwargs)
            with self._paused():
                used = tf_private.variables_used_by(function)
                written = tf_private.variables_used_by(function, written=True)
                handles = [variable.handle for variable in written]
            self.functions.append(function)
            self._kept_alive += used  # Some of them are only made to stand for a handle.
            for variable in used:
                if "_handle" in vars(variable):
                    self._note_use(variable)
            self._note_writes(handles)
            with self._paused():
                return call_flat(function, *args, **kwargs)

        return call


def _is_result_of_a_write(variable: tf.Variable) -> bool:
    """Returns whether it is what `assign` returns, which shares another variable's handle."""
    return isinstance(variable, resource_variable_ops._UnreadVariable)


# Keras's state.


def global_seed_generator() -> keras.random.SeedGenerator:
    """Returns what Keras 3 draws from when it is given no seed."""
    return seed_generator.global_seed_generator()


@contextlib.contextmanager
def with_global_seed_generator(generator: keras.random.SeedGenerator) -> Iterator[None]:
    """Has Keras 3 draw from `generator` in the block, although seeding has replaced it since."""
    usual = global_state.get_global_attribute(_GLOBAL_SEEDS)
    global_state.set_global_attribute(_GLOBAL_SEEDS, generator)
    try:
        yield
    finally:
        global_state.set_global_attribute(_GLOBAL_SEEDS, usual)


def is_built(optimizer: Optimizer) -> bool:
    """Returns whether an optimizer of either library has made its slots."""
    attributes = vars(optimizer)
    return bool(attributes.get("built") or attributes.get("_built") or attributes.get("_slots"))


def align_nadam(optimizer: Optimizer) -> None:
    """Sets the count that tf_keras's Nadam keeps in Python, which no checkpoint holds."""
    if "_u_product_counter" in vars(optimizer):
        vars(optimizer)["_u_product_counter"] = int(optimizer.iterations) + 1


# Keras's settings.


def compiled_losses(model: Model) -> Nest:
    """Returns the losses and the loss weights that `compile` was given."""
    if isinstance(model, keras.Model):
        compiled = vars(model).get("_compile_loss")
    else:
        compiled = vars(model).get("compiled_loss")
    return getattr(model, "loss", None), getattr(compiled, "_user_loss_weights", None)


def compiled_metrics(model: Model) -> Nest:
    """Returns the metrics and the weighted metrics that `compile` was given."""
    name = "_compile_metrics" if isinstance(model, keras.Model) else "compiled_metrics"
    given = getattr(vars(model).get(name), "__dict__", {})
    return given.get("_user_metrics"), given.get("_user_weighted_metrics")


def wrapped_function(loss_or_metric: object) -> Nest:
    """Returns the function that a stock loss or metric calls and its arguments, or two Nones."""
    attributes = vars(loss_or_metric)
    return attributes.get("fn", attributes.get("_fn")), attributes.get("_fn_kwargs")


def wiring(model: Layer) -> list[Nest]:
    """Returns each call in a Functional model, and then its outputs. Any other layer has none.

    A call is a layer or an operation with its arguments, in which each tensor is a pair of numbers:
    those of the call that makes it, and of the output.
    """
    by_depth = vars(model).get("_nodes_by_depth")
    if not by_depth or isinstance(model, tf_keras.Sequential):
        return []
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
    numbers = {id(node): number for number, node in enumerate(nodes)}

    def numbered(value: object) -> object:
        if not hasattr(value, "_keras_history"):
            return value
        operation, node_index, output = value._keras_history
        return numbers.get(id(operation._inbound_nodes[node_index])), output

    def call_of(node: Any) -> Nest:
        if isinstance(model, keras.Model):
            operation = node.operation
            arguments = node.arguments.args, node.arguments.kwargs
        else:
            operation = node.layer
            arguments = node.call_args, node.call_kwargs
        return operation, tf.nest.map_structure(numbered, arguments)

    return [*map(call_of, nodes), list(map(numbered, model.outputs))]


def _has_a_seed(attributes: Sequence[object]) -> bool:
    """Returns whether an eager op has a seed. Its attributes' names and values alternate."""
    values = dict(zip(attributes[::2], attributes[1::2], strict=True))
    return bool(values.get("seed") or values.get("seed2"))
