"""Holds the uses of either Keras's private API for optimizers. tests/compat guards them."""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf
import tf_keras

from controller.compat.keras_private import Method, with_attributes
from controller.types import Nest, Optimizer, Variable

_AgeOf: TypeAlias = Callable[[tf.Variable], tf.Tensor | None]
_NadamProduct: TypeAlias = Callable[[tf.Tensor, float], tf.Tensor]
_OPTIMIZER_SETTINGS = ("learning_rate", "beta_1", "beta_2", "decay", "momentum", "rho")


def build_legacy_optimizer(optimizer: Optimizer, variables: Sequence[tf.Variable]) -> None:
    """Creates the variables of a `tf_keras.optimizers.legacy` optimizer, which has no `build`."""
    optimizer._create_all_weights(variables)


def legacy_optimizer_state(optimizer: Optimizer) -> dict[str, Nest]:
    """Returns the slots and hyperparameters of a legacy tf_keras optimizer, by name."""
    slots = {
        name: [slots_of_variable.get(name) for slots_of_variable in optimizer._slots.values()]
        for name in optimizer.get_slot_names()
    }
    return {"iterations": optimizer.iterations, **optimizer._hyper, **slots}


def optimizer_variables(optimizer: Optimizer) -> list[Variable]:
    """Returns an optimizer's `variables`, whether that is a property or a method."""
    variables = optimizer.variables
    return list(variables if isinstance(variables, list | tuple) else variables())


def is_optimizer_setting(key: str, variable: tf.Variable) -> bool:
    """Returns whether an optimizer keeps a constructor argument in this variable."""
    return variable.shape.rank == 0 and key.rpartition("/")[2] in _OPTIMIZER_SETTINGS


def slot_order(optimizer: Optimizer, variables: Mapping[str, tf.Variable]) -> list[str | None]:
    """Returns the key of the variable that each index in an optimizer's lists of slots is for."""
    key_by_id = {variable._unique_id: key for key, variable in variables.items()}
    if isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer):
        return [key_by_id.get(unique_id) for unique_id in optimizer._slots]
    if isinstance(optimizer, keras.optimizers.Optimizer):
        index_by_id = getattr(optimizer, "_trainable_variables_indices", {})
    else:
        index_by_id = getattr(optimizer, "_index_dict", {})
    key_by_index = {index: key_by_id.get(unique_id) for unique_id, index in index_by_id.items()}
    count = max(key_by_index, default=-1) + 1
    return [key_by_index.get(index) for index in range(count)]


def adam_slots(optimizer: Optimizer, variable: tf.Variable) -> tuple[Variable, Variable]:
    """Returns the momentum and the velocity that Adam keeps for a variable."""
    index = _slot_index(optimizer, variable)
    return optimizer._momentums[index], optimizer._velocities[index]


def momentum_slot(optimizer: Optimizer, variable: tf.Variable) -> Variable:
    """Returns the momentum that SGD keeps for a variable."""
    return optimizer.momentums[_slot_index(optimizer, variable)]


def adagrad_slot(optimizer: Optimizer, variable: tf.Variable) -> tf.Variable:
    """Returns the accumulator that Keras 3's Adagrad keeps for a variable."""
    return optimizer._accumulators[_slot_index(optimizer, variable)].value


def _slot_index(optimizer: Optimizer, variable: tf.Variable) -> int:
    if isinstance(optimizer, keras.optimizers.Optimizer):
        return optimizer._get_variable_index(variable)
    return optimizer._index_dict[optimizer._var_key(variable)]


def configured_learning_rate(optimizer: Optimizer) -> Any:
    """Returns the variable, the schedule or the function that gives an optimizer its rate.

    tf_keras's public property lags a step behind.
    """
    hyperparameters = getattr(optimizer, "_hyper", None)
    return hyperparameters["learning_rate"] if hyperparameters else optimizer._learning_rate


@contextlib.contextmanager
def using_schedule(optimizer: Optimizer, schedule: object) -> Iterator[None]:
    """Replaces an optimizer's schedule for a block.

    Keras 3's public setter would not take the old one back.
    """
    hyperparameters = getattr(optimizer, "_hyper", None)
    holder = hyperparameters or vars(optimizer)
    key = "learning_rate" if hyperparameters else "_learning_rate"
    previous = holder[key]
    holder[key] = schedule
    try:
        yield
    finally:
        holder[key] = previous


@contextlib.contextmanager
def updating_by_age(
    optimizer: Optimizer, age_of: _AgeOf, nadam_product: _NadamProduct
) -> Iterator[None]:
    """Makes each update traced in the block take its variable's age for the optimizer's iterations.

    Args:
      age_of: Returns how many updates a variable has had, or None if it has had them all.
      nadam_product: Returns the product of so many of Nadam's momentum rates, given their decay.
    """
    if hasattr(optimizer, "update_step"):
        methods = {"update_step": _update_step_by_age(optimizer, age_of, nadam_product)}
    else:
        methods = {
            name: _legacy_apply_by_age(optimizer, name, age_of, nadam_product)
            for name in ("_resource_apply_dense", "_resource_apply_sparse")
        }
    with with_attributes(optimizer, methods):
        yield


def _update_step_by_age(
    optimizer: Optimizer, age_of: _AgeOf, nadam_product: _NadamProduct
) -> Method:
    """Returns a replacement for an optimizer's `update_step`."""
    usual_step = optimizer.update_step

    def update_step(gradient: tf.Tensor, variable: Variable, *rate: tf.Tensor) -> object:
        is_tf_keras_nadam = "_u_product_counter" in vars(optimizer)
        age = age_of(variable)
        if age is None and is_tf_keras_nadam:
            age = optimizer.iterations  # Its own counter counts traces, and unfreezing takes two.
        if age is None:
            return usual_step(gradient, variable, *rate)
        overrides = {"_iterations": age}
        if is_tf_keras_nadam:  # It multiplies by the next rate itself, within `update_step`.
            product = nadam_product(age, 1)
            product.assign = lambda value: None
            overrides["_u_product"] = product
            overrides["_u_product_counter"] = -1
        elif "_u_product" in vars(optimizer):
            overrides["_u_product"] = nadam_product(age + 1, 1)
        with with_attributes(optimizer, overrides):
            return usual_step(gradient, variable, *rate)

    return update_step


def _legacy_apply_by_age(
    optimizer: Optimizer, method_name: str, age_of: _AgeOf, nadam_product: _NadamProduct
) -> Method:
    """Returns a replacement for a method in which a legacy optimizer updates one variable."""
    usual_apply = getattr(optimizer, method_name)

    def apply(
        gradient: tf.Tensor, variable: tf.Variable, *indices: tf.Tensor, apply_state: object = None
    ) -> object:
        age = age_of(variable)
        if age is not None:
            device = variable.device
            dtype = variable.dtype.base_dtype
            rate = optimizer._decayed_lr(dtype)
            overrides = {"_iterations": age, "_decayed_lr": lambda dtype: rate}
            if "_m_cache" in vars(optimizer):
                # Nadam does not assign to a cache of another dtype.
                overrides["_m_cache"] = types.SimpleNamespace(dtype=None)
                overrides["_m_cache_read"] = nadam_product(age, optimizer._initial_decay)
            apply_state = {(device, dtype): {}}
            with with_attributes(optimizer, overrides):
                optimizer._prepare_local(device, dtype, apply_state)
        return usual_apply(gradient, variable, *indices, apply_state=apply_state)

    return apply
