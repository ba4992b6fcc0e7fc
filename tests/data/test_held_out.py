"""A table is edited between launches. No row may change sides, and no weight its column."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import controller
from controller.data.holdout import Holdouts


def customers(count=60, seed=0):
    draws = np.random.RandomState(seed)
    table = {name: draws.normal(size=count).round(3) for name in ("age", "income", "visits")}
    table["town"] = draws.choice(["Oslo", "Rome", "Lima"], count)
    table["churned"] = draws.choice(["yes", "no"], count)
    return pd.DataFrame(table, index=pd.RangeIndex(count) + 1000 * seed)


def relabelled(table):
    return table.assign(churned=table.churned.where(table.index % 3 > 0, "yes"))


def with_corrected_cells(table):
    return table.assign(income=table.income.where(table.index % 2 > 0, table.income + 1))


def with_rewritten_rows(table):
    edited = table.copy()
    edited.loc[[4, 5, 20], ["age", "income", "visits"]] += 7
    return edited


EDITS = {
    "labels": relabelled,
    "cells": with_corrected_cells,
    "whole rows": with_rewritten_rows,
    "a column in other units": lambda table: table.assign(income=table.income * 1000),
    "labels, then sorted": lambda table: relabelled(table).sort_values("age"),
    "cells, then sorted": lambda table: with_corrected_cells(table).sort_values("age"),
    "labels, with rows gone": lambda table: relabelled(table).drop([0, 1, 8, 30]),
    "cells, with new rows": lambda table: pd.concat([customers(9, 1), with_corrected_cells(table)]),
}


def held_out_rows(table, holdouts):
    """The table's index names the rows for the test, and is no part of the source."""
    labels = (table.churned == "yes").to_numpy(np.int64)
    source = controller.data.from_arrays(table.drop(columns="churned"), labels)
    with holdouts.in_force():
        return set(table.index[controller.data.held_out(source, range(0, len(table), 4))])


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_the_same_rows_are_held_out_after_an_edit(edit):
    first, restarted = Holdouts(), Holdouts()
    before, edited = held_out_rows(customers(), first), edit(customers())
    restarted.adopt(first.arrays())
    assert held_out_rows(edited, restarted) == before & set(edited.index)


def on_table(launcher, table, steps, **flags):
    table.to_csv("table.csv", index=False)
    settings = "DATA_FILE = 'table.csv'", "TARGET = 'churned'", "Experiment.jit_compile = False"
    return launcher(*settings, f"Experiment.train_steps = {steps}", gin_file="tabular.gin", **flags)


@pytest.fixture
def train_on(launch):
    return functools.partial(on_table, launch)


@pytest.fixture
def two_steps(trained):
    """Makes a run of two steps on the unedited table."""
    on_table(trained, customers(), 2)


def predictions(split):
    return pd.read_json(Path(controller.Run("run").predict(split, "latest")), lines=True)


def test_the_test_split_keeps_its_rows_when_their_labels_are_corrected(two_steps, train_on):
    before = list(predictions("test").source)
    assert "labels have changed" in train_on(relabelled(customers()), 2, expect=2).err
    train_on(relabelled(customers()), 4)
    assert list(predictions("test").source) == before


@pytest.mark.parametrize("mode", ["train_and_eval", "export"])
@pytest.mark.parametrize("names", [{"age": "years"}, {"age": "income", "income": "age"}], ids=str)
def test_a_renamed_column_keeps_its_weights_or_is_refused_by_name(two_steps, train_on, mode, names):
    message = train_on(customers().rename(columns=names), 4, mode=mode, expect=2).err
    assert f"'age' is now {names['age']!r}" in message


def test_a_rename_that_moves_no_weight_passes(two_steps, train_on):
    before = predictions("test").outputs
    renamed = customers().rename(columns={"age": "age_in_years"})
    train_on(renamed, 2)
    assert list(predictions("test").outputs) == list(before)


def test_more_rows_do_not_extend_a_run_whose_length_is_in_epochs(train_on):
    train_on(customers(), "'2 epochs'")
    grown = pd.concat([customers(), customers(200, 1)])
    assert "has finished" in train_on(grown, "'2 epochs'", expect=2).err
