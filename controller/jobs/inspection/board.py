"""Writes the measured steps for TensorBoard: a curve for each figure, and histograms."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from tensorboard.plugins.histogram import summary_v2 as histograms
from tensorboard.plugins.scalar import summary_v2 as scalars

from controller.jobs.inspection import figures
from controller.jobs.inspection.evidence import Evidence
from controller.jobs.measuring.record import StepRecord
from controller.support import files


@contextlib.contextmanager
def writing_to(directory: str) -> Iterator["Board"]:
    """Yields a Board whose events are in `directory` after the block."""
    with files.writable_folder(directory) as folder:
        writer = tf.summary.create_file_writer(folder)
        with contextlib.closing(writer):
            yield Board(writer)


class Board:
    """Writes each step's events. Outputs get no histogram, since one could show an example."""

    def __init__(self, writer: tf.summary.SummaryWriter) -> None:
        self._writer = writer

    def add(self, record: StepRecord, evidence: Evidence) -> None:
        """Writes the step of `record`, which `evidence` has taken in."""
        summaries = []
        for layer in record.layers:
            of_step = evidence.layers[layer.path].by_step[record.step]
            for name, value in dataclasses.asdict(of_step).items():
                if not math.isnan(value):
                    summaries.append(scalars.scalar_pb(f"{name}/{layer.path}", value))
            for key in figures.measured_keys(layer, record):
                for name, values in _arrays_of(key, record).items():
                    finite = values[np.isfinite(values)]
                    summaries.append(histograms.histogram_pb(f"{name}/{key}", finite))
        serialized = [summary.SerializeToString() for summary in summaries]
        with self._writer.as_default(), tf.summary.record_if(True):
            tf.summary.experimental.write_raw_pb(serialized, step=record.step)


def _arrays_of(key: str, record: StepRecord) -> dict[str, np.ndarray]:
    arrays = {"weights": record.before[key]}
    if key in record.gradients:
        arrays["gradients"] = record.gradients[key]
        arrays["updates"] = record.update(key)
    return arrays
