"""A table gives the clean file's result however it was saved, or is refused with the remedy."""

import csv
import gzip
import io
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

import controller
from tasks.tabular import Table


def houses():
    draws = np.random.RandomState(0)
    return pd.DataFrame(
        {
            "size": draws.uniform(-9, 9, 24).round(2),
            "price": draws.randint(900, 900_000, 24).astype(float),
            "town": draws.choice(["Zürich", "Genève, GE", "#1", "'s Bosch", "Lions'"], 24),
            "zip": draws.choice(["01234", "10001"], 24),
            "sold": ["yes", "no"] * 12,
        }
    ).assign(price=lambda table: table["price"].mask(table.index == 5))


HOUSES = houses()


def saved(table=HOUSES, **options):
    return table.to_csv(**{"index": False, **options})


def shown(name, show, **options):
    return saved(HOUSES.assign(**{name: HOUSES[name].map(show, na_action="ignore")}), **options)


CLEAN = saved()
HEADER, BODY = CLEAN.split("\n", 1)
LINES = BODY.splitlines(keepends=True)
GERMAN = str.maketrans(",.", ".,")


def write(content, name):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(content, target="sold", name="a.csv", **settings):
    table = Table(write(content, name), target, **settings)
    assert table.features and table.labels.size
    return table


def column(cells, targets=("yes", "no"), separator=","):
    lines = [f"{cell}{separator}{targets[n % len(targets)]}\n" for n, cell in enumerate(cells)]
    return f"a{separator}sold\n" + "".join(lines)


def assert_is_clean(table):
    assert table.class_names == ["no", "yes"]
    assert list(table.labels) == [1, 0] * 12
    assert list(table.features) == ["price", "size", "town", "zip"]
    for name, values in table.features.items():
        np.testing.assert_array_equal(values, HOUSES[name].to_numpy())


