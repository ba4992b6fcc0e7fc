"""A prototypical network (Snell, Swersky and Zemel, 2017): trained on episodes, as it is scored."""

import gin
import keras
import tensorflow as tf

import controller
from tasks.few_shot import heads
from tasks.few_shot.task import NUM_TURNS, Episode, FewShotTask, embed, turn


@gin.configurable
class PrototypicalNetwork(FewShotTask):
    """Trains the embedding by the centroid rule. `Experiment.batch_size` counts episodes."""

    def build_model(self) -> keras.Model:
        embedding = self.setup.embedding(self.setup.dataset.shape)
        return Network(embedding, self.setup.most_ways)

    def build_inputs(self, split: str, context: controller.InputContext) -> controller.data.Source:
        episodes = self.setup.episodes(split)
        if context.training and self.setup.turned_classes:
            return episodes.map(self._turn_each_way)
        return episodes

    def build_losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return heads.episode_losses(labels, outputs)

    def _turn_each_way(
        self, episode: Episode, labels: tf.Tensor, seed: tf.Tensor
    ) -> tuple[Episode, tf.Tensor]:
        """Rotates and mirrors all the images of each way alike, which makes a new class of it."""
        turns = tf.random.stateless_uniform([self.setup.most_ways], seed, 0, NUM_TURNS, tf.int64)

        def turn_by_way(images: tf.Tensor, ways: tf.Tensor) -> tf.Tensor:
            return turn(images, tf.gather(turns, tf.maximum(ways, 0)))

        support = turn_by_way(episode["support"], episode["support_labels"])
        query = turn_by_way(episode["query"], labels)
        return {**episode, "support": support, "query": query}, labels


class Network(keras.Model):
    """Takes episodes, and returns each query's logits over the ways."""

    def __init__(self, embedding: keras.Model, ways: int) -> None:
        super().__init__()
        self.embedding = embedding
        self._ways = ways

    def call(self, episode: Episode, training: bool = False) -> tf.Tensor:
        support, support_labels, query = embed(self.embedding, episode, training=training)
        return heads.centroid_logits(support, support_labels, query, self._ways)
