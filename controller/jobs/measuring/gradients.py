"""Has a step show Python the gradients that it gives to its optimizers."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat, keras_private
from controller.compat.variables import handles_of
from controller.engine.step.train_step import TrainStep
from controller.jobs.measuring import outputs
from controller.solver.gradients import Gradient
from controller.types import Optimizer, Variable

_Pairs = Iterable[tuple[Gradient | None, Variable]]


class GradientTap:
    """Collects the gradients of a step that is traced while it is `attached`.

    Args:
      weights: The variables to collect them for, by key.

    Attributes:
      optimizers: The step's optimizers, without any wrappers.
      keys_by_optimizer: For each one's id, the keys of the variables that it has gradients for.
    """

    def __init__(self, step: TrainStep, weights: Mapping[str, tf.Variable]) -> None:
        self.optimizers = keras_compat.distinct_parts(step.optimizers)
        self.keys_by_optimizer: dict[int, set[str]] = collections.defaultdict(set)
        self._step = step
        self._keys = {
            handle: key for key, variable in weights.items() for handle in handles_of([variable])
        }
        self._by_replica: dict[tuple[str, int], np.ndarray] = {}

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Within it, a step that is traced or that runs eagerly sends its gradients here."""
        with contextlib.ExitStack() as patches:
            behind_updaters: set[int] = set()
            for updater in self._step.updaters.values():
                if updater.is_used:
                    parts = keras_compat.parts_of(updater.keras_optimizer)
                    behind_updaters.update(map(id, parts))
                    send = functools.partial(self._send, parts[0])
                    patches.enter_context(updater.showing_gradients_to(send))
            for optimizer in self.optimizers:
                if id(optimizer) not in behind_updaters:
                    patches.enter_context(self._patching(optimizer))
            yield

    def take(self) -> dict[str, np.ndarray]:
        """Returns the gradients since the last call by key, summed over the replicas."""
        totals: dict[str, np.ndarray] = {}
        for (key, _), part in sorted(self._by_replica.items(), key=lambda item: item[0]):
            totals[key] = totals[key] + part if key in totals else part
        self._by_replica = {}
        return totals

    def _patching(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which an optimizer that the step calls itself sends gradients."""
        name = "apply" if keras_compat.is_keras3(optimizer) else "apply_gradients"
        usual = getattr(optimizer, name)

        def apply(grads: Iterable[Gradient | None], trainable_variables: Sequence[Any] = ()) -> Any:
            grads = list(grads)
            variables = list(trainable_variables or self._step.parts.model.trainable_variables)
            divisor = optimizer.loss_scale_factor or 1
            self._send(optimizer, zip(grads, variables, strict=False), divisor)
            return usual(grads, trainable_variables or None)

        def apply_gradients(grads_and_vars: _Pairs, *args: object, **kwargs: object) -> Any:
            pairs = list(grads_and_vars)
            self._send(optimizer, pairs)
            return usual(pairs, *args, **kwargs)

        method = apply if name == "apply" else apply_gradients
        unconverted = tf.autograph.experimental.do_not_convert(method)
        return keras_private.with_attributes(optimizer, {name: unconverted})

    def _send(self, optimizer: Optimizer, pairs: _Pairs, divisor: float = 1) -> None:
        context = tf.distribute.get_replica_context()
        replica = tf.convert_to_tensor(context.replica_id_in_sync_group if context else 0)
        for gradient, variable in pairs:
            key = self._keys.get(min(handles_of([variable])))
            if gradient is None or key is None:
                continue
            self.keys_by_optimizer[id(optimizer)].add(key)
            dense = outputs.widened(tf.convert_to_tensor(gradient))
            outputs.send(functools.partial(self._receive, key, divisor), dense, replica)

    def _receive(self, key: str, divisor: float, gradient: np.ndarray, replica: np.ndarray) -> None:
        # A step may update a variable several times, as a critic's. The first gradient counts.
        self._by_replica.setdefault((key, int(replica)), np.array(gradient / divisor))
