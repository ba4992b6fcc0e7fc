"""A new kind of input is one class and one entry."""

import gin
import numpy as np

import controller
from controller.engine.inputs import kinds
from controller.engine.inputs.sources import SourceInput
from tests import toy
from tests.helpers import assert_identical, history, tensors


class RowsInput(SourceInput):
    def __init__(self, rows):
        super().__init__(controller.data.from_arrays(*map(np.array, zip(*rows, strict=True))))


@gin.configurable
class InRows(toy.Toy):
    def build_inputs(self, split, context):
        return list(zip(*toy.examples(self.sizes[context.training], len(split)), strict=True))


def test_an_unknown_kind_is_refused(launch):
    assert "not list" in launch("Experiment.task = @InRows()", expect=2).err


def test_a_listed_kind_trains_and_is_scored(launch, trained, monkeypatch):
    trained(model_dir="arrays")
    monkeypatch.setitem(kinds.KINDS, list, RowsInput)
    launch("Experiment.task = @InRows()")
    assert_identical(tensors(), tensors("arrays"))
    assert history("validation") == history("validation", "arrays")
