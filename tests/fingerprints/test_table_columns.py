"""Of a DataFrame that Python code holds, only the columns that it may read count."""

import keras
import numpy as np
import pandas as pd
import pytest

from controller.fingerprints import inputs

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 4)), columns=["a", "b", "c", "y"])
FEATURES = ["a", "b"]


class Rows(keras.utils.PyDataset):
    def __init__(self, table):
        super().__init__()
        self.table = table
        self.label = "y"

    def __len__(self):
        return len(self.table) // 4

    def __getitem__(self, index):
        rows = self.table.iloc[4 * index : 4 * index + 4]
        return rows[FEATURES].to_numpy(), rows[self.label].to_numpy()

    def on_epoch_end(self):
        self.table = self.table.sample(frac=1).reset_index(drop=True)


def by_loc(table):
    for row in range(table.shape[0]):
        yield table.loc[row, ["a", "b"]], table.at[row, "y"]


def row_by_row(table):
    table = table.sample(frac=1)
    for _, row in table[:16].iterrows():
        yield row["a"], row.y
    for row in table.itertuples():
        yield row.b, row.y


def all_but_the_label(table):
    rows = table.iloc[:4]
    yield rows.drop(columns="y").to_numpy(), rows["y"]


def by_place(table):
    yield table.iloc[:4, :-1], table["y"]


def in_a_loop(table, name="a"):
    for name in table.columns:
        yield table[name]


def through_a_helper(table):
    yield np.asarray(table.head(4)), table["y"]


def weighted(table, by="c"):
    yield table.sample(4, weights=by)[["a", "b", "y"]]


def counted_columns(reader):
    def examples(table):
        return inputs.of_python(reader(table)).fingerprint.examples

    before = examples(TABLE)
    return "".join(name for name in TABLE if examples(TABLE.assign(**{name: 1.0})) != before)


@pytest.mark.parametrize("reader", [Rows, by_loc, row_by_row])
def test_only_the_named_columns_count(reader):
    assert counted_columns(reader) == "aby"
    wider = TABLE.assign(note="new")[["note", "y", "c", "b", "a"]]
    assert (
        inputs.of_python(reader(wider)).fingerprint == inputs.of_python(reader(TABLE)).fingerprint
    )


@pytest.mark.parametrize(
    "reader", [all_but_the_label, by_place, in_a_loop, through_a_helper, weighted]
)
def test_every_column_counts_after_any_other_use(reader):
    assert counted_columns(reader) == "abcy"


def test_rows_are_known_by_a_column_that_tells_them_apart():
    keys = inputs.of_python(Rows(TABLE.assign(a=1.0))).keys
    assert len(set(keys)) == len(TABLE)


def test_an_index_of_paths_counts():
    def by_path(table):
        for path, row in table.iterrows():
            yield path, row["y"]

    def examples(prefix):
        table = TABLE.set_axis([f"{prefix}{row}" for row in TABLE.index])
        return inputs.of_python(by_path(table)).fingerprint.examples

    assert examples("day") != examples("night")


def test_it_counts_which_of_two_tables_a_column_is_taken_from():
    def from_first(first, second):
        yield first["a"], second["a"], first["y"]

    def from_second(first, second):
        yield first["a"], second["a"], second["y"]

    one, other = (inputs.of_python(each(TABLE, TABLE + 1)) for each in (from_first, from_second))
    assert one.fingerprint != other.fingerprint
