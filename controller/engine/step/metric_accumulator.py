"""Keeps running averages of what steps return, and updates the Keras metrics that they feed."""

import collections
import functools
import logging
import numbers
from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from controller.compat import tf_private
from controller.compat.variables import VariableNamer, handles_of, tf_variable
from controller.engine.step import merging, metric_updates, model_metrics
from controller.engine.step.metric_updates import HeadKey
from controller.errors import ConfigError
from controller.runners.base import MAX_CELLS, flatten_metrics
from controller.solver import lineage, masks
from controller.solver.weighted import Ratio
from controller.types import ConcreteFunction, Json, Logs, Metric, Model, Nest

_log = logging.getLogger("epicycle")

_FOR_METRICS = ("labels", "outputs")


class MetricAccumulator:
    """Averages each scalar in a step's logs over examples, or a weighted loss over its weights.

    Attributes:
      metrics: The Task's metrics, which it updates from the "labels" and "outputs" in the logs.
      names: The names of the scalars, once the step is traced.
      of_model: The model's own metrics that the step updates, once it is traced.
      idle: By name, why each metric is left out that the step never updates.
      miscounted: By name, why each metric is left out that padding would count in.
    """

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self.metrics = list(metrics)
        names = collections.Counter(metric.name for metric in self.metrics)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ConfigError(f"build_metrics returned two metrics named {repeated[0]!r}.")
        self.names: list[str] = []
        self.of_model: list[Metric] = []
        self.idle: dict[str, str] = {}
        self.miscounted: dict[str, str] = {}
        self._ratios_in: dict[str, list[int]] = {}  # The weighted losses that each scalar adds.
        self._heads: dict[str, HeadKey] = {}  # By the name of each metric that is for one head.
        self._warned: set[str] = set()
        # It holds the steps, the examples, a sum for each name, and two sums for each weighted
        # loss, since one variable takes only one op a step. It is made before its length is known,
        # or the step would be traced twice.
        self._totals = tf.Variable(tf.zeros(0, tf.float64), shape=[None], trainable=False)
        self._is_sized = False

    def add(
        self,
        logs: Logs,
        ratios: Sequence[Ratio],
        examples: int | tf.Tensor,
        opens_step: bool | tf.Tensor = True,
        *,
        may_be_empty: bool = False,
    ) -> dict[str, tf.Tensor]:
        """Adds one microbatch's logs while a step is traced, and returns the scalars among them.

        Args:
          ratios: The sums behind its weighted losses.
          examples: How many examples it stands for.
          opens_step: Whether it is the one microbatch that counts the step.
          may_be_empty: Whether `examples` may be 0, in which case no metric is updated.
        """
        require_logs(logs)
        if all(key in logs for key in _FOR_METRICS):
            self._split_by_head(metric_updates.heads_of(logs["labels"], logs["outputs"]))
            update = functools.partial(self._update_metrics, logs, is_weighted=bool(ratios))
            if may_be_empty and tf.is_tensor(examples):
                tf.cond(examples > 0, update, lambda: None)
            else:
                update()
        scalars = {
            name: tf.cast(value, tf.float64)
            for name, value in logs.items()
            if name not in _FOR_METRICS and _is_scalar(value)
        }
        if not self._is_sized:
            self._size_totals(scalars, ratios)
        if tf.executing_eagerly() and scalars.keys() != set(self.names):
            raise ConfigError(
                f"A step returned the scalars {sorted(scalars)}, and an earlier one "
                f"{sorted(self.names)}. Return the same ones from every step."
            )
        self._add_to_totals(scalars, ratios, examples, opens_step)
        return scalars

    def around(
        self, step: ConcreteFunction, model: Model, *, is_replicated: bool = False
    ) -> ConcreteFunction:
        """Finds the model's metrics, and returns `step` with their earlier batches hidden."""
        self.of_model = model_metrics.updated_by(step, model)
        return model_metrics.seeing_one_batch(step, self.of_model, is_replicated=is_replicated)

    def why_unmergeable(
        self, step: ConcreteFunction, whole_variable: merging.WholeVariable
    ) -> str | None:
        """Returns why the batches that `step` scores apart do not add up, or None if they do."""
        zeroed = model_metrics.sums_of(self.of_model)
        return merging.why_unmergeable(step, whole_variable, zeroed=zeroed)

    def drop_idle_metrics(
        self, step: ConcreteFunction, step_name: str, spared: Iterable[tf.Variable] = ()
    ) -> None:
        """Drops each metric that `step` never updates, since it would read 0 for ever.

        Args:
          spared: The variables of the metrics that something else may update.
        """
        used = {id(handle) for handle in step.captured_inputs} | handles_of(spared)
        for metric in list(self.metrics):
            handles = handles_of(metric.variables)
            if handles and used.isdisjoint(handles):
                self.metrics.remove(metric)
                why = f"{step_name} never updates it. Return 'labels' and 'outputs' in its logs"
                _leave_out(self.idle, metric, why)

    def reset(self) -> None:
        """Starts the averages and all the metrics afresh."""
        self._totals.assign(tf.zeros_like(self._totals))
        for metric in (*self.of_model, *self.metrics):
            metric.reset_state()

    def counts(self) -> tuple[float, float]:
        """Returns the number of steps and of examples since the last reset."""
        return tuple(self._totals.numpy()[:2].tolist())

    def means(self) -> dict[str, float]:
        """Returns the average of each scalar since the last reset, if there has been a step."""
        _, examples, *sums = self._totals.numpy().tolist()
        if not examples:
            return {}
        ratio_sums = sums[len(self.names) :]
        pairs = zip(ratio_sums[::2], ratio_sums[1::2], strict=True)
        ratios = [total / weight if weight else 0.0 for total, weight in pairs]
        return {
            name: total / examples + sum(ratios[index] for index in self._ratios_in[name])
            for name, total in zip(self.names, sums, strict=False)
        }

    def results(self) -> dict[str, float]:
        """Returns the `means` and the results of all the metrics.

        It runs eagerly, because a user's metric may compute its result with NumPy.
        """
        of_model = _results_of(self.of_model)
        of_model.pop("loss", None)
        sound = [metric for metric in self.metrics if metric.name not in self.miscounted]
        return self.flattened(self.means() | of_model | _results_of(sound))

    def flattened(self, results: Mapping[str, Nest] | None) -> dict[str, float]:
        """Returns each number in the results by name. It warns once of an array left out."""
        flat: dict[str, float] = {}
        for name, value in (results or {}).items():
            cells = flatten_metrics({name: value})
            flat |= cells
            is_left_out = not cells and getattr(value, "ndim", 0) > 1
            if is_left_out and name not in self._warned:
                self._warned.add(name)
                _log.warning(
                    "The metric %r is not recorded: it is no matrix of up to %s numbers.",
                    name,
                    f"{MAX_CELLS:,}",
                )
        return flat

    def export(self) -> list[Json]:
        """Returns the running sums as lists, for another worker to `merge`."""
        return [variable.numpy().tolist() for variable in self.sums()]

    def merge(self, exported: list[Json]) -> None:
        """Adds the sums from another worker's `export`."""
        for variable, values in zip(self.sums(), exported, strict=True):
            variable.assign_add(tf.constant(values, variable.dtype))

    def sums(self) -> list[tf.Variable]:
        """Returns the sums that it alone keeps. The model's metrics have every worker's share."""
        shared = handles_of(variable for metric in self.of_model for variable in metric.variables)
        sums = [self._totals]
        for metric in self.metrics:
            for variable in map(tf_variable, metric.variables):
                first_copy = tf_private.copies_of(variable)[0]
                if id(first_copy.handle) not in shared:
                    sums.append(variable)
        return sums

    def variables(self, namer: VariableNamer) -> dict[str, tf.Variable]:
        """Returns its variables and those of all the metrics, by their keys in a checkpoint."""
        by_name = {metric.name: metric for metric in self.metrics}
        named = namer.name("averages", {"totals": self._totals, "metrics": by_name}, metrics=True)
        for prefix, metrics in (("unnamed", self.metrics), ("model", self.of_model)):
            rest = [variable for metric in metrics for variable in metric.variables]
            named |= namer.name_by_position(f"averages/{prefix}", rest)
        return named

    def _size_totals(self, scalars: Mapping[str, tf.Tensor], ratios: Sequence[Ratio]) -> None:
        """Lays out the totals for the scalars and weighted losses of the first trace."""
        self._is_sized = True
        self.names = sorted(scalars, key=lambda name: (name != "loss", name))
        values = [ratio.value for ratio in ratios]
        for name, scalar in scalars.items():
            self._ratios_in[name] = lineage.terms_among(scalar, values)
        with tf.init_scope():
            self._totals.assign(tf.zeros(2 + len(scalars) + 2 * len(ratios), tf.float64))

    def _add_to_totals(
        self,
        scalars: Mapping[str, tf.Tensor],
        ratios: Sequence[Ratio],
        examples: int | tf.Tensor,
        opens_step: bool | tf.Tensor,
    ) -> None:
        count = tf.cast(examples, tf.float64)
        sums = [tf.cast(opens_step, tf.float64), count]
        for name in self.names:
            # A scalar's weighted losses are averaged by themselves, and `means` adds them back.
            terms = [tf.cast(ratios[index].value, tf.float64) for index in self._ratios_in[name]]
            unweighted = scalars[name] - sum(terms) if terms else scalars[name]
            sums.append(unweighted * count)
        for ratio in ratios:  # An empty microbatch has borrowed an example, which must not count.
            sums.append(tf.cast(ratio.total, tf.float64) * tf.sign(count))
            sums.append(tf.cast(ratio.weight, tf.float64) * tf.sign(count))
        self._totals.assign_add(sums)

    def _split_by_head(self, heads: Mapping[str, HeadKey]) -> None:
        """Replaces each stock metric with one for each head, as Keras's `fit` does."""
        if not heads:
            return
        for metric in list(self.metrics):
            if metric_updates.takes_only_tensors(metric) and metric.name not in self._heads:
                self.metrics.remove(metric)
                for head, key in heads.items():
                    copy = metric_updates.copy_for_head(metric, head)
                    self.metrics.append(copy)
                    self._heads[copy.name] = key

    def _update_metrics(self, logs: Logs, *, is_weighted: bool) -> None:
        labels = logs["labels"]
        outputs = logs["outputs"]
        weights = logs.get("sample_weight")
        if _is_scalar(weights):
            weights = None
        for metric in self.metrics:
            if metric.name in self._heads:
                key = self._heads[metric.name]
                fault = metric_updates.update_for_head(metric, key, labels, outputs, weights)
            elif is_weighted and masks.are_unshared(outputs):
                fault = metric_updates.update_with_own_mask(metric, labels, outputs, weights)
            else:
                fault = metric_updates.update(metric, labels, outputs, weights)
            if fault and metric.name not in self.miscounted:
                _leave_out(self.miscounted, metric, fault)


