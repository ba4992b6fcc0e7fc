import numpy as np
import pytest
import tensorflow as tf

from tasks.datasets import Digits
from tasks.few_shot import heads
from tasks.few_shot.task import NUM_TURNS, turn
from tests.helpers import rows


@pytest.mark.parametrize("experiment", ["few_shot_baseline.gin", "few_shot_prototypical.gin"])
def test_training_helps_on_unseen_digits_and_exports_the_embedding(launch, experiment):
    launch("Experiment.train_steps = 150", "FewShotSetup.eval_episodes = 100", gin_file=experiment)
    untrained, trained = (row["metrics"] for row in rows("validation"))
    assert trained["loss"] < untrained["loss"] and trained["accuracy"] > untrained["accuracy"]
    assert 0 < trained["accuracy_ci95"] < 0.02
    launch(mode="export", gin_file=None)
    exported = tf.saved_model.load("run/export/150")
    assert np.linalg.norm(exported.serve(tf.ones([2, 8, 8, 1])), axis=1) == pytest.approx([3, 3])


def test_splits_are_disjoint():
    digits = Digits()
    seen, unseen = (set(digits.by_class(split, 5).labels) for split in ("train", "validation"))
    assert len(seen) == len(unseen) == 5 and not seen & unseen
    assert len(digits.by_example("train")) + len(digits.by_example("validation")) == 1797


@pytest.mark.launches
def test_heads_ignore_padding_and_finetuning_fits_the_support():
    support = tf.constant([[[0.0], [0.1], [1.0], [1.2], [4.0], [99.0]]])
    labels = tf.constant([[0, 0, 1, 1, 1, -1]], tf.int64)
    centroid = heads.centroid_logits(support, labels, support, ways=3)
    finetuned = heads.finetuned_logits(support, labels, support, ways=3, steps=200, rate=0.5)
    assert heads.episode_accuracies(labels, centroid).numpy() == pytest.approx([0.8])
    assert heads.episode_accuracies(labels, finetuned).numpy() == [1]


def test_the_turns_all_differ():
    images = tf.tile(tf.reshape(tf.range(4.0), [1, 2, 2, 1]), [NUM_TURNS, 1, 1, 1])
    assert len(np.unique(turn(images, tf.range(NUM_TURNS)), axis=0)) == NUM_TURNS
