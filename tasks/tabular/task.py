"""The tabular Task."""

from collections.abc import Mapping, Sequence
from typing import Any

import gin
import keras
import tensorflow as tf

import controller
from tasks.tabular.model import TabularModel
from tasks.tabular.table import Table


@gin.configurable
class TabularTask(controller.Task):
    """Trains with cross-entropy, or with squared error in units of the target's variance.

    Args:
      table: The data.
      hidden_units: The width of each hidden layer.
      dropout: The rate after each of them.
    """

    test_splits = ("test",)

    def __init__(
        self,
        table: Table = gin.REQUIRED,
        hidden_units: Sequence[int] = (128, 128),
        dropout: float = 0.1,
    ) -> None:
        self.table, self._hidden_units, self._dropout = table, hidden_units, dropout

    def build_model(self) -> Any:
        table, rows = self.table, self.table.rows("train")
        features = {name: column[rows] for name, column in table.features.items()}
        # The export would list their values. It still takes these columns, and passes over them.
        features |= {name: features[name][:0] for name in table.identifiers}
        self._model = TabularModel(
            features, table.labels[rows], table.class_names, self._hidden_units, self._dropout
        )
        return self._model

    def build_inputs(self, split: str, context: controller.InputContext) -> controller.data.Source:
        return self.table.source(split)

    def build_losses(self, labels: tf.Tensor, outputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
        if "logits" in outputs:
            return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs["logits"])
        return tf.square((labels - outputs["prediction"]) / self._model.target_scale.deviation)

    def build_metrics(self, training: bool) -> Sequence[Any]:
        return [_Accuracy(name="accuracy")] if self.table.class_names else [_Error(name="rmse")]


class _Accuracy(keras.metrics.SparseCategoricalAccuracy):
    def update_state(self, labels: Any, outputs: Any, sample_weight: Any = None) -> None:
        super().update_state(labels, outputs["logits"], sample_weight)


class _Error(keras.metrics.RootMeanSquaredError):
    def update_state(self, labels: Any, outputs: Any, sample_weight: Any = None) -> None:
        super().update_state(labels, outputs["prediction"], sample_weight)
