"""Writes a LiteRT file whose weights and activations are 8-bit integers.

Its inputs and outputs keep their types, and an op that LiteRT has only for floats stays in floats.
Where calibrated activations cannot be had, or cost too much of the score, only the weights are
stored as integers. LiteRT then quantises the input of each product as it runs.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from controller.compat import graphs
from controller.engine.inputs import kinds
from controller.engine.model.built_model import BuiltModel
from controller.engine.model.loader import ScoredModel
from controller.jobs.export.converters import litert
from controller.jobs.export.converters.flat_function import FlatFunction, Flattener
from controller.jobs.export.runtime import Runtime
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.solver import steps
from controller.types import Nest

CALIBRATION_EXAMPLES = 256

_LOOPS = {"While", "StatelessWhile"}


def write(scored: ScoredModel, path: str) -> Runtime:
    """Converts the model, with the ranges that its activations have on training examples."""
    flattener = Flattener(scored, litert.NAME)
    if _has_loop(flattener):  # Calibrating one crashes the process.
        return _write_weights_only(flattener, path)
    batches = list(_training_features(scored.built))

    def configure(converter: tf.lite.TFLiteConverter, flat: FlatFunction) -> None:
        _quantise_weights(converter, flat)
        feeds = [dict(feed) for features in batches for feed in flat.feeds(features)]
        converter.representative_dataset = lambda: iter(feeds)

    loaded = litert.write_configured(flattener, path, configure)
    return dataclasses.replace(loaded, quantised="weights and activations")


def write_instead(scored: ScoredModel, path: str) -> Runtime:
    """Quantises only the weights. That suits masked attention, whose scores no one range fits."""
    return _write_weights_only(Flattener(scored, litert.NAME), path)


def _write_weights_only(flattener: Flattener, path: str) -> Runtime:
    loaded = litert.write_configured(flattener, path, _quantise_weights)
    return dataclasses.replace(loaded, quantised="weights")


def _quantise_weights(converter: tf.lite.TFLiteConverter, _flat: FlatFunction) -> None:
    converter.optimizations = [tf.lite.Optimize.DEFAULT]


def _has_loop(flattener: Flattener) -> bool:
    flat = flattener.trace(flattener.widest, flattener.model_call.fixed_batch_size)
    return bool(graphs.ops_in(flat.concrete) & _LOOPS)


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
