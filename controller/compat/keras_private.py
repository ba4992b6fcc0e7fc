"""Every use of either Keras's private API. tests/compat guards them."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
import tf_keras
from keras.src.backend.common import global_state
from keras.src.layers.preprocessing.index_lookup import IndexLookup
from tf_keras.src import backend as tf_keras_backend
from tf_keras.src.layers.preprocessing.index_lookup import IndexLookup as TfKerasIndexLookup
from tf_keras.src.mixed_precision.autocast_variable import AutoCastVariable

# What StringLookup, IntegerLookup and the layer inside TextVectorization all are.
LOOKUPS = (IndexLookup, TfKerasIndexLookup)


def lookup_tokens(layer: Any) -> tf.Tensor:
    """In order, without mask and unknown tokens. `get_vocabulary` loses bytes that are no UTF-8."""
    dtype = tf.as_dtype(layer.vocabulary_dtype)
    if layer.lookup_table.size() == 0:
        return tf.zeros([0], dtype)
    tokens, ids = layer.lookup_table.export()[:: -1 if layer.invert else 1]
    return tf.cast(tf.gather(tokens, tf.argsort(ids)), dtype)


def set_lookup_tokens(layer: Any, tokens: tf.Tensor, idf_weights: tf.Tensor | None) -> None:
    """Unlike `set_vocabulary`, takes any size, and IDF weights that are already padded."""
    layer.lookup_table = layer._lookup_table_from_tokens(tokens)
    layer._frozen_vocab_size = layer.vocabulary_size()
    layer.input_vocabulary = layer.input_idf_weights = None  # Or a saved config would keep them.
    if idf_weights is not None:
        layer.idf_weights = tf.Variable(idf_weights, shape=[None], trainable=False)
        layer.idf_weights_const = idf_weights


def idf_weights(layer: Any) -> tf.Tensor | None:
    return getattr(layer, "idf_weights_const", None)


def allow_another_size(layer: Any) -> None:
    layer._frozen_vocab_size = None


def awaits_adapt(feature_space: Any) -> bool:
    return not feature_space._is_adapted and bool(feature_space._list_adaptable_preprocessors())


def mark_adapted(feature_space: Any) -> None:
    feature_space._is_adapted = True


def set_trainable_alone(layer_or_variable: Any, is_trainable: bool) -> None:
    """The public setter also changes all that a layer holds."""
    layer_or_variable._trainable = is_trainable


def mask_of(tensor: Any) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def copy_mask(source: Any, target: Any) -> None:
    set_mask(target, mask_of(source))


def set_mask(tensor: Any, mask: tf.Tensor | None) -> None:
    if mask is not None:
        tensor._keras_mask = mask


def tf_keras_generator(layer: Any) -> tf.random.Generator | None:
    """The generator behind a tf_keras layer's randomness, which `layer.variables` leaves out."""
    return getattr(vars(layer).get("_random_generator"), "_generator", None)


def seed_of_initializer(initializer: Any) -> int | None:
    """Returns the seed that it was given, or that it drew for itself."""
    seed = getattr(getattr(initializer, "_random_generator", None), "_seed", None)
    seed = seed or getattr(initializer, "seed", None)
    return seed if isinstance(seed, int) else None


def without_autocast(variable: Any) -> Any:
    """Under mixed precision, tf_keras wraps each variable in one that casts as it is read."""
    return variable._variable if isinstance(variable, AutoCastVariable) else variable


def is_compiled(model: Any) -> bool:
    return bool(vars(model).get("compiled") is True or vars(model).get("_is_compiled"))


def has_compiled_metrics(model: Any) -> bool:
    if isinstance(model, keras.Model):
        return model._compile_metrics is not None
    compiled = model.compiled_metrics
    return bool(compiled._user_metrics or compiled._user_weighted_metrics)


def compile_arguments(model: Any) -> dict[str, Any]:
    """Returns what compiles another model like this one, with no state in common."""

    def afresh(each: Any) -> Any:
        return type(each).from_config(each.get_config()) if hasattr(each, "variables") else each

    if isinstance(model, keras.Model):
        metrics = model._compile_metrics
        loss_weights = getattr(model._compile_loss, "_user_loss_weights", None)
    else:
        metrics, loss_weights = model.compiled_metrics, model.compiled_loss._user_loss_weights
    return {
        "optimizer": afresh(model.optimizer),
        "loss": model.loss,
        "loss_weights": loss_weights,
        **{
            name: keras.tree.map_structure(afresh, getattr(metrics, f"_user_{name}", None))
            for name in ("metrics", "weighted_metrics")
        },
    }


