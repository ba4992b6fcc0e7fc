from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from controller.data import pipelines
from tasks import panoptic
from tasks.panoptic import centers
from tasks.panoptic.labels import VOID
from tasks.panoptic.quality import PanopticQuality
from tests.helpers import assert_scored_as_in_training, events, rows

SMALL = (
    "PanopticSetup.width = 4",
    "PanopticSetup.depth = 2",
    "Experiment.train_steps = 3",
    "Experiment.batch_size = 2",
)
RECORDS = (
    "DATA_DIR = 'data'",
    "DeepLab2Records.num_classes = 3",
    "DeepLab2Records.thing_classes = [2]",
    "DeepLab2Records.crop_size = (15, 21)",
)


def first_batch(source, size):
    return next(iter(pipelines.one_pass(source, size)))


def write_records(name, frames=("",), semantic_only=False, stuff=1):
    """A 12x16 image whose red channel shows two things, a crowd, void and stuff."""
    label = np.full((12, 16), stuff * 1000, np.int32)
    label[:4, :4], label[6:, 8:12], label[:2, 14:], label[10:, :3] = 2007, 2003, 2000, 255000
    image = np.stack([label // 1000 == 2] * 3, axis=-1).astype(np.uint8) * 255
    as_png = tf.io.encode_png((label // 1000).astype(np.uint8)[..., None]).numpy()
    example = tf.train.Example()
    for frame in frames:
        feature = example.features.feature
        feature[f"{frame}image/encoded"].bytes_list.value.append(tf.io.encode_png(image).numpy())
        feature[f"{frame}image/segmentation/class/encoded"].bytes_list.value.append(
            as_png if semantic_only else label.tobytes()
        )
    Path("data").mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(f"data/{name}-00000-of-00001.tfrecord") as writer:
        for _ in range(16):
            writer.write(example.SerializeToString())


@pytest.mark.parametrize(
    ("experiment", "task"),
    [
        ("panoptic.gin", panoptic.PanopticTask),
        ("mask_transformer.gin", panoptic.MaskTransformerTask),
    ],
)
def test_it_trains_on_scenes_draws_them_exports_and_scores_alike_on_three_devices(
    launch, experiment, task
):
    extra = ("Scenes.eval_scenes = 7", "Solver.backbone_learning_rate_multiplier = 0.1")
    assert not launch(*SMALL, *extra, "Experiment.train_steps = 30", gin_file=experiment).err
    assert set(task.loss_keys) < rows()[0]["metrics"].keys()
    assert {"miou", "pq"} < rows("validation")[0]["metrics"].keys()
    assert [events(tag, "validation") for tag in ("input", "truth", "prediction")] == [[], [], [30]]
    launch(mode="export", gin_file=None)
    exported = tf.saved_model.load("run/export/30")
    assert exported.serve(tf.ones([1, 21, 33, 3]))["instance"].shape == (1, 21, 33)

    if task is panoptic.PanopticTask:  # Both are scored by the same code.
        spread = launch("Experiment.num_virtual_cpus = 3", mode="eval", gin_file=None)
        assert "One device" not in spread.out and not spread.err
        assert_scored_as_in_training()


def test_video_trains_on_records(launch):
    write_records("train", ("", "prev_"))
    write_records("val", ("", "next_"))
    assert not launch(*SMALL, *RECORDS, gin_file="panoptic_video.gin").err
    assert set(panoptic.VideoPanopticTask.loss_keys) < rows()[0]["metrics"].keys()
    scores = rows("validation")[0]["metrics"]
    assert scores["no_motion_error"] == 0 < scores["motion_error"]


@pytest.mark.parametrize(
    ("experiment", "stuff", "words"),
    [("panoptic_video.gin", 1, "prev_image or next_image"), ("panoptic.gin", 7, "num_classes")],
)
def test_a_record_that_does_not_fit_is_named(launch, experiment, stuff, words):
    write_records("train", stuff=stuff)
    error = launch(*SMALL, *RECORDS, gin_file=experiment, expect=2).err
    assert words in error and "train-00000-of-00001.tfrecord" in error


@pytest.mark.launches
def test_validation_records_are_padded_with_void():
    write_records("val")
    _, labels = first_batch(panoptic.DeepLab2Records("data", 3, [2], 20).source("validation", 1), 1)
    semantic, instance = labels["semantic"].numpy(), labels["instance"].numpy()
    assert [(semantic == each).sum() for each in (VOID, 1, 2)] == [400 - 186, 142, 44]
    assert np.bincount(instance.ravel()).tolist() == [360, 16, 24]


@pytest.mark.launches
def test_augmentation_moves_image_and_labels_together():
    write_records("train", semantic_only=True)
    images, labels = first_batch(panoptic.DeepLab2Records("data", 3, [], 14).source("train", 1), 16)
    semantic = labels["semantic"].numpy()
    agrees = (images.numpy()[..., 0] > 0.5) == (semantic == 2)
    assert agrees[semantic != VOID].mean() > 0.97 and len(np.unique(semantic, axis=0)) > 12
    assert {2} < set(semantic[:, 0, 0]) and not labels["instance"].numpy().any()


@pytest.mark.launches
def test_perfect_heads_merge_into_the_truth():
    scenes = panoptic.Scenes(max_things=2)
    _, labels = first_batch(scenes.source("validation", 2), 50)
    semantic, instance = labels["semantic"], labels["instance"]
    assert set(np.unique(semantic)) == set(range(VOID, scenes.num_classes))
    assert not np.array_equal(instance, labels["other_instance"])
    outputs = {
        "semantic": tf.one_hot(tf.where(semantic == VOID, 10, semantic), scenes.num_classes),
        "center": centers.heatmap(instance, sigma=3),
        "regression": centers.offsets(instance, instance)[0],
    }
    quality = PanopticQuality(scenes)
    for maps in zip(semantic, instance, *centers.merge(outputs, scenes), strict=True):
        maps = [each.numpy() for each in maps]
        quality.add(maps[:2], maps[2:])
    assert quality.results()["pq"] > 0.97  # Two centers may lie too close to tell apart.


def test_motion_points_to_the_centroid_in_the_other_frame():
    this, other = tf.constant([[[1, 2, 0, 0]]]), tf.constant([[[0, 0, 1, 1]]])
    targets, has_target = centers.offsets(this, other)
    assert targets[0, 0, 0].numpy().tolist() == [0, 2.5]
    assert has_target.numpy().tolist() == [[[True, False, False, False]]]


@pytest.mark.parametrize("num_classes", [3, 19, 133])
def test_a_guess_within_void_is_no_false_alarm(num_classes):
    quality = PanopticQuality(panoptic.records.DeepLab2Records("", num_classes, [1]))
    no_instances = np.zeros(4, np.int32)
    quality.add(
        (np.array([0, 0, VOID, VOID]), no_instances), (np.array([0, 0, 2, 2]), no_instances)
    )
    assert quality.results()["pq"] == 1


def test_an_image_with_fewer_pixels_than_centers_merges():
    scenes = panoptic.Scenes()
    outputs = {
        "semantic": tf.one_hot([[[4, 4]]], scenes.num_classes),
        "center": tf.constant([[[[1.0], [0.0]]]]),
        "regression": tf.zeros([1, 1, 2, 2]),
    }
    assert [each.numpy().tolist() for each in centers.merge(outputs, scenes)] == [
        [[[4, 4]]],
        [[[1, 1]]],
    ]


def test_quality_by_hand():
    truth = np.array([0, 0, 0, 0, 1, 1, 10, 10, VOID]), np.array([1, 1, 1, 1, 2, 2, 0, 0, 0])
    guess = np.array([0, 0, 0, VOID, 0, 0, 10, 10, 10]), np.array([5, 5, 5, 0, 6, 6, 0, 0, 0])
    quality = PanopticQuality(panoptic.Scenes())
    quality.add(truth, guess)
    # Class 0 has a match of IoU 0.75 and a false alarm, class 1 a miss, and class 10 is right.
    assert quality.results() == {"pq": 0.5, "pq_things": 0.25, "pq_stuff": 1}
