"""Running averages of what steps return, and the Keras metrics that they feed."""

import collections
import logging
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from controller.compat import tf_private
from controller.compat.variables import VariableNamer, tf_variable
from controller.errors import ConfigError
from controller.runners.base import flatten_metrics

_log = logging.getLogger("epicycle")

_FOR_METRICS = ("labels", "outputs")


class Tally:
    """Each scalar in a step's logs is averaged, weighted by the number of examples."""

    def __init__(self, metrics: Sequence[Any]) -> None:
        self._metrics = list(metrics)
        names = collections.Counter(metric.name for metric in self._metrics)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ConfigError(f"build_metrics returned two metrics named {repeated[0]!r}.")
        self.names: list[str] = []
        # Steps, examples, then a weighted sum for each name: one variable is one op a step.
        # It is made before its length is known, since a step that makes one is traced twice.
        self._totals = tf.Variable(tf.zeros(0, tf.float64), shape=[None], trainable=False)
        self._is_sized = False

    def add(
        self, logs: Any, examples: Any, opens_step: Any = True, *, may_be_empty: bool = False
    ) -> dict[str, tf.Tensor]:
        """Call it while tracing a step, for each piece of the batch. Returns the scalars."""
        if not isinstance(logs, Mapping):
            raise ConfigError(
                "train_step and validation_step must return a dict, such as {'loss': loss}, "
                f"not {type(logs).__name__}."
            )
        if all(key in logs for key in _FOR_METRICS):
            if may_be_empty and tf.is_tensor(examples):
                tf.cond(examples > 0, lambda: self._update_metrics(logs), lambda: None)
            else:
                self._update_metrics(logs)
        scalars = {
            name: tf.cast(value, tf.float64)
            for name, value in logs.items()
            if name not in _FOR_METRICS and _is_scalar(value)
        }
        if not self._is_sized:
            self._is_sized = True
            self.names = sorted(scalars, key=lambda name: (name != "loss", name))
            with tf.init_scope():
                self._totals.assign(tf.zeros(2 + len(scalars), tf.float64))
        counts = [tf.cast(opens_step, tf.float64), tf.cast(examples, tf.float64)]
        self._totals.assign_add([*counts, *(scalars[name] * counts[1] for name in self.names)])
        return scalars

    def _update_metrics(self, logs: Mapping[str, Any]) -> None:
        for metric in self._metrics:
            try:
                tf_private.with_autograph(metric.update_state)(logs["labels"], logs["outputs"])
            except (TypeError, ValueError, AttributeError) as error:
                dicts = [key for key in _FOR_METRICS if isinstance(logs[key], Mapping)]
                if not (dicts and type(metric).__module__.startswith(("keras.", "tf_keras."))):
                    raise
                raise ConfigError(
                    f"The metric {metric.name!r} takes tensors, but the {dicts[0]} are a dict of "
                    f"{', '.join(map(repr, logs[dicts[0]]))}. Subclass it, and pick a key in "
                    "update_state."
                ) from error

    def drop_idle_metrics(self, step: Any, step_name: str) -> None:
        """A metric that the traced `step` never updates would read 0 for ever."""
        used = {id(handle) for handle in step.captured_inputs}
        for metric in list(self._metrics):
            handles = {id(tf_variable(variable).handle) for variable in metric.variables}
            if handles and used.isdisjoint(handles):
                self._metrics.remove(metric)
                _log.warning(
                    "The metric %r is left out, as %s never updates it. Return 'labels' and "
                    "'outputs' in its logs.",
                    metric.name,
                    step_name,
                )

    def reset(self) -> None:
        self._totals.assign(tf.zeros_like(self._totals))
        for metric in self._metrics:
            metric.reset_state()

    def counts(self) -> tuple[float, float]:
        """The steps and the examples since the last reset."""
        return tuple(self._totals.numpy()[:2].tolist())

    def means(self) -> dict[str, float]:
        _, examples, *sums = self._totals.numpy().tolist()
        pairs = zip(self.names, sums, strict=True)
        return {name: total / examples for name, total in pairs if examples}

    def results(self) -> dict[str, float]:
        """Eager, because a user's metric may compute its result with NumPy."""
        results = self.means()
        for metric in self._metrics:
            result = metric.result()
            results.update(result if isinstance(result, Mapping) else {metric.name: result})
        return flatten_metrics(results)

    def export(self) -> list[Any]:
        """The running sums as lists, for another worker to `merge`."""
        return [variable.numpy().tolist() for variable in self._sums()]

    def merge(self, exported: list[Any]) -> None:
        for variable, values in zip(self._sums(), exported, strict=True):
            variable.assign_add(tf.constant(values, variable.dtype))

    def _sums(self) -> list[Any]:
        return [self._totals, *(tf_variable(v) for each in self._metrics for v in each.variables)]

    def variables(self, namer: VariableNamer) -> dict[str, tf.Variable]:
        by_name = {metric.name: metric for metric in self._metrics}
        named = namer.name("averages", {"totals": self._totals, "metrics": by_name}, metrics=True)
        rest = [variable for metric in self._metrics for variable in metric.variables]
        return named | namer.name_by_position("averages/unnamed", rest)


def _is_scalar(value: Any) -> bool:
    if isinstance(value, numbers.Real):
        return True
    is_tensor = isinstance(value := tf_variable(value), tf.Tensor | tf.Variable)
    return is_tensor and value.shape.rank == 0 and value.dtype != tf.string
