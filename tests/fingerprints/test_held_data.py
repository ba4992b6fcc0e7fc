"""The files that a generator or a PyDataset reads."""

import glob
import os
from pathlib import Path

import numpy as np
import pytest

from controller.fingerprints import inputs


def listed(folder):
    for name in sorted(os.listdir(folder)):
        yield np.load(os.path.join(folder, name))


def numbered(folder):
    for number in range(3):
        yield np.load(f"{folder}/{number}.npy")


@pytest.mark.parametrize("generate", [listed, numbered])
def test_a_folder_counts_by_its_data_and_not_by_its_name(generate):
    def fingerprint(folder):
        return inputs.of_python(generate(folder)).fingerprint

    Path("data").mkdir()
    for number in range(3):
        np.save(f"data/{number}.npy", [number])
    first = fingerprint("data")
    Path("data").rename("moved")
    Path("moved/notes.txt").write_text("Three examples.")
    assert fingerprint("moved") == first
    np.save("moved/2.npy", [5])
    assert not fingerprint("moved").has_same_examples(first)


@pytest.mark.parametrize("pattern", ["data/*.npy", "data/{}.npy"])
def test_a_pattern_names_its_folder_and_an_output_counts_only_if_it_is_read(pattern):
    def globbed():
        yield from map(np.load, glob.glob(pattern))

    def filled_in():
        yield np.load(pattern.format(2))

    def examples():
        return inputs.of_python(globbed() if "*" in pattern else filled_in()).fingerprint.examples

    Path("data").mkdir()
    for number in range(3):
        np.save(f"data/{number}.npy", [number])
    first = examples()
    np.save("data/2.npy", [5])
    edited = examples()
    np.save("data/predictions.npy", [1])
    assert first != edited and (examples() != edited) == ("*" in pattern)


SPELLINGS = {
    "an f-string": lambda: [f"shard{number}.npy" for number in range(3)],
    "a format": lambda: map("shard{}.npy".format, range(3)),
    "a glob": lambda: glob.glob("sh*.npy"),
    "a folder too": lambda: [f"data/shard{number}.npy" for number in range(3)],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_files_whose_names_are_put_together_count(spelling):
    names = SPELLINGS[spelling]

    def generate():
        yield from map(np.load, names())

    def examples():
        return inputs.of_python(generate()).fingerprint.examples

    folder = Path("data" if "folder" in spelling else ".")
    folder.mkdir(exist_ok=True)
    for number in range(3):
        np.save(folder / f"shard{number}.npy", [number])
    first = examples()
    np.save(folder / "predictions1.npy", [1])
    assert examples() == first
    np.save(folder / "shard2.npy", [5])
    assert examples() != first