FORMS = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "parquet": HOUSES.to_parquet(),
    "parquet with an index": HOUSES.set_axis(list(range(99, 3, -4))).to_parquet(index=True),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n") + ",,,,\n",
    "spaces around quotes": saved(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "tabs": saved(sep="\t"),
    "bars": saved(sep="|"),
    "title": "Houses, by town, 2024\n\n" + saved(sep=";"),
    "title that is the target": "sold\n" + CLEAN,
    "padded title": "Houses,,,,\n,,,,\n" + CLEAN,
    "note that names the target": "Target,sold\n" + CLEAN,
    "header in a comment": f"# columns: {HEADER}\n{CLEAN}",
    "comments": f'# Sizes in "\n# a, b\n{HEADER}\n{LINES[0]}# More\n' + "".join(LINES[1:]),
    "sep=": "sep=;\n" + saved(sep=";"),
    "header in capitals": CLEAN.replace("sold", "SOLD"),
    "pandas' index": saved(index=True),
    "R's row names": f"{HEADER}\n{saved(index=True, header=False)}",
    "trailing comma on rows": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "trailing comma on the header": f"{HEADER},\n{BODY}",
    "joined files": "".join(f"\ufeff{HEADER}\n" + "".join(LINES[n : n + 12]) for n in (0, 12)),
    "totals": CLEAN + "12.5,9000,Total,,\n",
    "footer": saved(HOUSES.iloc[:, ::-1]) + "\nSource: the land registry\n",
    "None": saved(na_rep="None"),
    "a spreadsheet's error": saved(na_rep="#DIV/0!"),
    "decimal comma": saved(sep=";", decimal=","),
    "quoted decimal comma": saved(decimal=","),
    "thousands": shown("price", "{:,.0f}".format),
    "thousands by points": shown(
        "price", lambda n: f"{n:,.0f}".translate(GERMAN), sep=";", decimal=","
    ),
    "thousands by spaces": shown("price", lambda n: f"{n:,.0f} €".replace(",", "\u202f")),
    "dollars": shown("size", lambda n: f"${n}" if n > 0 else f"(${-n})"),
    "minus signs": shown("size", lambda n: str(n).replace("-", "\u2212")),
    "trailing minus": shown("size", lambda n: f"{n}" if n > 0 else f"{-n}-"),
    "percentages": shown("size", "{}%".format),
    "other spaces and accents": CLEAN.replace(", GE", ",\u00a0GE", 1).replace("ü", "u\u0308", 1),
    "letter cases": CLEAN.replace("yes", "Yes", 2).replace(",no", ",NO", 3),
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_each_form_gives_the_clean_table(content):
    assert_is_clean(read(content))


SETTLED = {
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "utf-16 unmarked": (CLEAN.encode("utf-16-le"), {"encoding": "utf-16-le"}),
    "no header": (BODY, {"column_names": list(HOUSES)}),
    "spaces": (saved(sep=" "), {"separator": " "}),
}


@pytest.mark.parametrize(("content", "settings"), SETTLED.values(), ids=SETTLED)
def test_a_refusal_names_the_setting_that_settles_it(content, settings):
    with pytest.raises(controller.ConfigError, match=f"Table.{min(settings)}"):
        read(content)
    assert_is_clean(read(content, **settings))


@pytest.mark.parametrize(
    ("content", "target"),
    [
        (BODY, "yes"),
        (BODY, "no"),
        (BODY.replace(HOUSES["town"][0], "Chur", 1), "yes"),
        (saved(HOUSES[["zip", "sold"]].replace({"01234": "A", "10001": "B"}), header=False), "yes"),
        ("".join(f"{n}.5,{n % 2}\n" for n in range(20)), "0"),
        ("".join([*LINES[:9], HEADER, "\n", *LINES[9:]]), "sold"),
    ],
    ids=["first row", "second row", "rare value", "only text", "only numbers", "sorted"],
)
def test_a_row_of_data_is_never_taken_for_the_header(content, target):
    with pytest.raises(controller.ConfigError, match=r"no header.*Table\.column_names"):
        read(content, target)


def test_numbered_columns_beside_a_named_one_are_a_header():
    table = pd.DataFrame(np.arange(48).reshape(12, 4) % 3).assign(sold=["yes", "no"] * 6)
    assert len(read(saved(table)).labels) == 12
    with pytest.raises(controller.ConfigError, match="no header"):
        read("0,1,2,3,yes\n" + saved(table, header=False), "yes")


def test_a_header_is_no_data_if_its_names_are_a_setting_too():
    assert_is_clean(read(CLEAN, column_names=list(HOUSES)))


def test_a_column_may_be_named_as_parquet_begins():
    assert "PAR1" in read(CLEAN.replace("size", "PAR1")).features


def test_a_header_may_look_somewhat_like_data():
    assert len(read("a,y\n" + "p,y\nq,n\n" * 6, "y").labels) == 12
    assert (
        len(read(",a,y\n" + "".join(f"{n},p,{'yn'[n % 2]}\n" for n in range(12)), "y").labels) == 12
    )
    numbers = pd.DataFrame(np.arange(36).reshape(12, 3) + 0.5)
    assert list(read(saved(numbers), "2").labels) == list(numbers[2])
    years = saved(numbers.set_axis([2021, 2022, 2023], axis="columns"))
    with pytest.raises(controller.ConfigError, match=r"Table\.header_row = 1"):
        read(years, "2023")
    assert list(read(years, "2023", header_row=1).labels) == list(numbers[2])


@pytest.mark.parametrize(
    ("cell", "separator", "point", "comma"),
    [("1.200", ";", 1.2, 1200), ("1,200", ";", 1200, 1.2), ("1,200", "\t", 1200, 1.2)],
)
def test_a_number_that_depends_on_the_decimal_mark_needs_it(cell, separator, point, comma):
    text = column(["950", cell] * 6, separator=separator)
    with pytest.raises(controller.ConfigError, match=rf"Row 3 .* '{cell}' .*Table\.decimal"):
        read(text)
    assert read(text, decimal=".").features["a"][1] == point
    assert read(text, decimal=",").features["a"][1] == comma


@pytest.mark.parametrize("separator", ",\t|")
def test_three_decimals_are_decimals_without_semicolons(separator):
    assert read(column(["950", "1.200"] * 6, separator=separator)).features["a"][1] == 1.2


@pytest.mark.parametrize(
    "cells",
    [
        ['"' * (n in (3, 15)) + f"tv {n}" for n in range(20)],
        ["tv"] * 19 + ['"tv'],
        ['5" tv', '"Big" tv', "tv"] * 4,
        ["13.01.2024", "14.01.2024"] * 6,
        ["10.0.0.1", "192.168.1.20"] * 6,
        ["1.2.0", "1.10.3"] * 6,
        ["+49 170 1234567", "555 123 4567"] * 6,
        ["None", "Mild"] * 6,
        ["01234", "K1A 0B1", "10001"] * 4,
        ["x" * 200_000] + ["y"] * 11,
    ],
    ids=[
        "two quotes",
        "last quote",
        "inches",
        "dates",
        "IP",
        "versions",
        "phones",
        "None",
        "postcodes",
        "long",
    ],
)
def test_text_stays_as_it_is(cells):
    assert list(read(column(cells)).features["a"]) == cells


def test_a_stray_quote_leaves_the_other_quotes_working():
    found = read(column(['"tv', '"a, b"', '"two\nlines"', '"say ""a"""'] * 3)).features["a"]
    assert list(found) == ['"tv', "a, b", "two\nlines", 'say "a"'] * 3


def test_quotes_around_whole_rows_need_the_setting():
    cells = ["tv"] * 12 + ['"tv', "tv", 'tv 5"']
    with pytest.raises(controller.ConfigError, match=r"Row 14 .*Table\.quote"):
        read(column(cells))
    assert list(read(column(cells), quote="").features["a"]) == cells
    assert len(read(column(cells), quote='"').labels) == 13


@pytest.mark.parametrize(
    "rows",
    [
        '"tv,Bern,yes\ntv,Bern,no\n5","Genève, GE",yes\n',
        '"tv,Bern,yes\ntv,Bern,no\ntv,Bern",yes\n',
        '"tv,Bern,yes\ntv,Bern,no\n5",Bern,yes\n"two\nlines",Bern,no\n',
    ],
    ids=["beside a quoted cell", "in two columns", "beside a cell of two lines"],
)
def test_stray_quotes_never_swallow_rows_silently(rows):
    with pytest.raises(controller.ConfigError, match=r"Row 14 .*Table\.quote"):
        read("a,b,sold\n" + "tv,Bern,yes\ntv,Chur,no\n" * 6 + rows)


def test_lines_of_prose_are_no_rows():
    cells = ["Well, no\nThanks", "It cost 1,200\nSad", "Two\nlines", "Fine"] * 4
    text = column((f'"{cell}"' for cell in cells), targets="01")
    assert list(read(text).features["a"]) == cells


@pytest.mark.parametrize(
    "options",
    [{"doublequote": False, "escapechar": "\\"}, {"quotechar": "'"}, {"sep": "\t"}, {"sep": ";"}],
    ids=str,
)
def test_duckdb_finds_the_dialect(options):
    table = pd.DataFrame({"a": ['a "b", c, d', "e|f|g|h"] * 6, "sold": ["yes", "no"] * 6})
    text = saved(table, quoting=csv.QUOTE_ALL, **options)
    assert list(read(text).features["a"]) == list(table["a"])


@pytest.mark.parametrize("separator", [None, ","])
def test_backslashes_escape_wherever_they_first_appear(separator):
    cells = ["tv"] * 300 + ['say "a", b', "C:\\dir\\"]
    table = pd.DataFrame({"a": cells, "sold": ["yes", "no"] * 151})
    text = saved(table, quoting=csv.QUOTE_ALL, doublequote=False, escapechar="\\")
    assert list(read(text, separator=separator).features["a"]) == cells


def test_a_sep_line_settles_the_separator():
    table = read("sep=;\nsize, net;sold\n" + "1,5;yes\n2,5;no\n" * 6)
    assert list(table.features["size, net"]) == [1.5, 2.5] * 6


def test_leading_zeros_make_text_unless_the_column_is_listed():
    assert read(column(range(16), ("01", "1", "001", "02"))).class_names == ["001", "01", "02", "1"]
    assert list(read(column(["01", "12"] * 6), number_columns=["a"]).features["a"]) == [1, 12] * 6
    assert list(read(column(range(12), ("07", "30")), kind="regression").labels) == [7, 30] * 6


def test_none_is_missing_among_numbers_and_needs_a_setting_among_words():
    assert list(read(column(range(20), ("None", "2.5"))).labels) == [2.5] * 10
    text = column(range(18), ("None", "Mild", "Bad"))
    with pytest.raises(controller.ConfigError, match=r"Row 2 .*missing_values.*string_columns"):
        read(text)
    assert read(text, missing_values="None").class_names == ["Bad", "Mild"]
    assert read(text, string_columns="sold").class_names == ["Bad", "Mild", "None"]


@pytest.mark.parametrize("gap", ["\\N", "<NA>", "#VALUE!", "-"])
def test_a_mark_of_a_missing_target_is_no_class(gap):
    assert read(column(range(18), ("yes", "no", gap))).class_names == ["no", "yes"]


def test_minus_is_a_class_beside_plus():
    assert read(column(range(18), "+-o")).class_names == ["+", "-", "o"]


def test_single_letters_in_two_cases_are_one_class_only_as_answers():
    assert read(column(range(12), "YYyNNn")).class_names == ["N", "Y"]
    with pytest.raises(controller.ConfigError, match=r"Table\.string_columns"):
        read(column(range(12), "aAbc"))
    assert read(column(range(12), "aAbc"), string_columns="sold").class_names == list("Aabc")


REFUSED = {
    "Row 4 of a.csv has '3.5kg' in 'a'": column(["1", "2", "3.5kg"] * 4),
    "Row 4 of a.csv has '1,5' in 'a'": column(["1.5", "2.5", '"1,5"'] * 4),
    "has '0.05' in 'a', but row 2 has '5%'": column(["5%", "0", "0.05"] * 4),
    "one unit": column(["$5", "€5"] * 6),
    "one of 'size', 'price', 'town', 'zip', 'gone'": "Title\n" + CLEAN.replace("sold", "gone"),
    "two columns named 'size'": CLEAN.replace("town", "size"),
    "Row 26 of a.csv has 6 cells": CLEAN + "1,2,3,4,5,6\n",
    "is empty": "",
    "no rows below a header": HEADER,
    "damaged gzip": FORMS["gzip"][:-20],
    "as Parquet": FORMS["parquet"][:-20],
    "'lists' of a.csv holds list": HOUSES.assign(lists=[[1]] * 24).to_parquet(),
    "Excel workbook": b"PK\x03\x04",
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_bad_file_is_refused_with_the_cause(words):
    with pytest.raises(controller.ConfigError, match=words):
        read(REFUSED[words])


def test_a_path_is_no_pattern_and_no_sql(monkeypatch):
    Path("[t]").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("[t]").resolve()))
    write(column(range(12)), "a1.csv")
    assert_is_clean(read(CLEAN, name="a[1]*'); --.csv"))
    with pytest.raises(controller.ConfigError, match="No such file"):
        Table("a*.csv", "sold").source("train")


