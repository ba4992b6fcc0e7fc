"""Sources that read from a bucket."""

import gzip
from pathlib import Path

import pandas as pd
import pytest
import tensorflow as tf

from controller.data import from_parquet, from_tfrecords
from controller.data.readers import record_index
from tests.data.test_file_sources import everything
from tests.data.test_parquet import whole


def write_records(path, records):
    with tf.io.TFRecordWriter(path) as writer:
        for record in records:
            writer.write(record)


@pytest.mark.parametrize("by_ranges", [False, True])
def test_tfrecords(bucket, monkeypatch, by_ranges):
    if by_ranges:
        monkeypatch.setattr(record_index, "_MAX_BYTES_FETCHED", 0)
    records = [bytes([number % 256]) * (number % 900) for number in range(1000)]
    write_records("a.tfrecord", records[:990])
    write_records("b.tfrecord", records[990:])
    bucket.put("data/2024/a.tfrecord", Path("a.tfrecord").read_bytes())
    bucket.put("data/2025/x/b.tfrecord.gz", gzip.compress(Path("b.tfrecord").read_bytes()))
    bucket.put("data/2025/notes.txt", b"")
    source = from_tfrecords(f"{bucket.url}/data/**/*.tfrecord*")
    assert len(source) == 1000
    assert len(bucket.requests) < 60  # Indexing does not ask for each record.
    index = record_index.RecordIndex.of([f"{bucket.url}/data/2024/a.tfrecord"])
    bucket.requests.clear()
    ids = tf.constant([700, 3, 350, 989]).numpy()
    assert list(index.read(ids)) == [records[each] for each in ids]
    assert bool(bucket.requests) == by_ranges
    if not by_ranges:
        assert everything(source) == records


def test_parquet(bucket):
    for day in (1, 2):
        table = pd.DataFrame({"x": [10 * day, 10 * day + 1]})
        bucket.put(f"table/day={day}/part.parquet", table.to_parquet())
    for path in ("table", "table/*/*.parquet"):
        source = from_parquet(f"{bucket.url}/{path}", "x")
        assert whole(source).tolist() == [10, 11, 20, 21]
