"""Arrays that are large, mapped from a file, or not finite."""

import gin
import numpy as np
import pandas as pd
import pytest

import controller
from controller.data import arrays
from tests import toy
from tests.helpers import AS_BY_DEFAULT, assert_identical, history, tensors


@gin.configurable
class Mapped(toy.Toy):
    def build_inputs(self, split, context):
        features, labels = toy.examples(self.sizes[context.training], seed=len(split))
        np.save(split, features.astype(">f8"))
        return controller.data.from_arrays(np.load(f"{split}.npy", mmap_mode="r"), labels)


@pytest.mark.parametrize("xla", [(), (AS_BY_DEFAULT,)])
def test_arrays_that_are_not_copied_train_to_the_same_bits(launch, trained, monkeypatch, xla):
    trained(*toy.BARE, *xla, model_dir="copied")
    monkeypatch.setattr(arrays, "_MAX_BYTES_COPIED", 0)
    assert launch(*toy.BARE, *xla).err == ""
    assert_identical(tensors(), tensors("copied"))
    assert history("validation") == history("validation", "copied")


def test_a_memmap_trains_to_the_same_bits(launch, trained):
    trained(*toy.BARE, model_dir="copied")
    launch(*toy.BARE, "Experiment.task = @Mapped()")
    assert_identical(tensors(), tensors("copied"))


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
@pytest.mark.parametrize("wrap", [np.asarray, pd.DataFrame, lambda rows: {"age": rows}])
def test_the_first_row_that_is_not_finite_is_named(caplog, value, wrap):
    features = np.zeros((400_000, 3))
    features[[300_001, 399_999], 2] = value
    controller.data.from_arrays(wrap(features), np.zeros(len(features)))
    assert [each.getMessage()[:10] for each in caplog.records] == ["Row 300001"]