def test_duckdb_may_fetch_no_extension(monkeypatch):
    connect = duckdb.connect
    found = []

    def watched(**arguments):
        database = connect(**arguments)
        for name in ("autoinstall_known_extensions", "autoload_known_extensions"):
            found.extend(database.execute("SELECT current_setting(?)", [name]).fetchone())
        return database

    monkeypatch.setattr(duckdb, "connect", watched)
    read(CLEAN)
    assert found == [False, False]


@pytest.fixture
def predicted(monkeypatch):
    """Returns a function that gives the features and labels which a table reads from a file."""

    def parse(table, content):
        with monkeypatch.context() as patch:
            patch.setattr(table, "_source", lambda features, labels, **_: (features, labels))
            return table.source(write(content, "new.csv"))

    return parse


@pytest.mark.parametrize(
    "form",
    ["gzip", "parquet", "title", "R's row names", "thousands by points", "letter cases"],
)
def test_a_file_to_predict_goes_through_the_same_reader(predicted, form, caplog):
    features, labels = predicted(read(CLEAN), FORMS[form])
    pd.testing.assert_frame_equal(pd.DataFrame(features), HOUSES[list(features)], check_dtype=False)
    assert list(labels) == [1, 0] * 12
    assert "unknown" not in caplog.text


def test_a_file_to_predict_has_the_training_tables_kinds(predicted):
    text = "SIZE,PRICE,TOWN,ZIP\n01,,ZÜRICH,10001\n02,None,Zürich,1234\n"
    features, labels = predicted(read(CLEAN), text)
    assert list(features["size"]) == [1, 2] and np.isnan(features["price"]).all()
    assert list(features["town"]) == ["Zürich"] * 2
    assert list(features["zip"]) == ["10001", "01234"]
    assert labels is None
    with pytest.raises(controller.ConfigError, match="'big' in 'size'"):
        predicted(read(CLEAN), text.replace("02", "big"))
    with pytest.raises(controller.ConfigError, match="same unit"):
        predicted(read(FORMS["percentages"]), CLEAN)


