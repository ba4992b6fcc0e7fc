"""The installed command, outside the checkout. Dependencies come from the tests' environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.helpers import ROOT, saved

OWN_TASKS = """
import gin, keras, numpy, controller

@gin.configurable
class Own(controller.Task):
    def build_model(self):
        return keras.Sequential([keras.layers.Dense(1)])
    def build_inputs(self, split, context):
        return controller.data.from_arrays(numpy.ones((4, 2)), numpy.ones((4, 1)))
    def build_losses(self, labels, outputs):
        return (labels - outputs) ** 2
"""


def run(*command, cwd=None, expect=0):
    environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment)
    assert result.returncode == expect, result.stdout + result.stderr
    return result


@pytest.mark.launches
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_command(tmp_path, origin):
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=unwanted)
    venv.create("env")
    site = next(Path("env/lib").glob("*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir=dist", source)
        (package,) = Path("dist").iterdir()
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
            run("git", *arguments, cwd=source)
        package = f"git+{source.as_uri()}"
    run("env/bin/python", "-m", "pip", "install", *offline, "--ignore-installed", package)
    shutil.rmtree(source)
    assert (site / "controller/shipped_gin/parts/mlp.gin").exists()

    digits = (
        "env/bin/epicycle",
        "--gin_file=digits.gin",
        "--gin_bindings=Experiment.train_steps=5",
    )
    assert run(*digits).stderr == ""
    assert saved("runs/digits") == [5]

    Path("tasks.py").write_text(OWN_TASKS)
    if origin == "wheel":
        Path("own.gin").write_text(
            "import tasks\nExperiment.task = @Own()\nExperiment.train_steps = 3"
        )
        run("env/bin/epicycle", "--gin_file=own.gin")
        assert saved("runs/own") == [3]
    else:
        assert "tasks.py hides" in run(*digits, expect=2).stderr