def require_metrics_reported(
    training: MetricAccumulator, scoring: Sequence[MetricAccumulator]
) -> None:
    """Refuses a metric that padding would count in, or that no evaluation split updates."""
    left_out = dict(training.miscounted)
    for accumulator in scoring:
        left_out |= accumulator.miscounted
        for name, why in accumulator.idle.items():
            if all(name in other.idle for other in scoring):
                left_out[name] = why
    for name, why in left_out.items():
        raise ConfigError(
            f"The run would have no figure for {name!r}, as {why}, or take it out of build_metrics."
        )


def _leave_out(reasons: dict[str, str], metric: Metric, why: str) -> None:
    reasons[metric.name] = why
    _log.warning("The metric %r is left out, as %s.", metric.name, why)


def require_logs(logs: object) -> None:
    """Raises unless a step has returned a dict."""
    if not isinstance(logs, Mapping):
        raise ConfigError(
            "A training or validation step must return a dict, such as {'loss': loss}, "
            f"not {type(logs).__name__}."
        )


def _results_of(metrics: Sequence[Metric]) -> dict[str, Nest]:
    """Returns each result by name. A metric may return several in a dict."""
    results: dict[str, Nest] = {}
    for metric in metrics:
        result = metric.result()
        results.update(result if isinstance(result, Mapping) else {metric.name: result})
    return results


def _is_scalar(value: Nest) -> bool:
    if isinstance(value, numbers.Real):
        return True
    value = tf_variable(value)
    is_tensor = isinstance(value, tf.Tensor | tf.Variable)
    return is_tensor and value.shape.rank == 0 and value.dtype != tf.string