def is_bookkeeping(attribute: str) -> bool:
    """Whether Keras itself keeps this attribute on a layer, a metric or an optimizer."""
    return attribute.startswith("_self_") or attribute in _BOOKKEEPING


_BOOKKEEPING = frozenset(
    {
        "_functional",
        "_input_coordinates",
        "_input_layers",
        "_layers",
        "_metrics",
        "_non_trainable_variables",
        "_non_trainable_weights",
        "_operations",
        "_output_coordinates",
        "_output_layers",
        "_predict_counter",
        "_seed_generators",
        "_steps_per_execution",
        "_test_counter",
        "_train_counter",
        "_trainable_variables",
        "_trainable_weights",
        "_variables",
    }
)


def build_legacy_optimizer(optimizer: Any, variables: Sequence[tf.Variable]) -> None:
    optimizer._create_all_weights(variables)


def legacy_optimizer_state(optimizer: Any) -> dict[str, Any]:
    """The slots and hyperparameters of a `tf_keras.optimizers.legacy` optimizer, by name."""
    slots = {
        name: [of_variable.get(name) for of_variable in optimizer._slots.values()]
        for name in optimizer.get_slot_names()
    }
    return {"iterations": optimizer.iterations, **optimizer._hyper, **slots}


def slot_order(optimizer: Any, variables: Mapping[str, tf.Variable]) -> list[str | None]:
    """The key of the variable that each place in an optimizer's lists of slots belongs to."""
    keys = {variable._unique_id: key for key, variable in variables.items()}
    if isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer):
        return [keys.get(identity) for identity in optimizer._slots]
    is_keras3 = isinstance(optimizer, keras.optimizers.Optimizer)
    places = getattr(optimizer, "_trainable_variables_indices" if is_keras3 else "_index_dict", {})
    by_place = {place: keys.get(identity) for identity, place in places.items()}
    return [by_place.get(place) for place in range(max(by_place, default=-1) + 1)]


def adam_slots(optimizer: Any, variable: tf.Variable) -> tuple[tf.Variable, tf.Variable]:
    """The momentum and the velocity that Keras 3's Adam keeps for a variable."""
    index = optimizer._get_variable_index(variable)
    return optimizer._momentums[index].value, optimizer._velocities[index].value


def adagrad_slot(optimizer: Any, variable: tf.Variable) -> tf.Variable:
    return optimizer._accumulators[optimizer._get_variable_index(variable)].value


def configured_learning_rate(optimizer: Any) -> Any:
    """A variable, a schedule or a function. tf_keras's public property lags a step behind."""
    hyperparameters = getattr(optimizer, "_hyper", None)
    return hyperparameters["learning_rate"] if hyperparameters else optimizer._learning_rate


@contextlib.contextmanager
def using_schedule(optimizer: Any, schedule: Any) -> Iterator[None]:
    """In place of the one that it has. Keras 3's public setter would not take the old one back."""
    hyperparameters = getattr(optimizer, "_hyper", None)
    place, key = (
        (hyperparameters, "learning_rate")
        if hyperparameters
        else (vars(optimizer), "_learning_rate")
    )
    before, place[key] = place[key], schedule
    try:
        yield
    finally:
        place[key] = before


def optimizer_variables(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables if isinstance(variables, list | tuple) else variables())


def is_optimizer_setting(key: str, variable: tf.Variable) -> bool:
    """Whether an optimizer keeps a constructor argument in this variable."""
    return variable.shape.rank == 0 and key.rpartition("/")[2] in _OPTIMIZER_SETTINGS


_OPTIMIZER_SETTINGS = ("learning_rate", "beta_1", "beta_2", "decay", "momentum", "rho")


# What the stock callbacks carry from one epoch or batch to the next, in either library.
CALLBACK_STATE = {
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    "ModelCheckpoint": (
        "best",
        "epochs_since_last_save",
        "_batches_seen_since_last_saving",
        "_last_batch_seen",
    ),
    "CSVLogger": ("keys",),
    "TensorBoard": ("_global_train_batch", "_global_test_batch"),
    "History": ("epoch", "history"),
}


def profiles_batches(tensorboard: Any) -> bool:
    return bool(tensorboard._should_trace)


def attributes_set_by_keras(kind: type) -> set[str]:
    """A superset: every name that the methods of its stock base classes mention."""
    bases = (each for each in kind.__mro__ if each.__module__.startswith(("keras.", "tf_keras.")))
    methods = (inspect.unwrap(each) for base in bases for each in vars(base).values())
    return {name for each in filter(inspect.isfunction, methods) for name in each.__code__.co_names}


