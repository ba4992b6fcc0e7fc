import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import controller
from tests import garden_data
from tests.helpers import (
    assert_close,
    assert_identical,
    assert_scored_as_in_training,
    rows,
    saved,
    tensors,
)

pytestmark = pytest.mark.launches  # Even importing Model Garden takes seconds.

RESNET = {"type": "resnet", "resnet": {"model_id": 10, "depth_multiplier": 0.125}}
DATA = {"shuffle_buffer_size": 4, "cycle_length": 1}
SIZE = {"input_size": [32, 32, 3]}
SMALL = {
    "resnet": {"model": {**SIZE, "num_classes": 10, "backbone": RESNET}, "train_data": DATA},
    "retinanet": {
        "model": {
            **SIZE,
            "num_classes": 11,
            "backbone": RESNET,
            "min_level": 3,
            "max_level": 3,
            "decoder": {"fpn": {"num_filters": 8}},
            "head": {"num_convs": 1, "num_filters": 8},
            "detection_generator": {
                "pre_nms_top_k": 10,
                "max_num_detections": 5,
                "nms_version": "batched",
            },
        },
        "train_data": DATA,
    },
    "deeplabv3": {
        "model": {
            **SIZE,
            "num_classes": 13,
            "backbone": RESNET,
            "decoder": {"aspp": {"level": 3, "num_filters": 8, "dilation_rates": []}},
            "head": {"level": 3},
        },
        "train_data": {**DATA, "output_size": [32, 32]},
        "validation_data": {"output_size": [32, 32], "groundtruth_padded_size": [32, 32]},
    },
    "bert": {
        "model": {
            "encoder": {
                "bert": {
                    "vocab_size": 10,
                    "hidden_size": 8,
                    "num_layers": 1,
                    "num_attention_heads": 2,
                    "intermediate_size": 8,
                }
            }
        },
        "metric_type": "matthews_corrcoef",
        "train_data": {**DATA, "seq_length": 4},
        "validation_data": {"seq_length": 4},
    },
}
METRICS = {
    "resnet": "top_5_accuracy",
    "retinanet": "AP50",
    "deeplabv3": "mean_iou",
    "bert": "matthews_corrcoef",
}


def small(name, steps):
    return (
        f"GardenTask.params_override = { {'task': SMALL[name]} }",
        "DATA_DIR = 'data'",
        "Experiment.batch_size = 4",
        "Experiment.eval_batch_size = 4",
        f"Experiment.train_steps = {steps}",
    )


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    garden_data.write(folder, train=12, validation=7)
    return folder


@pytest.fixture(autouse=True)
def data(isolated, records):
    Path("data").symlink_to(records)


@pytest.fixture
def shallow_resnet(monkeypatch):
    """Leaves Garden's smallest ResNet two of its four blocks, which halves the time of tracing."""
    from official.vision.modeling.backbones import resnet

    monkeypatch.setitem(resnet.RESNET_SPECS, 10, resnet.RESNET_SPECS[10][:2])


def assert_has_trained_and_exports(launch, name):
    """Checks a run of four steps that has also saved at step 2."""
    assert saved() == [2, 4] and METRICS[name] in rows("validation")[-1]["metrics"]
    before, after = (tensors(step=step, under="model/") for step in saved())
    assert any((before[key] != after[key]).any() for key in before)
    launch(mode="export", checkpoint="latest", gin_file=None)
    exported = tf.saved_model.load("run/export/4")
    ids = dict.fromkeys(
        ("input_word_ids", "input_mask", "input_type_ids"), tf.ones([3, 4], tf.int32)
    )
    outputs = tf.nest.flatten(exported.serve(ids if name == "bert" else tf.ones([3, 32, 32, 3])))
    assert all(len(each) == 3 and np.isfinite(each).all() for each in outputs)


def test_resnet_trains_evaluates_resumes_exactly_and_exports(launch, shallow_resnet):
    bindings = *small("resnet", 4), "CheckpointHook.every_steps = 2"
    assert "warning" not in launch(*bindings, gin_file="garden_resnet.gin").err
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("ckpt-4.*"))
    assert "Resuming" in launch(model_dir="resumed", gin_file=None).out
    assert_identical(tensors("resumed"), tensors())
    assert_has_trained_and_exports(launch, "resnet")


def test_bert_resumes_exactly_on_two_replicas_with_gardens_ema_as_ours(launch):
    ema = {"optimizer_config": {"ema": {"average_decay": 0.9}}}
    override = {"task": SMALL["bert"], "trainer": ema}
    same = f"GardenTask.params_override = {override}", "Experiment.num_virtual_cpus = 2"
    launch(*small("bert", 4), *same, "CheckpointHook.at_steps = [2]", gin_file="garden_bert.gin")
    assert tensors(under="ema/")["ema/count"] == 4 and len(tensors(under="ema/model/")) > 10

    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("ckpt-4.*"))
    assert "Resuming" in launch(model_dir="resumed", gin_file=None).out
    assert_identical(tensors("resumed"), tensors())
    assert_has_trained_and_exports(launch, "bert")


