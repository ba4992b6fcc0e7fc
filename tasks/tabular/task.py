"""The tabular Task."""

from collections.abc import Mapping, Sequence

import gin
import keras
import tensorflow as tf

import controller
from tasks.tabular.model import TabularModel
from tasks.tabular.table import Table

Outputs = Mapping[str, tf.Tensor]  # What a TabularModel returns.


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
        self.table = table
        self._hidden_units = hidden_units
        self._dropout = dropout

    def build_model(self) -> TabularModel:
        table = self.table
        rows = table.rows("train")
        features = {name: column[rows] for name, column in table.features.items()}
        # The model gets none of an identifier's values, since the export would list them. It still
        # takes such a column, and passes over it.
        features |= {name: features[name][:0] for name in table.identifiers}
        self._model = TabularModel(
            features=features,
            labels=table.labels[rows],
            class_names=table.class_names,
            hidden_units=self._hidden_units,
            dropout=self._dropout,
        )
        return self._model

    def build_inputs(self, split: str, context: controller.InputContext) -> controller.data.Source:
        return self.table.source(split)

    def build_losses(self, labels: tf.Tensor, outputs: Outputs) -> tf.Tensor:
        if "logits" in outputs:
            return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs["logits"])
        return tf.square((labels - outputs["prediction"]) / self._model.target_scale.deviation)

    def build_metrics(self, training: bool) -> Sequence[keras.Metric]:
        return [_Accuracy(name="accuracy")] if self.table.class_names else [_Error(name="rmse")]


class _Accuracy(keras.metrics.SparseCategoricalAccuracy):
    def update_state(
        self, labels: tf.Tensor, outputs: Outputs, sample_weight: tf.Tensor | None = None
    ) -> None:
        super().update_state(labels, outputs["logits"], sample_weight)


class _Error(keras.metrics.RootMeanSquaredError):
    def update_state(
        self, labels: tf.Tensor, outputs: Outputs, sample_weight: tf.Tensor | None = None
    ) -> None:
        super().update_state(labels, outputs["prediction"], sample_weight)
