"""Sources over Parquet files, against what pandas reads from them."""

import decimal
import logging
import os
from pathlib import Path

import gin
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from controller import ConfigError
from controller.data import from_arrays, from_parquet, held_out
from controller.data import source as sources
from controller.data.holdout import Holdouts
from controller.data.readers import parquet, parquet_files
from controller.errors import WriteError
from tests import toy
from tests.data.batches import assert_same_batches, fingerprint, whole
from tests.helpers import assert_identical, history, tensors


@pytest.fixture(autouse=True)
def in_several_parts(monkeypatch):
    monkeypatch.setattr(parquet_files, "_MAX_ROWS_AT_ONCE", 3)


@pytest.fixture
def frame():
    generator = np.random.default_rng(0)
    columns = {
        "real": generator.normal(size=20),
        "small.int": np.arange(20, dtype=np.int8),
        "flag": np.arange(20) > 4,
        "text": [f"café {'x' * number}" for number in range(20)],
        "kind": pd.Categorical(list("abcd") * 5),
        "vector": list(generator.normal(size=(20, 3))),
        "y": np.arange(20) % 3,
    }
    frame = pd.DataFrame(columns, index=generator.permutation(20))
    Path("data").mkdir()
    for number, part in enumerate((frame[:13], frame[:0], frame[13:])):
        part.to_parquet(f"data/train-0000{number}-of-00003-{number}f.parquet", row_group_size=5)
    Path("data/_SUCCESS").touch()
    return frame


def write(path="a.parquet", **columns):
    pq.write_table(pa.table(columns), path)
    return path


@pytest.mark.parametrize(
    ("features", "label"),
    [
        (None, "y"),
        (["real", "flag", "small.int"], "y"),
        (["text", "kind"], ["y", "real"]),
        ("vector", "text"),
        (["small.int"], None),
    ],
)
def test_it_gives_the_batches_of_from_arrays(frame, features, label, caplog):
    source = from_parquet("data", features, label)
    parts = frame[features] if features else frame.drop(columns=label), label and frame[label]
    reference = from_arrays(*parts)
    assert_same_batches(source, reference)
    np.testing.assert_array_equal(source.labels, reference.labels)
    assert not caplog.text


def test_rows_are_named_by_their_file(frame):
    assert sources.describe(from_parquet("data/*"), 14).startswith("row 1 of ")
    assert sources.describe(from_parquet("data/*"), 13).endswith("00002-of-00003-2f.parquet")


def test_nulls_structs_and_types_that_differ_between_files(caplog):
    prices = [decimal.Decimal("1.5"), decimal.Decimal("2.0")]
    images = [{"bytes": b"a\0", "path": None}] * 2
    write("a.parquet", count=[1, 2], price=prices, image=images)
    write("b.parquet", count=[None], price=[3], image=[{"bytes": None, "path": "p"}])
    found = whole(from_parquet(["a.parquet", "b.parquet"]))
    expected = {
        "count": [1, 2, np.nan],
        "price": [1.5, 2, 3],
        "image.bytes": [b"a\0", b"a\0", b""],
        "image.path": [b"", b"", b"p"],
    }
    np.testing.assert_equal({name: column.tolist() for name, column in found.items()}, expected)
    assert "'count' is missing or not finite in row 0 of" in caplog.text


def test_a_map_pads_lists_of_varying_length():
    boxes = [[], [], [], [[1, 2]], [[3, 4], [5, 6]]]
    source = from_parquet(write(boxes=boxes), "boxes")
    padded = source.map(lambda rows, seed: tf.pad(rows, [[0, 2 - len(rows)], [0, 0]]))
    assert whole(padded).tolist() == [rows + [[0, 0]] * (2 - len(rows)) for rows in boxes]


def test_partition_folders_are_columns():
    table = pd.DataFrame({"x": [1.0, 2, 3], "zip": ["01", "01", "2 b"], "y": [0, 1, 1]})
    table.to_parquet("data", partition_cols=["y", "zip"])
    assert_same_batches(
        from_parquet("data", label="y"), from_arrays(table[["x", "zip"]], table["y"])
    )


