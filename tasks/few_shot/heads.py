"""Classifies an episode's queries from its support.

Every tensor has a leading axis of episodes. A negative label marks padding.
"""

import tensorflow as tf

_NO_SUCH_WAY = -1e9  # The logit of a way that an episode lacks.


def centroid_logits(
    support: tf.Tensor, labels: tf.Tensor, query: tf.Tensor, ways: int
) -> tf.Tensor:
    """Returns minus the squared distance to each way's mean, up to a constant for each query."""
    weights, biases = _centroid_head(support, tf.one_hot(labels, ways))
    return query @ weights + biases


def finetuned_logits(
    support: tf.Tensor, labels: tf.Tensor, query: tf.Tensor, ways: int, steps: int, rate: float
) -> tf.Tensor:
    """Starts a linear head at the centroid rule, and fits it to the support by gradient descent."""
    targets = tf.one_hot(labels, ways)
    is_real = tf.reduce_sum(targets, axis=2, keepdims=True)
    shares = is_real / tf.reduce_sum(is_real, axis=1, keepdims=True)

    def descend(weights: tf.Tensor, biases: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        errors = rate * shares * (tf.nn.softmax(support @ weights + biases) - targets)
        return (
            weights - tf.matmul(support, errors, transpose_a=True),
            biases - tf.reduce_sum(errors, axis=1, keepdims=True),
        )

    head = _centroid_head(support, targets)
    weights, biases = tf.while_loop(lambda *_: True, descend, head, maximum_iterations=steps)
    return query @ weights + biases


def episode_losses(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns each episode's mean cross-entropy."""
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(labels, 0), logits)
    return _mean_over_queries(losses, labels)


def episode_accuracies(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns the share of each episode's queries that are classified correctly."""
    is_correct = tf.argmax(logits, -1) == labels
    return _mean_over_queries(tf.cast(is_correct, tf.float32), labels)


def _centroid_head(support: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the weights and biases of the linear head that picks the nearest centroid."""
    counts = tf.reduce_sum(targets, axis=1, keepdims=True)
    centroids = tf.matmul(support, targets, transpose_a=True) / tf.maximum(counts, 1)
    biases = -tf.reduce_sum(centroids**2, axis=1, keepdims=True)
    return 2 * centroids, tf.where(counts > 0, biases, _NO_SUCH_WAY)


def _mean_over_queries(values: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    is_real = tf.cast(labels >= 0, tf.float32)
    return tf.reduce_sum(values * is_real, axis=1) / tf.reduce_sum(is_real, axis=1)
