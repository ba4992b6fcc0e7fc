"""The installed command, outside the checkout. Dependencies come from the tests' environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.helpers import ROOT, contents, saved

OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")
PIPS_NOTES = ("RECORD", "direct_url.json")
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


def install(package, folder):
    """Installs into a new environment, and returns the folder of its packages."""
    venv.create(folder)
    site = next(Path(folder, "lib").glob("*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = f"{folder}/bin/python", "-m", "pip"
    run(*pip, "install", *OFFLINE, "--ignore-installed", "--no-compile", package)
    return site


def files_in(site):
    """Returns each file's content, but for pip's notes of where the package came from."""
    found = {path.relative_to(site): content for path, content in contents(site).items()}
    return {path: text for path, text in found.items() if path.name not in PIPS_NOTES}


@pytest.mark.launches
def test_the_installed_command(tmp_path):
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=unwanted)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *arguments, cwd=source)
    from_git = install(f"git+{source.as_uri()}", "from_git")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir=dist", source)
    (wheel,) = Path("dist").iterdir()
    from_wheel = install(wheel, "from_wheel")
    shutil.rmtree(source)
    assert (from_wheel / "controller/shipped_gin/parts/mlp.gin").exists()
    assert files_in(from_git) == files_in(from_wheel)

    digits = "--gin_file=digits.gin", "--gin_bindings=Experiment.train_steps=5"
    assert run("from_wheel/bin/epicycle", *digits).stderr == ""
    assert saved("runs/digits") == [5]

    Path("tasks.py").write_text(OWN_TASKS)
    Path("own.gin").write_text("import tasks\nExperiment.task = @Own()\nExperiment.train_steps = 3")
    run("from_git/bin/epicycle", "--gin_file=own.gin")
    assert saved("runs/own") == [3]
    assert "tasks.py hides" in run("from_git/bin/epicycle", *digits, expect=2).stderr
