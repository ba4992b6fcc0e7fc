"""Writes a LiteRT file whose weights and activations are 8-bit integers.

Its inputs and outputs keep their types, and an op that LiteRT has only for floats stays in floats.
A model with a loop, such as an RNN, gets 8-bit weights and no calibration.
"""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from controller.compat import graphs
from controller.engine.inputs import kinds
from controller.engine.model.built_model import BuiltModel
from controller.engine.model.loader import ScoredModel
from controller.jobs.export.converters import litert
from controller.jobs.export.converters.flat_function import FlatFunction
from controller.jobs.export.runtime import Runtime
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.solver import steps
from controller.types import Nest

CALIBRATION_EXAMPLES = 256

_LOOPS = {"While", "StatelessWhile"}


def write(scored: ScoredModel, path: str) -> Runtime:
    """Converts the model, with the ranges that its activations have on training examples."""
    batches = list(_training_features(scored.built))

    def configure(converter: tf.lite.TFLiteConverter, flat: FlatFunction) -> None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if graphs.ops_in(flat.concrete) & _LOOPS:
            return  # Calibrating a loop crashes the process, so LiteRT finds the ranges as it runs.
        feeds = [dict(feed) for features in batches for feed in flat.feeds(features)]
        converter.representative_dataset = lambda: iter(feeds)

    return litert.write_configured(scored, path, configure)


def _training_features(built: BuiltModel) -> Iterator[Nest]:
    """Yields the features of about `CALIBRATION_EXAMPLES` training examples, in batches."""
    builder = built.builder
    inputs = builder.inputs(TRAIN_SPLIT)
    if inputs.source is not None:  # Its first examples may all be of one class.
        order = np.random.default_rng(0).permutation(len(inputs.source))
        inputs = kinds.as_input(inputs.source.subset(order)) or inputs
    reader = builder.one_pass(TRAIN_SPLIT, inputs)
    count = 0
    for batch in reader:
        yield batch[0]
        count += int(steps.count_examples(batch))
        if count >= CALIBRATION_EXAMPLES:
            return