def test_files_in_an_object_store(tmp_path):
    tf.io.gfile.copy(write(x=[1, 2]), f"ram://{tmp_path.name}/a.parquet")
    assert whole(from_parquet(f"ram://{tmp_path.name}/*.parquet", "x")).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("second", "arguments", "words"),
    [
        ({"x": [1], "y": [0]}, {"label": "Y"}, "no column 'Y'.* Did you mean y"),
        ({"x": [1], "y": [0], "z": [0]}, {}, r"differ in 1 column \(z\)"),
        ({"x": ["a"], "y": [0]}, {}, "'x' changes between numbers and text at row 0 of .*b.parq"),
        ({"x": [pd.Timestamp(0)], "y": [0]}, {}, "'x' holds timestamp"),
        ({"x": [1] * 5, "y": [0] * 4 + [None]}, {"label": "y"}, "missing .* row 4 of .*b.parquet"),
    ],
)
def test_unusable_columns_are_named(second, arguments, words):
    write("a.parquet", x=[1], y=[0])
    write("b.parquet", **second)
    with pytest.raises(ConfigError, match=words):
        from_parquet("*.parquet", **arguments)


@pytest.mark.parametrize("odd", [None, [None], [[1], [1, 2]]])
def test_a_list_that_is_no_array_is_named(odd):
    with pytest.raises(ConfigError, match=r"'x' has .* row 4 of"):
        from_parquet(write(x=[[[1]]] * 4 + [odd]))


def test_a_damaged_or_missing_file_is_named(frame):
    path = Path("data/train-00002-of-00003-2f.parquet")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ConfigError, match=f"Cannot read .*{path}"):
        from_parquet("data")
    path.unlink()
    with pytest.raises(ConfigError, match=r"train-00002-of-00003.* is missing"):
        from_parquet("data")


def test_one_private_copy_is_kept_and_any_edit_is_noticed(caplog, monkeypatch):
    monkeypatch.setattr(parquet, "_MAX_ROWS_COMPARED", 2)
    caplog.set_level(logging.INFO, "epicycle")

    def fingerprints():
        source = from_parquet("a.parquet")
        return fingerprint(source), fingerprint(source.subset(range(5)))

    write(x=range(9), text=list("abcdefghi"))
    before = fingerprints()
    assert fingerprints() == before and caplog.text.count("Copying") == 1
    pq.write_table(pq.read_table("a.parquet"), "a.parquet", compression="gzip", row_group_size=2)
    assert fingerprints() == before
    write(x=range(9), text=list("abcdefg!i"))
    assert [now == then for now, then in zip(fingerprints(), before, strict=True)] == [False, True]
    for folder in Path(os.environ["XDG_CACHE_HOME"], "epicycle/copies").iterdir():
        assert len(os.listdir(folder)) == 1 and folder.stat().st_mode & 0o077 == 0


def test_an_unwritable_cache_names_the_remedy(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", write(x=[1]))
    with pytest.raises(WriteError, match="Set XDG_CACHE_HOME") as raised:
        from_parquet("a.parquet")
    assert "Set XDG_CACHE_HOME" in raised.value.message and raised.value.exit_code == 2


def test_held_out_rows_are_found_again_in_a_file_that_has_grown():
    with Holdouts().in_force():
        held_out(from_parquet(write(x=range(2, 9))), [0, 4])
        assert np.flatnonzero(held_out(from_parquet(write(x=range(9))), [0])).tolist() == [2, 6]


@gin.configurable
class OfParquet(toy.Toy):
    def build_inputs(self, split, context):
        features, labels = toy.examples(self.sizes[context.training], seed=len(split))
        return from_parquet(write(split, x=list(features), y=labels), "x", "y")


def test_it_trains_to_the_bits_of_arrays(launch, trained):
    trained(*toy.BARE, model_dir="arrays")
    assert launch(*toy.BARE, "Experiment.task = @OfParquet()").err == ""
    assert_identical(tensors(), tensors("arrays"))
    assert history("validation") == history("validation", "arrays")


@pytest.mark.parametrize("path", ["seed=1", "seed=1/a.parquet", "seed=1/*.parquet"])
def test_a_folder_around_the_given_path_is_no_column(path):
    Path("seed=1").mkdir()
    write("seed=1/a.parquet", x=[5, 6])
    assert whole(from_parquet(path)).tolist() == [[5], [6]]


def test_a_file_of_nulls_beside_lists_is_refused():
    paths = [write("a.parquet", x=[None, None]), write("b.parquet", x=[[1, 2], [3, 4]])]
    with pytest.raises(ConfigError, match=r"'x' changes .* row 0 of .*b\.parquet"):
        from_parquet(paths)
