"""Names for the things that are passed around. Importing this module does not load TensorFlow.

Epicycle works with two Keras libraries, which share no base class. A type checker sees each name
as the union of both. At run time the names are only annotations, so they need not load either.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import keras
    import tensorflow as tf
    import tf_keras

    Model: TypeAlias = keras.Model | tf_keras.Model
    Layer: TypeAlias = keras.Layer | tf_keras.layers.Layer
    Optimizer: TypeAlias = keras.Optimizer | tf_keras.optimizers.Optimizer
    Metric: TypeAlias = keras.Metric | tf_keras.metrics.Metric
    Callback: TypeAlias = keras.callbacks.Callback | tf_keras.callbacks.Callback
    PyDataset: TypeAlias = keras.utils.PyDataset | tf_keras.utils.Sequence
    Variable: TypeAlias = keras.Variable | tf.Variable
    ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
else:
    Model = Layer = Optimizer = Metric = Callback = PyDataset = Variable = ConcreteFunction = Any

# A tensor, or any nesting of tuples, lists and dicts of tensors, as `tf.nest` takes them.
Nest: TypeAlias = Any
# A nest whose tensors have a row for each example. Usually it is (features, labels).
Batch: TypeAlias = Nest
# A nest of `tf.TypeSpec`, which describes a batch.
BatchSpec: TypeAlias = Nest
# What `train_step` and `validation_step` return: nests by name.
Logs: TypeAlias = Mapping[str, Nest]
# Results that are ready to be recorded, such as {"validation/loss": 0.3}.
MetricValues: TypeAlias = Mapping[str, float]
# A value that `json.dumps` takes.
Json: TypeAlias = Any
# Long work asks this between batches, and ends early once it returns True.
ShouldStop: TypeAlias = Callable[[], bool]
