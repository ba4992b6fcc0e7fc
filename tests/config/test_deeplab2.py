import json
from pathlib import Path

import pytest

from controller.config import deeplab2_schema
from tests.helpers import saved, steps

CONFIG = """\
experiment_name: "${NAME}"  # A { in a comment.
model_options { backbone { name: "resnet50" } rates: [1, 2] heads: [{ a: 1 }, { a: 2 }] }
trainer_options {
  save_checkpoints_steps: 4
  save_summaries_steps: 3
  num_checkpoints_to_keep: 2
  solver_options: <
    base_learning_rate: 5e-3
    training_number_of_steps: 9000
    use_gradient_clipping: true
  >
  EXTRA
}
train_dataset_options { batch_size: 4 crop_size: 65 crop_size: 65 }
evaluator_options { eval_interval: 5 eval_steps: -1 nms_kernel: 13 }
"""


def config(extra="", old="", new=""):
    Path("x.textproto").write_text(CONFIG.replace("EXTRA", extra).replace(old, new))
    return "x.textproto"


def test_it_applies_after_the_files_and_before_the_bindings(launch):
    result = launch("Experiment.train_steps = 10", deeplab2_config=config())
    assert (saved(), steps(), steps("validation")) == ([8, 10], [3, 6, 9, 10], [5, 10])
    stored = Path("run/config.gin").read_text()
    for line in (
        "Solver.base_learning_rate = 0.005",
        "Solver.learning_policy = 'poly'",
        "Experiment.batch_size = 4",
    ):
        assert line in result.out and line in stored
    unused = [
        line.removeprefix("# Not used: ") for line in result.out.splitlines() if "Not used" in line
    ]
    assert unused == [
        "experiment_name",
        "model_options",
        "train_dataset_options.crop_size",
        "evaluator_options.nms_kernel",
    ]
    assert not result.err


def test_the_printed_gin_is_equivalent(launch):
    path = config("loss_options { center_loss { name: 'mse' weight: 200 } }")
    translated = launch(deeplab2_config=path, mode="plan", json=True)
    again = launch(translated.err, mode="plan", json=True)
    assert json.loads(again.out) == json.loads(translated.out)
    settings = json.loads(again.out)["settings"]
    assert (settings["center_loss/Loss.weight"], settings["depth_loss/Loss.weight"]) == (
        "200.0",
        "0",
    )


def test_every_solver_field_reaches_the_solver(launch):
    printed = launch(deeplab2_config=config(), mode="plan").out
    fields = set(deeplab2_schema.SOLVER) - {"training_number_of_steps"}
    assert all(f"Solver.{field} = " in printed for field in fields)


def test_a_loss_that_the_task_lacks_stops_training_but_not_a_plan(launch):
    path = config("loss_options { depth_loss { name: 'depth_loss' } }")
    assert "produce depth_loss" in launch(deeplab2_config=path, mode="plan").out
    error = launch(deeplab2_config=path, expect=2).err
    assert "x.textproto:12: Toy does not produce depth_loss" in error
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (("steps_per_lop: 3",), ":12: trainer_options has no field steps_per_lop. Did you mean"),
        (("", "base_learning", "base_lerning"), ":8: solver_options has no field"),
        (("loss_options { centre_loss {} }",), "Did you mean center_loss"),
        (("loss_options { center_loss { name: 'l3' } }",), ":12: center_loss/Loss.name must be"),
        (("loss_options { center_loss { top_k_percent: 0 } }",), "above 0 and at most 1"),
        (("", "use_gradient_clipping: true", "optimizer: 'lion'"), ":10: Solver.optimizer must"),
        (("", "use_gradient_clipping: true", "learning_policy: 'step'"), ":10: Solver.learning"),
        (("", "9000", "many"), "x.textproto:9"),
        (("{",), "x.textproto:12"),
        (("", "trainer_options", "trainer_option"), "no trainer_options. Misspelt as"),
    ],
)
def test_mistakes_name_their_line(launch, edit, words):
    assert words in launch(deeplab2_config=config(*edit), mode="plan", expect=2).err


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_any_line_ending(launch, ending):
    printed = launch(deeplab2_config=config("", "\n", ending), mode="plan").out
    assert "Solver.base_learning_rate = 0.005" in printed


def test_a_missing_file(launch):
    assert "Cannot read none.textproto" in launch(deeplab2_config="none.textproto", expect=2).err
