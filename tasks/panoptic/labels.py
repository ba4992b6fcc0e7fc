"""What panoptic data looks like to the tasks.

An example is (image, labels). The image is [height, width, 3 x frames], in [0, 1]. The labels are
int32 maps: "semantic" has each pixel's class, or VOID, and "instance" numbers the things from 1,
with 0 on stuff and on crowds. Video adds "other_instance", for the other frame, with the same
number for the same thing.
"""

import abc
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

import controller

Maps = dict[str, tf.Tensor]  # Labels or outputs, by name.
Example = tuple[tf.Tensor, Maps]

VOID = -1


class PanopticData(abc.ABC):
    """A data set for the panoptic tasks.

    Attributes:
      thing_classes: The ids of the classes that have instances. The others are stuff.
    """

    num_classes: int
    thing_classes: Sequence[int]

    @abc.abstractmethod
    def source(self, split: str, frames: int) -> controller.data.Source:
        """Returns a split's examples, each with one frame or two."""

    def is_thing(self, semantic: tf.Tensor) -> tf.Tensor:
        by_class = np.isin(np.arange(self.num_classes), self.thing_classes)
        return tf.gather(by_class, tf.maximum(semantic, 0)) & (semantic != VOID)

    def without_crowds(self, labels: Maps) -> tf.Tensor:
        """Returns the semantic map, made void where things are not told apart."""
        is_crowd = self.is_thing(labels["semantic"]) & (labels["instance"] == 0)
        return tf.where(is_crowd, VOID, labels["semantic"])


def as_example(images: tf.Tensor, semantic: tf.Tensor, instance: tf.Tensor) -> Example:
    """Makes an example of tensors that have a leading axis of frames, with this frame first."""
    labels = {"semantic": semantic[0], "instance": instance[0]}
    if images.shape[0] == 2:
        labels["other_instance"] = instance[1]
    return tf.concat(tf.unstack(images), axis=-1), labels


def pixel_grid(like: tf.Tensor) -> tf.Tensor:
    """Returns the (row, column) of each pixel of maps shaped [batch, height, width, ...]."""
    rows = tf.range(tf.shape(like)[1], dtype=tf.float32)
    columns = tf.range(tf.shape(like)[2], dtype=tf.float32)
    return tf.stack(tf.meshgrid(rows, columns, indexing="ij"), axis=-1)


def sum_by_segment(values: tf.Tensor, segments: tf.Tensor, count: tf.Tensor | int) -> tf.Tensor:
    """Sums [batch, height, width, ...] into [batch, count, ...], by each pixel's segment."""
    batch = tf.shape(segments)[0]
    across_batch = segments + tf.range(batch)[:, None, None] * count
    sums = tf.math.unsorted_segment_sum(values, across_batch, batch * count)
    return tf.reshape(sums, [batch, count, *values.shape[3:]])


def flat_pixels(maps: tf.Tensor) -> tf.Tensor:
    """Turns [batch, height, width, channels] into [batch, pixels, channels]."""
    return tf.reshape(maps, [tf.shape(maps)[0], -1, maps.shape[-1]])
