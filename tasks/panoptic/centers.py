"""Instances as centers and offsets, as in Panoptic-DeepLab: to targets, and back again."""

import tensorflow as tf

from tasks.panoptic.labels import VOID, Maps, PanopticData, pixel_grid, sum_by_segment

_CENTER_THRESHOLD = 0.1
_NMS_KERNEL = 7
_MAX_CENTERS = 32


def heatmap(instance: tf.Tensor, sigma: float) -> tf.Tensor:
    """Returns the maximum of Gaussians of peak 1 at the centroids: [batch, height, width, 1]."""
    centers, is_present = _centroids(instance, tf.reduce_max(instance) + 1)
    center_rows, center_columns = tf.split(centers, 2, axis=-1)

    def gaussians(axis: int, at: tf.Tensor) -> tf.Tensor:
        positions = tf.range(tf.shape(instance)[axis], dtype=tf.float32)
        return tf.exp(-tf.square(positions - at) / (2 * sigma**2))

    # A Gaussian in the plane is the product of one along each axis.
    rows = gaussians(axis=1, at=center_rows)
    columns = gaussians(axis=2, at=center_columns)
    rows *= tf.cast(is_present, tf.float32)[..., None]
    return tf.reduce_max(rows[..., None] * columns[:, :, None], axis=1)[..., None]


def offsets(instance: tf.Tensor, in_frame: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each pixel's offset to its thing's centroid `in_frame`, and whether it has one."""
    count = tf.maximum(tf.reduce_max(instance), tf.reduce_max(in_frame)) + 1
    centers, is_present = _centroids(in_frame, count)
    to_center = tf.gather(centers, instance, batch_dims=1) - pixel_grid(instance)
    return to_center, tf.gather(is_present, instance, batch_dims=1)


def merge(outputs: Maps, data: PanopticData) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns class and instance maps. A thing's pixels vote for its class."""
    heat = outputs["center"]
    centers, is_center = _find_centers(heat)
    pointed_at = pixel_grid(heat) + outputs["regression"]
    # This is minus the squared distance to each center, up to a constant for each pixel.
    closeness = 2 * tf.einsum("bhwd,bkd->bhwk", pointed_at, centers)
    squared_norms = tf.where(is_center, tf.reduce_sum(centers**2, axis=-1), tf.float32.max)
    closeness -= squared_norms[:, None, None]

    semantic = tf.argmax(outputs["semantic"], axis=-1, output_type=tf.int32)
    is_thing = data.is_thing(semantic)
    is_placed = is_thing & is_center[:, :1, None]
    instance = tf.where(is_placed, tf.argmax(closeness, axis=-1, output_type=tf.int32) + 1, 0)

    votes = sum_by_segment(tf.one_hot(semantic, data.num_classes), instance, _MAX_CENTERS + 1)
    elected = tf.gather(tf.argmax(votes, axis=-1, output_type=tf.int32), instance, batch_dims=1)
    return tf.where(is_placed, elected, tf.where(is_thing, VOID, semantic)), instance


def _find_centers(heat: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the (row, column) of the highest peaks, best first, and which are high enough."""
    batch = tf.shape(heat)[0]
    width = tf.shape(heat)[2]
    is_peak = heat == tf.nn.max_pool2d(heat, _NMS_KERNEL, 1, "SAME")
    peaks = tf.reshape(tf.where(is_peak, heat, 0.0), [batch, -1])
    scores, places = tf.math.top_k(peaks, tf.minimum(_MAX_CENTERS, tf.shape(peaks)[1]))
    is_center = scores > _CENTER_THRESHOLD
    centers = tf.cast(tf.stack([places // width, places % width], axis=-1), tf.float32)
    return centers, is_center


def _centroids(instance: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the centroid of each instance number below `count`, and whether it has any pixel."""
    is_thing = tf.cast(instance > 0, tf.float32)[..., None]
    areas = sum_by_segment(is_thing, instance, count)
    sums = sum_by_segment(pixel_grid(instance) * is_thing, instance, count)
    return sums / tf.maximum(areas, 1), areas[..., 0] > 0
