"""Runs a function on this process's replicas."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from controller.cluster import devices
from controller.cluster.heartbeat import Heartbeat
from controller.cluster.workers import Workers
from controller.types import Nest

UNSHARED = "unshared"  # The name of a variable that each replica keeps to itself within a step.


class Replicas:
    """The copies of the model that a distribution strategy trains.

    Between steps every replica holds the same state, so any one copy can be saved or scored.

    Attributes:
      count: The number of replicas on all workers.
      local_count: The number in this process.
      devices: The device of each of this process's replicas.
      kind: The type of those devices: "CPU", "GPU" or "TPU".
    """

    def __init__(
        self, strategy: tf.distribute.Strategy, workers: Workers, heartbeat: Heartbeat | None = None
    ) -> None:
        self.workers = workers
        self.heartbeat = heartbeat
        self.count: int = strategy.num_replicas_in_sync
        self.local_count = self.count // workers.count
        self._strategy = strategy
        self._is_default = (
            not tf.distribute.has_strategy() and strategy is tf.distribute.get_strategy()
        )
        if self._is_default:
            self.devices = devices.gpus()[:1] or devices.virtual_cpus(1)
        else:
            self.devices = list(strategy.extended.worker_devices)
        # This is the test that tf_keras makes, which has rules of its own for a TPU.
        is_tpu = any(base.__name__.startswith("TPUStrategy") for base in type(strategy).__mro__)
        self.kind = "TPU" if is_tpu else devices.kind_of(self.devices[0])

    @property
    def scoring_devices(self) -> list[str]:
        """The devices that evaluate.

        A TPU runs only what its strategy has compiled, so there the host evaluates.
        """
        return devices.virtual_cpus(1) if self.kind == "TPU" else self.devices

    @classmethod
    def single(cls) -> "Replicas":
        """Returns the replicas of one worker under the current strategy, by default just one."""
        return cls(tf.distribute.get_strategy(), Workers())

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Gives each variable that is made in the block a copy on each replica."""
        if self._is_default:
            yield
        else:
            with self._strategy.scope(), tf.variable_creator_scope(_keep_copies_equal):
                yield

    def run(self, function: Callable[[Nest], Nest], arguments: Sequence[Nest]) -> Sequence[Nest]:
        """Calls `function` on each local replica with its own argument, and returns the results."""
        if self._is_default:
            return [function(arguments[0])]
        with self.scope():
            distributed = self._strategy.experimental_distribute_values_from_function(
                lambda context: arguments[context.replica_id_in_sync_group % self.local_count]
            )
            results = self._strategy.run(function, args=(distributed,))
        return self._strategy.experimental_local_results(results)

    def whole_variable(self, copy: tf.Variable) -> tf.Variable:
        """Returns the distributed variable that one replica's copy belongs to."""
        return self._strategy.extended.value_container(copy)


def _keep_copies_equal(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """Creates a variable whose copies are pooled as they are written.

    To pool statistics when they are read would need every worker.
    """
    name = options.get("name") or ""
    if options.get("synchronization") == tf.VariableSynchronization.ON_READ and name != UNSHARED:
        options["synchronization"] = tf.VariableSynchronization.ON_WRITE
    if "moving_" in name:  # Keras 3 lets each replica's batch norm statistics drift.
        options["aggregation"] = tf.VariableAggregation.MEAN
    with tf.init_scope():  # A layer that is built while a step is traced could not be copied.
        return create(**options)
