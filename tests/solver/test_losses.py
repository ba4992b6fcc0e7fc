import gin
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.solver import comparisons
from tasks.panoptic import mask_losses
from tasks.panoptic.labels import VOID, flat_pixels
from tests import toy
from tests.helpers import events, reference, rows


def per_image(comparison, top_k=1.0):
    return comparisons.per_example(comparison, comparison.name, top_k, "loss").numpy()


@pytest.mark.parametrize("top_k", ["1.0", "0.5", "0.2"])
@pytest.mark.parametrize("name", ["softmax_cross_entropy", "mse", "l1"])
def test_pixel_losses_match_deeplab2(name, top_k):
    given = reference(name)
    targets = np.array(given.get("targets") or given["labels"])
    weights = given["weights"] * (targets != 255) if "labels" in given else given["weights"]
    comparison = controller.Comparison(
        name, targets, given.get("predictions") or given["logits"], weights
    )
    wanted = given["per_image_by_top_k_percent"][top_k]
    assert per_image(comparison, float(top_k)) == pytest.approx(wanted, abs=1e-5)


def test_depth_loss_matches_deeplab2():
    given = reference("depth_loss")
    comparison = controller.Comparison("depth_loss", given["targets"], given["predictions"])
    assert per_image(comparison) == pytest.approx(given["per_image"], abs=1e-5)


@pytest.mark.parametrize("name", ["l1", "depth_loss"])
def test_an_image_with_nothing_to_learn_from_has_no_loss_and_no_gradient(name):
    predictions = tf.Variable(tf.ones([1, 2, 2, 1]))
    with tf.GradientTape() as tape:
        comparison = controller.Comparison(name, np.full([1, 2, 2, 1], np.nan), predictions, 0)
        loss = comparisons.per_example(comparison, name, 1.0, "loss")
    assert loss.numpy() == pytest.approx([0], abs=1e-9)
    assert not tape.gradient(loss, predictions).numpy().any()


def test_mask_losses_match_deeplab2():
    given = reference("mask_transformer")
    semantic = tf.constant(given["semantic"])
    semantic = tf.where(semantic == given["ignore_label"], VOID, semantic)
    truth = mask_losses.TrueMasks.of(semantic, tf.constant(given["thing_id_mask"]) + 1, 4, slots=6)
    mask_term, class_term, mask_id = mask_losses.set_losses(
        truth, flat_pixels(tf.constant(given["mask_logits"])), tf.constant(given["class_logits"])
    )
    features = flat_pixels(tf.constant(given["pixel_features_before_l2_normalization"]))
    found = {
        "pq_style_loss_mask_dice_term": mask_term.numpy(),
        "pq_style_loss_class_term": class_term.numpy(),
        "mask_id_cross_entropy_loss": per_image(mask_id),
        "instance_discrimination_loss": per_image(
            mask_losses.instance_discrimination(truth, features)
        ),
    }
    assert found == {
        name: pytest.approx(each, abs=1e-5) for name, each in given["per_image"].items()
    }


@gin.configurable
class Known(toy.Toy):
    """Its losses do not depend on the weights."""

    def __init__(self):
        super().__init__(stochastic=False)

    def build_losses(self, labels, outputs):
        errors = 0 * outputs[:, :1] + [0.0, 1.0, 2.0, 5.0]
        comparison = controller.Comparison("l1", errors[..., None] * 0, errors[..., None])
        return {"own": errors, "compared": comparison, "whole": errors[:, 1]}


@pytest.mark.parametrize(
    ("bindings", "own", "compared"),
    [
        ([], 2, 8 / 3),
        (["own/Loss.weight = 3", "compared/Loss.name = 'mse'"], 6, 10),
        (["own/Loss.top_k_percent = 0.5", "compared/Loss.top_k_percent = 0.25"], 3.5, 5),
    ],
)
def test_each_loss_has_its_options_and_its_curve(launch, bindings, own, compared):
    assert not launch("Experiment.task = @Known()", *bindings).err
    for split in ("train", "validation"):
        found = [rows(split)[0]["metrics"][name] for name in ("own", "compared", "loss")]
        assert found == pytest.approx([own, compared, own + compared + 1])
        assert events("compared", split) == [30]


def test_weight_0_switches_a_loss_off(launch):
    launch("Experiment.task = @Known()", "own/Loss.weight = 0", "absent/Loss.weight = 0")
    assert "own" not in rows()[0]["metrics"]


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        ("onw/Loss.weight = 2", "Known does not produce onw. Its losses are: compared, own, whole"),
        ("own/Loss.name = 'l1'", "computes own itself"),
        ("compared/Loss.name = 'l2'", "must be one of"),
        ("compared/Loss.name = 'softmax_cross_entropy'", "integer targets"),
        ("own/Loss.top_k_percent = 20", "at most 1"),
        ("whole/Loss.top_k_percent = 0.5", "no pixels"),
    ],
)
def test_bad_options(launch, binding, words):
    error = launch("Experiment.task = @Known()", binding, expect=2).err
    assert words in error and "--gin_bindings #2" in error
