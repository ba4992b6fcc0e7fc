"""Running averages of what steps return, and the Keras metrics that they feed."""

import collections
import logging
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from controller.compat import graphs, tf_private
from controller.compat.variables import VariableNamer, handles_of, tf_variable
from controller.engine.step import merging, metric_updates, model_metrics
from controller.errors import ConfigError
from controller.runners.base import MAX_CELLS, flatten_metrics
from controller.solver.weighted import Ratio, warn_of_unshared_mask

_log = logging.getLogger("epicycle")

_FOR_METRICS = ("labels", "outputs")


class MetricAccumulator:
    """Each scalar in a step's logs is averaged over examples, or a weighted loss over its weights.

    Attributes:
      names: Those of the scalars.
      of_model: The model's own metrics that the step updates, once it is traced.
    """

    def __init__(self, metrics: Sequence[Any]) -> None:
        self.metrics = list(metrics)
        names = collections.Counter(metric.name for metric in self.metrics)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ConfigError(f"build_metrics returned two metrics named {repeated[0]!r}.")
        self.names: list[str] = []
        self.of_model: list[Any] = []
        self._ratios_in: dict[str, list[int]] = {}  # The weighted losses that each scalar adds.
        self._heads: dict[str, Any] = {}  # By name, the key of each metric that is for one head.
        self._warned: set[str] = set()
        # Steps, examples, a sum for each name, and two for each weighted loss: one variable is one
        # op a step. It is made before its length is known, or the step would be traced twice.
        self._totals = tf.Variable(tf.zeros(0, tf.float64), shape=[None], trainable=False)
        self._is_sized = False

    def add(
        self,
        logs: Any,
        ratios: Sequence[Ratio],
        examples: Any,
        opens_step: Any = True,
        *,
        may_be_empty: bool = False,
    ) -> dict[str, tf.Tensor]:
        """Call it while tracing a step, for each piece of the batch. Returns the scalars."""
        require_logs(logs)
        if all(key in logs for key in _FOR_METRICS):
            self._split_by_head(metric_updates.heads_of(logs["labels"], logs["outputs"]))
            if ratios and len(self.metrics) > len(self._heads):
                warn_of_unshared_mask(logs["outputs"])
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
            self._size(scalars, ratios)
        count = tf.cast(examples, tf.float64)
        sums = [tf.cast(opens_step, tf.float64), count]
        for name in self.names:
            parts = [tf.cast(ratios[place].value, tf.float64) for place in self._ratios_in[name]]
            sums.append((scalars[name] - sum(parts) if parts else scalars[name]) * count)
        for ratio in ratios:  # An empty piece has borrowed an example.
            sums += [tf.cast(x, tf.float64) * tf.sign(count) for x in (ratio.total, ratio.weight)]
        self._totals.assign_add(sums)
        return scalars

    def _size(self, scalars: Mapping[str, tf.Tensor], ratios: Sequence[Ratio]) -> None:
        self._is_sized = True
        self.names = sorted(scalars, key=lambda name: (name != "loss", name))
        places = {id(ratio.value): place for place, ratio in enumerate(ratios)}
        for name, scalar in scalars.items():
            terms = map(id, graphs.terms_of(scalar) if ratios else ())
            self._ratios_in[name] = [places[term] for term in terms if term in places]
        with tf.init_scope():
            self._totals.assign(tf.zeros(2 + len(scalars) + 2 * len(ratios), tf.float64))

    def _split_by_head(self, heads: Mapping[str, Any]) -> None:
        """Replaces each stock metric with one for each head, as Keras's `fit` does."""
        for metric in list(self.metrics) if heads else ():
            if metric_updates.takes_only_tensors(metric) and metric.name not in self._heads:
                self.metrics.remove(metric)
                for head, key in heads.items():
                    self.metrics.append(copy := metric_updates.copy_for_head(metric, head))
                    self._heads[copy.name] = key

    def _update_metrics(self, logs: Mapping[str, Any]) -> None:
        weights = logs.get("sample_weight")
        parts = logs["labels"], logs["outputs"], None if _is_scalar(weights) else weights
        for metric in self.metrics:
            if metric.name in self._heads:
                metric_updates.update_for_head(metric, self._heads[metric.name], *parts)
            else:
                metric_updates.update(metric, *parts)

    def around(self, step: Any, model: Any, *, is_replicated: bool = False) -> Any:
        """Returns the traced `step` as it is to be called, given the model's own metrics."""
        self.of_model = model_metrics.updated_by(step, model)
        return model_metrics.seeing_one_batch(step, self.of_model, is_replicated=is_replicated)

    def why_unmergeable(self, step: Any, whole_variable: Any) -> str | None:
        """Why batches that the traced `step` scores apart do not add up, if they do not."""
        zeroed = model_metrics.sums_of(self.of_model)
        return merging.why_unmergeable(step, whole_variable, zeroed=zeroed)

    def drop_idle_metrics(self, step: Any, step_name: str) -> None:
        """A metric that the traced `step` never updates would read 0 for ever."""
        used = {id(handle) for handle in step.captured_inputs}
        for metric in list(self.metrics):
            handles = handles_of(metric.variables)
            if handles and used.isdisjoint(handles):
                self.metrics.remove(metric)
                _log.warning(
                    "The metric %r is left out, as %s never updates it. Return 'labels' and "
                    "'outputs' in its logs.",
                    metric.name,
                    step_name,
                )

    def reset(self) -> None:
        self._totals.assign(tf.zeros_like(self._totals))
        for metric in (*self.of_model, *self.metrics):
            metric.reset_state()

    def counts(self) -> tuple[float, float]:
        """The steps and the examples since the last reset."""
        return tuple(self._totals.numpy()[:2].tolist())

    def means(self) -> dict[str, float]:
        _, examples, *sums = self._totals.numpy().tolist()
        rest = sums[len(self.names) :]
        ratios = [a / b if b else 0.0 for a, b in zip(rest[::2], rest[1::2], strict=True)]
        return {
            name: total / examples + sum(ratios[place] for place in self._ratios_in[name])
            for name, total in zip(self.names, sums, strict=False)
            if examples
        }

    def results(self) -> dict[str, float]:
        """Eager, because a user's metric may compute its result with NumPy."""
        of_model = {name: value for name, value in _results(self.of_model) if name != "loss"}
        return self.flattened({**self.means(), **of_model, **dict(_results(self.metrics))})

    def flattened(self, results: Mapping[str, Any] | None) -> dict[str, float]:
        flat: dict[str, float] = {}
        for name, value in (results or {}).items():
            flat |= (cells := flatten_metrics({name: value}))
            if not cells and getattr(value, "ndim", 0) > 1 and name not in self._warned:
                self._warned.add(name)
                _log.warning(
                    "The metric %r is not recorded: it is no matrix of up to %s numbers.",
                    name,
                    f"{MAX_CELLS:,}",
                )
        return flat

    def export(self) -> list[Any]:
        """The running sums as lists, for another worker to `merge`."""
        return [variable.numpy().tolist() for variable in self.sums()]

    def merge(self, exported: list[Any]) -> None:
        for variable, values in zip(self.sums(), exported, strict=True):
            variable.assign_add(tf.constant(values, variable.dtype))

    def sums(self) -> list[Any]:
        """Returns the sums that it alone keeps. The model's metrics have every worker's share."""
        shared = handles_of(variable for metric in self.of_model for variable in metric.variables)
        variables = (tf_variable(v) for each in self.metrics for v in each.variables)
        return [
            self._totals,
            *(v for v in variables if id(tf_private.copies_of(v)[0].handle) not in shared),
        ]

    def variables(self, namer: VariableNamer) -> dict[str, tf.Variable]:
        by_name = {metric.name: metric for metric in self.metrics}
        named = namer.name("averages", {"totals": self._totals, "metrics": by_name}, metrics=True)
        for prefix, metrics in (("unnamed", self.metrics), ("model", self.of_model)):
            rest = [variable for metric in metrics for variable in metric.variables]
            named |= namer.name_by_position(f"averages/{prefix}", rest)
        return named


def require_logs(logs: Any) -> None:
    if not isinstance(logs, Mapping):
        raise ConfigError(
            "A training or validation step must return a dict, such as {'loss': loss}, "
            f"not {type(logs).__name__}."
        )


def _results(metrics: Sequence[Any]) -> list[tuple[str, Any]]:
    results = ((metric.name, metric.result()) for metric in metrics)
    named = (result if isinstance(result, Mapping) else {name: result} for name, result in results)
    return [item for each in named for item in each.items()]


def _is_scalar(value: Any) -> bool:
    if isinstance(value, numbers.Real):
        return True
    is_tensor = isinstance(value := tf_variable(value), tf.Tensor | tf.Variable)
    return is_tensor and value.shape.rank == 0 and value.dtype != tf.string
