"""A new export format is a module with `write`, and a line in `FORMATS`. This module is one."""

from pathlib import Path

import numpy as np
import pytest

import controller
from controller.errors import ConfigError
from controller.jobs.export import formats
from controller.jobs.export.runtime import Runtime
from tests import toy
from tests.helpers import tensors


def write(scored, path):
    file = Path(path, "kernel.txt") if Path(path).is_dir() else path
    np.savetxt(file, scored.model.blocks[0].kernel.numpy())
    return Runtime(name="NumPy", call=None)


def test_a_new_format_gets_the_guarantees_of_the_others(launch, monkeypatch):
    monkeypatch.setitem(formats.FORMATS, "file", formats.ExportFormat(__name__, suffix=".txt"))
    monkeypatch.setitem(formats.FORMATS, "folder", formats.ExportFormat(__name__))
    launch(*toy.BARE, "CheckpointHook.every_steps = 20")
    run, kernel = controller.Run("run"), tensors()["model/blocks/0/kernel"]
    for name, output, file in [("file", "a.txt", "a.txt"), ("folder", "b", "b/kernel.txt")]:
        run.export(format=name, output=output)
        run.export(format=name, output=output)
        with pytest.raises(ConfigError, match="holds a model that was scored"):
            run.export(20, format=name, output=output)
        np.testing.assert_array_equal(np.loadtxt(file), kernel)

    Path("b/mine.txt").touch()
    with pytest.raises(ConfigError, match="must be a new or empty folder"):
        run.export(format="folder", output="b")
