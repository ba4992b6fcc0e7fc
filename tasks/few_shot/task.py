"""What the few-shot tasks share: their data, and how they are scored on unseen classes."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import gin
import keras
import numpy as np
import tensorflow as tf

import controller
from tasks.datasets import Images
from tasks.few_shot import heads

Episode = dict[str, tf.Tensor]  # It has "support", "support_labels" and "query".
Accuracies = dict[str, list[float]]  # By the metric's name, each episode's accuracy.

NUM_TURNS = 8  # Four rotations, each with and without a mirror.
_Z_95 = 1.96  # A 95% confidence interval reaches this many standard errors to each side.


@gin.configurable
@dataclasses.dataclass
class FewShotSetup:
    """The data, the episodes and the embedding. docs/parameters.md describes each."""

    dataset: Images = gin.REQUIRED
    embedding: Callable[[Sequence[int]], keras.Model] = gin.REQUIRED
    ways: int | tuple[int, int] = 5
    shots: int | tuple[int, int] = 5
    queries: int | tuple[int, int] = 10
    eval_episodes: int = 600
    turned_classes: bool = True
    finetune_steps: int = 50
    finetune_rate: float = 0.1

    @property
    def most_ways(self) -> int:
        return int(np.max(self.ways))

    def examples(self, split: str) -> controller.data.Source:
        return self.dataset.by_class(split, at_least=self.most_ways)

    def episodes(self, split: str) -> controller.data.Source:
        examples = self.examples(split)
        try:
            return controller.data.episodes(
                examples, self.ways, self.shots, self.queries, self.eval_episodes
            )
        except controller.ConfigError as error:
            raise controller.ConfigError(
                f"FewShotSetup does not fit the {split} split. {error.message}"
            ) from error


class FewShotTask(controller.Task):
    """Scores an embedding on episodes, by the centroid rule and by a fine-tuned head.

    A subclass's model must have an `embedding`, which is what is scored and exported.
    """

    def __init__(self) -> None:
        self.setup = FewShotSetup()
        self.eval_splits = self.setup.dataset.eval_splits(by_class=True)

    def validation_step(
        self, inputs: tuple[Episode, tf.Tensor], model: keras.Model
    ) -> dict[str, tf.Tensor]:
        episode, labels = inputs
        setup = self.setup
        support, support_labels, query = embed(model.embedding, episode, training=False)
        logits = heads.centroid_logits(support, support_labels, query, ways=setup.most_ways)
        finetuned = heads.finetuned_logits(
            support,
            support_labels,
            query,
            ways=setup.most_ways,
            steps=setup.finetune_steps,
            rate=setup.finetune_rate,
        )
        return {
            "loss": tf.reduce_mean(heads.episode_losses(labels, logits)),
            "accuracy": heads.episode_accuracies(labels, logits),
            "finetuned_accuracy": heads.episode_accuracies(labels, finetuned),
        }

    def aggregate_logs(
        self, state: Accuracies | None, step_logs: dict[str, tf.Tensor]
    ) -> Accuracies:
        state = state or {"accuracy": [], "finetuned_accuracy": []}
        for name, accuracies in state.items():
            accuracies.extend(step_logs[name].numpy().tolist())
        return state

    def reduce_aggregated_logs(
        self, aggregated_logs: Accuracies, global_step: int | None = None
    ) -> dict[str, float]:
        """Returns each mean accuracy, and half the width of its 95% confidence interval."""
        metrics = {}
        for name, accuracies in aggregated_logs.items():
            deviation = np.std(accuracies, ddof=1) if len(accuracies) > 1 else math.nan
            metrics[name] = float(np.mean(accuracies))
            metrics[f"{name}_ci95"] = float(_Z_95 * deviation / math.sqrt(len(accuracies)))
        return metrics

    def serving_signature(self, model: keras.Model) -> Callable[[tf.Tensor], tf.Tensor]:
        images = tf.TensorSpec([None, *self.setup.dataset.shape], name="images")
        return tf.function(lambda x: model.embedding(x, training=False), input_signature=[images])


def embed(
    embedding: keras.Model, episode: Episode, *, training: bool
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the support's vectors, the support's labels and the queries' vectors."""
    images = tf.concat([episode["support"], episode["query"]], axis=1)
    vectors = embedding(tf.reshape(images, [-1, *images.shape[2:]]), training=training)
    vectors = tf.reshape(tf.cast(vectors, tf.float32), [-1, images.shape[1], vectors.shape[-1]])
    support_size = episode["support"].shape[1]
    return vectors[:, :support_size], episode["support_labels"], vectors[:, support_size:]


def turn(images: tf.Tensor, turns: tf.Tensor) -> tf.Tensor:
    """Rotates and mirrors square images, each by its own number below NUM_TURNS."""
    moves = (tf.image.flip_left_right, tf.image.flip_up_down, tf.image.transpose)
    for bit, move in enumerate(moves):
        has_bit = turns // 2**bit % 2 == 1
        images = tf.where(has_bit[..., None, None, None], move(images), images)
    return images