@pytest.mark.parametrize("name", ["retinanet", "deeplabv3"])
def test_it_trains_exports_and_scores_on_two_devices_as_on_one(launch, shallow_resnet, name):
    launch(*small(name, 4), "CheckpointHook.at_steps = [2]", gin_file=f"garden_{name}.gin")
    assert_has_trained_and_exports(launch, name)
    scores = rows("validation")[0]["metrics"]
    assert len(scores) < 30

    otherwise = ["Experiment.num_virtual_cpus = 2"]
    if name == "deeplabv3":  # If mean_iou left out the first batch, another size would show it.
        assert scores["mean_iou"] > 0
        otherwise.append("Experiment.eval_batch_size = 6")
    spread = launch(*otherwise, mode="eval", gin_file=None)
    assert "One device" not in spread.out and "From now on" not in spread.err
    assert_scored_as_in_training()


@pytest.mark.parametrize("experiment", ["retinanet_resnetfpn_coco", "seg_deeplabv3_pascal"])
def test_no_default_is_remote(experiment):
    assert "://" not in str(controller.GardenTask(experiment).config.as_dict())


def test_overrides_apply_in_order():
    Path("a.yaml").write_text("task:\n  losses: {l2_weight_decay: 1e-3, label_smoothing: 0.2}\n")
    defaults = {"task": {"losses": {"l2_weight_decay": 5.0, "loss_weight": 2.0}}}
    task = controller.GardenTask(
        "resnet_imagenet", defaults, ["a.yaml"], "task.losses.label_smoothing=0.3"
    )
    losses = task.config.task.losses
    assert (losses.loss_weight, losses.l2_weight_decay, losses.label_smoothing) == (2, 1e-3, 0.3)


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        ("DATA_DIR = None", "Set DATA_DIR"),
        ("DATA_DIR = 'nowhere'", "no file train*"),
        ("GardenTask.experiment = 'resnet'", "no experiment 'resnet'"),
        ("GardenTask.params_override = 'task.modle.x=1'", "modle"),
        ("GardenTask.params_override = 'task'", "Cannot apply"),
        ("GardenTask.config_files = ['none.yaml']", "none.yaml"),
    ],
)
def test_bad_settings(launch, binding, words):
    assert words in launch(binding, gin_file="garden_resnet.gin", expect=2).err


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "cp1252"])
def test_yaml_as_editors_save_it(encoding):
    Path("a.yaml").write_text("# é\r\ntask:\r\n  losses: {loss_weight: 2.5}", encoding, newline="")
    task = controller.GardenTask("resnet_imagenet", config_files=["a.yaml"])
    assert task.config.task.losses.loss_weight == 2.5


def test_mask_rcnn_takes_its_annotations_from_data_dir(launch, shallow_resnet):
    few = {"pre_nms_top_k": 8, "num_proposals": 8, "test_pre_nms_top_k": 8, "test_num_proposals": 8}
    narrow = {"num_convs": 1, "num_filters": 4}
    model = SMALL["retinanet"]["model"] | {
        "rpn_head": narrow,
        "detection_head": narrow | {"fc_dims": 4},
        "mask_head": narrow,
        "roi_generator": few,
        "roi_sampler": {"num_sampled_rois": 4},
        "mask_sampler": {"num_sampled_masks": 2},
    }
    del model["head"]
    launch(
        *small("retinanet", 1),
        "GardenTask.experiment = 'maskrcnn_resnetfpn_coco'",
        "GardenTask.defaults = None",
        f"GardenTask.params_override = { {'task': {'model': model, 'train_data': DATA}} }",
        gin_file="garden_retinanet.gin",
    )
    assert "mask_AP" in rows("validation")[-1]["metrics"]
    assert sorted(path.name for path in Path().iterdir()) == ["data", "run"]


def test_float16_scales_the_loss_and_makes_the_update_of_float32(launch):
    sgd = {
        "optimizer": {"type": "sgd"},
        "learning_rate": {"type": "constant", "constant": {"learning_rate": 0.1}},
        "warmup": {"type": None},
    }
    model = {"encoder": {"bert": SMALL["bert"]["model"]["encoder"]["bert"] | {"dropout_rate": 0.0}}}
    override = {"task": SMALL["bert"] | {"model": model}, "trainer": {"optimizer_config": sgd}}
    same = *small("bert", 3), f"GardenTask.params_override = {override}"
    same += ("Experiment.jit_compile = False",)
    launch(*same, model_dir="full", gin_file="garden_bert.gin")
    launch(*same, "Experiment.precision = 'float16'", gin_file="garden_bert.gin")
    assert rows()[-1]["metrics"]["loss_scale"] == 2**15
    assert_close(tensors(under="model/"), tensors("full", under="model/"), 5e-3)


def test_what_the_experiment_would_overrule_is_refused_unless_a_file_has_it(caplog):
    def ignored(**arguments):
        task = controller.GardenTask("retinanet_resnetfpn_coco", **arguments)
        found = task.ignored_settings(batch_size=8, train_steps=5, precision="float32")
        return " ".join(each.message for each in found)

    assert not ignored(params_override="trainer.train_steps=5")
    assert "Garden config" not in caplog.text
    assert "Experiment.train_steps, which is 5" in ignored(params_override="trainer.train_steps=6")
    ema = {"trainer": {"optimizer_config": {"ema": {"start_step": 9}}}}
    assert "start_step" in ignored(params_override=ema)
    Path("a.yaml").write_text("task: {train_data: {global_batch_size: 16}}")
    assert not ignored(config_files=["a.yaml"]) and "global_batch_size is 16" in caplog.text
