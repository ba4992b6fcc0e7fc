"""Which files `from_tfrecords` reads, as people name, compress and lose them."""

import glob
import os
import shutil
from pathlib import Path

import pytest
import tensorflow as tf

from controller import ConfigError
from controller.data import from_tfrecords
from controller.data import source as sources
from tests.data.batches import whole


def write(*names, compression=None):
    """Returns the records that it writes, two to a file."""
    records = []
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        records += [f"{name} {number}".encode() for number in range(2)]
        with tf.io.TFRecordWriter(name, compression) as writer:
            for record in records[-2:]:
                writer.write(record)
    return records


def read(paths):
    return whole(from_tfrecords(paths)).tolist()


def test_a_folder_gives_records_of_any_name_and_tells_of_the_rest(caplog):
    records = write("d/a.tfrec", "d/b.bin", "d/c-00000-of-00001")
    records += write("d/d.tfrecord.gz", "d/e", compression="GZIP")
    records += write("d/f.z", compression="ZLIB")
    write("d/events.out.tfevents.1", "d/more/x.tfrecord", "d/.hidden.tfrecord")
    for name in ("records.json", "LICENSE", "_SUCCESS"):
        Path("d", name).write_text("{}")
    assert read("d") == records
    assert "4 others (LICENSE, events.out.tfevents.1, more, records.json)" in caplog.text


def test_patterns_take_real_names_literally(monkeypatch):
    Path("set [1]").mkdir()
    monkeypatch.chdir("set [1]")
    records = write("a/0.tfrecord", "a/[x].tfrecord", "b/c/1.tfrecord")
    assert read("a/*") == records[:4]
    assert read("**/*.tfrecord") == read(["a", Path("b/c/?.tfrecord")]) == records
    assert read("a/[x].tfrecord") == records[2:4]
    with pytest.raises(ConfigError, match=r"no TFRecord files in .*a/\*\.gz"):
        read(["a", "a/*.gz"])


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_a_compressed_file_is_followed_through_edits_and_damage(compression):
    path = Path("a.tfrecord")
    records = write(path.name, compression=compression)
    assert sources.describe(from_tfrecords(path), 1) == f"record 1 of {path.absolute()}"
    shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "epicycle/copies"))
    assert read(path) == records
    records = write("longer.tfrecord", compression=compression)
    os.replace("longer.tfrecord", path)
    assert read(path) == records
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(ConfigError, match=r"Cannot decompress .*a\.tfrecord"):
        read(path)


def test_a_record_whose_length_looks_like_gzip():
    with tf.io.TFRecordWriter("a.tfrecord") as writer:
        writer.write(bytes(0x8B1F))
    assert read("a.tfrecord") == [bytes(0x8B1F)]


@pytest.mark.parametrize("lost", [0, 1, 2])
@pytest.mark.parametrize("paths", ["d", "d/train-*-00003"])
def test_a_missing_shard_is_refused(lost, paths):
    names = [f"d/train-0000{number}-of-00003" for number in range(3)]
    write(*names)
    os.rename(names[lost], f"{names[lost]}.idx")
    with pytest.raises(ConfigError, match=f"{names[lost]} is missing"):
        read(paths)


def test_shards_may_be_chosen_spread_over_folders_or_counted_from_one(caplog):
    records = write("a/x-1-of-3", "a/x-2-of-3", "b/x-3-of-3")
    assert read("*/x-*") == read(["a", "b"]) == records
    os.rename("b/x-3-of-3", "a/x-3-of-3")
    assert read("a/x-[13]*") == read(["a/x-1-of-3", "a/x-3-of-3"]) == records[:2] + records[4:]
    assert not caplog.text
    os.remove("a/x-2-of-3")
    with pytest.raises(ConfigError, match="a/x-2-of-3 is missing"):
        read(glob.glob("a/*"))
    assert read("a/x-1-of-3") == records[:2]
    os.remove("a/x-3-of-3")
    with pytest.raises(ConfigError, match="is missing"):
        read(glob.glob("a/*"))


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (("d/mnist-train.tfrecord", "d/mnist-test.tfrecord"), "several splits"),
        (("d/a.tfrecord", "d/a.tfrecord.gz"), "read twice"),
        (("d/x-0-of-1", "d/x-0-of-2", "d/x-1-of-2"), "two sets with one name"),
    ],
)
def test_a_folder_that_would_give_the_wrong_examples_is_refused(names, words):
    write(*names)
    with pytest.raises(ConfigError, match=words):
        read("d")


def test_checksums_archives_and_empty_files_are_told_of(caplog):
    records = write("d/a.tfrecord")
    for name in ("a.tfrecord.md5", "tfrecords.tar.gz"):
        Path("d", name).write_text("no record at all")
    Path("d/b.tfrecord").touch()
    assert read("d") == records
    assert "a.tfrecord.md5, tfrecords.tar.gz" in caplog.text and "b.tfrecord" in caplog.text
    with pytest.raises(ConfigError, match="no records in"):
        read("d/b.tfrecord")