def test_a_file_to_predict_takes_the_decimal_mark_of_a_table_like_it(predicted):
    text = "size;price;town;zip\n1;1.200;Zürich;10001\n"
    assert predicted(read(FORMS["decimal comma"]), text)[0]["price"] == [1200]
    with pytest.raises(controller.ConfigError, match=r"Table\.decimal"):
        predicted(read(CLEAN), text)
    typed = pd.read_csv(io.StringIO(text.replace("200", "234")), sep=";").to_parquet()
    assert predicted(read(FORMS["decimal comma"], decimal=","), typed)[0]["price"] == [1.234]


@pytest.mark.parametrize("header", [True, False])
def test_a_file_to_predict_needs_no_header_if_training_has_none(predicted, header):
    table = read(BODY, column_names=list(HOUSES))
    features, _ = predicted(table, saved(HOUSES.drop(columns="sold"), header=header))
    assert list(features["size"]) == list(HOUSES["size"])


def test_a_column_of_unknown_categories_is_named(predicted, caplog):
    predicted(read(CLEAN), saved(HOUSES.assign(town="ZH")))
    assert "Every value of 'town' in new.csv is unknown" in caplog.text
    assert "'zip' in new.csv" not in caplog.text


def test_a_file_to_predict_loses_no_rows_above_its_header(predicted):
    with pytest.raises(controller.ConfigError, match=r"Row 1 .* in row 10\. Move the header"):
        predicted(read(CLEAN), "".join([*LINES[:9], HEADER, "\n", *LINES[9:]]))
