"""A prototypical network (Snell, Swersky and Zemel, 2017): trained on episodes, as it is scored."""

from typing import Any

import gin
import keras
import tensorflow as tf

import controller
from tasks.few_shot import heads
from tasks.few_shot.task import NUM_TURNS, FewShotTask, embed, turn


@gin.configurable
class PrototypicalNetwork(FewShotTask):
    """`Experiment.batch_size` counts episodes."""

    def build_model(self) -> keras.Model:
        return Network(self.setup.embedding(self.setup.dataset.shape), self.setup.most_ways)

    def build_inputs(self, split: str, context: controller.InputContext) -> controller.data.Source:
        episodes = self.setup.episodes(split)
        turned = context.training and self.setup.turned_classes
        return episodes.map(self._turn_each_way) if turned else episodes

    def build_losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return heads.episode_losses(labels, outputs)

    def _turn_each_way(self, episode: Any, labels: tf.Tensor, seed: tf.Tensor) -> tuple[Any, Any]:
        turns = tf.random.stateless_uniform([self.setup.most_ways], seed, 0, NUM_TURNS, tf.int64)
        turned = {
            part: turn(episode[part], tf.gather(turns, tf.maximum(ways, 0)))
            for part, ways in (("support", episode["support_labels"]), ("query", labels))
        }
        return {**episode, **turned}, labels


class Network(keras.Model):
    def __init__(self, embedding: keras.Model, ways: int) -> None:
        super().__init__()
        self.embedding, self._ways = embedding, ways

    def call(self, episode: Any, training: bool = False) -> tf.Tensor:
        return heads.centroid_logits(*embed(self.embedding, episode, training=training), self._ways)