def set_batch_count(model: Any, count: int) -> None:
    """tf_keras's TensorBoard callback plots each batch against this."""
    if isinstance(model, tf_keras.Model):
        model._train_counter.assign(count)


def trainable_as_compiled(model: Any) -> list[tuple[Any, bool]]:
    """tf_keras's `fit` goes by each layer's `trainable` at `compile`, and Keras 3's does not."""
    return (
        list(model._compiled_trainable_state.items()) if isinstance(model, tf_keras.Model) else []
    )


def give_saveable_generator(layer: Any, seed: int) -> None:
    """To a tf_keras layer that would keep its random state inside an op."""
    source = vars(layer).get("_random_generator")
    if getattr(source, "_rng_type", None) == "legacy_stateful":
        source._generator = tf.random.Generator.from_seed(source._seed or seed)
        source._rng_type, source._built = "stateful", True


@contextlib.contextmanager
def global_seeds_preserved() -> Iterator[None]:
    """What `set_random_seed` replaces in either library, and tf_keras's kind of generator."""
    names = "global_random_seed", "global_seed_generator"
    of_keras = {name: global_state.get_global_attribute(name) for name in names}
    of_tf_keras = getattr(tf_keras_backend._SEED_GENERATOR, "generator", None)
    uses_generators = tf_keras_backend._USE_GENERATOR_FOR_RNG
    try:
        yield
    finally:
        for name, value in of_keras.items():
            global_state.set_global_attribute(name, value)
        tf_keras_backend._SEED_GENERATOR.generator = of_tf_keras
        tf_keras_backend._USE_GENERATOR_FOR_RNG = uses_generators


@contextlib.contextmanager
def updating_by_age(
    optimizer: Any,
    age_of: Callable[[tf.Variable], tf.Tensor | None],
    nadam_product: Callable[[tf.Tensor, float], tf.Tensor],
) -> Iterator[None]:
    """While a step is traced, a variable's update takes its age for the optimizer's iterations.

    Args:
      age_of: Returns how many updates a variable has had, or None if it has had them all.
      nadam_product: Returns the product of so many of Nadam's momentum rates, given their decay.
    """

    def update_step(gradient: Any, variable: Any, *rate: Any) -> Any:
        age = age_of(variable)
        if age is None and "_u_product_counter" in vars(optimizer):
            age = optimizer.iterations  # That counter counts traces, and a thaw takes two.
        if age is None:
            return usual_step(gradient, variable, *rate)
        own: dict[str, Any] = {"_iterations": age}
        if "_u_product_counter" in vars(optimizer):  # tf_keras's Nadam takes the next rate in here.
            own |= {"_u_product": nadam_product(age, 1), "_u_product_counter": -1}
            own["_u_product"].assign = lambda value: None
        elif "_u_product" in vars(optimizer):
            own["_u_product"] = nadam_product(age + 1, 1)
        with _with_attributes(optimizer, own):
            return usual_step(gradient, variable, *rate)

    def legacy(usual: Callable[..., Any]) -> Callable[..., Any]:
        def apply(gradient: Any, variable: Any, *indices: Any, apply_state: Any = None) -> Any:
            if (age := age_of(variable)) is not None:
                kind = variable.device, variable.dtype.base_dtype
                rate = optimizer._decayed_lr(kind[1])
                own = {"_iterations": age, "_decayed_lr": lambda dtype: rate}
                if "_m_cache" in vars(optimizer):
                    own["_m_cache"] = types.SimpleNamespace(dtype=None)  # So it is not assigned to.
                    own["_m_cache_read"] = nadam_product(age, optimizer._initial_decay)
                apply_state = {kind: {}}
                with _with_attributes(optimizer, own):
                    optimizer._prepare_local(*kind, apply_state)
            return usual(gradient, variable, *indices, apply_state=apply_state)

        return apply

    if hasattr(optimizer, "update_step"):
        usual_step, methods = optimizer.update_step, {"update_step": update_step}
    else:
        names = "_resource_apply_dense", "_resource_apply_sparse"
        methods = {name: legacy(getattr(optimizer, name)) for name in names}
    with _with_attributes(optimizer, methods):
        yield


@contextlib.contextmanager
def _with_attributes(owner: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Goes past Keras's tracking of what is assigned."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


def function_wrapped_by(metric: Any) -> Any:
    """Returns the function of a MeanMetricWrapper, and None for any other metric."""
    return metric._fn if type(metric).__name__ == "MeanMetricWrapper" else None
