"""The Python of an eager model shows an edit, and does not show a comment or a rename."""

import runpy
from pathlib import Path

import pytest

from controller.fingerprints.model_code import ModelCode

PROGRAM = """
import LIBRARY as k
import numpy as np

class Scale(k.layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        self.calls = 0

    def call(self, features):
        self.calls += 1
        return self.shifted(features) * self.factor

    def shifted(self, features):
        return features + 1

inputs = k.Input((3,))
first = k.layers.Dense(3, "tanh", kernel_regularizer=k.regularizers.L2(0.1))(inputs)
second = Scale(0.5)(k.layers.Dropout(0.1)(first))
last = k.layers.Lambda(lambda features: features * 7)(k.layers.Subtract()([first, second]))
model = k.Model(inputs, last / 3)
loss = k.losses.CategoricalCrossentropy(label_smoothing=0.2)
"""
EDITS = [
    ("features + 1", "features - 1"),
    ("Scale(0.5)", "Scale(0.6)"),
    ('"tanh"', '"relu"'),
    ("L2(0.1)", "L2(0.2)"),
    ("Dropout(0.1)", "Dropout(0.2)"),
    ("[first, second]", "[second, first]"),
    ("* 7", "* 8"),
    ("last / 3", "last / 4"),
    ("last / 3", "last * 3"),
    ("smoothing=0.2", "smoothing=0.3"),
]
NO_EDITS = [
    ("class Scale", "# A comment.\nclass Scale"),
    ("Scale", "Gain"),
    ("factor", "gain"),
    ("shifted", "moved"),
    ("features", "x"),
    ('"tanh"', '"tanh", name="hidden"'),
    ("        self.calls += 1", "        print('called')\n        self.calls += 1"),
    ("loss =", "model(np.ones((2, 3), 'float32'))\nloss ="),
]


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_only_an_edit_changes_the_digest(library):
    def digest(old="", new=""):
        assert old in PROGRAM
        Path("program.py").write_text(PROGRAM.replace(old, new).replace("LIBRARY", library))
        program = runpy.run_path("program.py")
        code = ModelCode()
        code.add([program["model"], program["loss"]])
        return code.digest()

    unedited = digest()
    assert [edit for edit in EDITS if digest(*edit) == unedited] == []
    assert [edit for edit in NO_EDITS if digest(*edit) != unedited] == []
