"""Writes a model's outputs for a split: one row an example, in order."""

import functools
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from controller.cluster import devices
from controller.data import source as sources
from controller.engine.evaluation.device_pool import DevicePool
from controller.engine.evaluation.eval_progress import EvalProgress
from controller.engine.evaluation.predictor import Predictor
from controller.engine.inputs import bad_input, read_errors
from controller.engine.inputs.reader import PassReader
from controller.engine.model.builder import Builder
from controller.engine.model.loader import ScoredModel
from controller.engine.step import merging
from controller.errors import ConfigError
from controller.jobs import destination, tables
from controller.solver import steps
from controller.support.layout import Name

_log = logging.getLogger("epicycle")


def predict(scored: ScoredModel, split: str, directory: str, output: str | None) -> str:
    """Returns the file's path."""
    devices.announce(scored.built.builder.devices)
    with scored.built.building():
        batches = scored.built.builder.one_pass(split, scored.built.builder.inputs(split))
        if batches.is_endless:
            raise ConfigError(f"The {split!r} data set never ends. Predict one with no repeat().")
        if batches.is_shuffled:
            _log.warning("The %r pipeline shuffles, so the rows are in that order.", split)
        is_plain = batches.source is not None and not sources.is_mapped(batches.source)
        if split == "train" and not is_plain:
            _log.warning(
                "These are the examples as training gets them, with any augmentation. For plain "
                "ones, have build_inputs return them under another split's name."
            )
        scored.built.task.build_metrics(training=False)  # A Task's own step may update them.
        predictor = Predictor(
            scored.built.task, scored.model, batches.spec, scored.built.reader.spec
        )
    stem = os.path.join(directory, Name.PREDICTIONS, f"{destination.name_for(split)}-{scored.name}")
    varying = _varying("", predictor.function.structured_outputs)
    with (
        destination.suggesting_output(output),
        read_errors.explained(split),
        predictor.rollback.undoing(),
    ):
        rows = _rows(predictor, batches, scored)
        if output:
            tables.write(output, rows, varying)
        path = output or tables.write_named_by_content(stem, rows, varying)
    _log.info("The predictions of %s for %s are in %s.", scored.title, split, path)
    return path


def _rows(predictor: Predictor, batches: PassReader, scored: ScoredModel) -> Iterator[tables.Rows]:
    progress, first = EvalProgress(batches.split, doing="Predicting", has_limit=False), 0
    progress.start(batches.num_batches)
    for number, (batch, result) in enumerate(
        _results(predictor.function, batches, scored.built.builder)
    ):
        try:
            found = result()
        except tf.errors.OpError:
            suspect = batches.suspect(number, batch)
            bad_input.explain(predictor.function, suspect, scored.model, batches.sample)
            raise
        count = int(steps.count_examples(batch))
        columns: dict[str, Any] = {"index": range(first, first + count)}
        if (source := batches.source) is not None and sources.has_locations(source):
            columns["source"] = [sources.describe(source, index) for index in columns["index"]]
        for name in ("outputs", "loss"):
            columns |= {name: _by_example(found[name], count)} if name in found else {}
        yield _transposed(columns)
        first += count
        progress.reach(number + 1)


def _results(function: Any, batches: PassReader, builder: Builder) -> Iterator[tuple[Any, Any]]:
    """Yields each batch, and a function that gives its result."""
    if len(builder.devices) > 1:
        whole_variable = builder.replicas.whole_variable
        if not (why_not := merging.why_unmergeable(function, whole_variable)):
            lanes = DevicePool(function, builder.devices, whole_variable)
            return ((batch, future.result) for batch, future in lanes.map(batches))
        _log.info("One device predicts, since %s.", why_not)
    return ((batch, functools.partial(function, batch)) for batch in batches)


def _by_example(outputs: Any, count: int) -> list[Any]:
    """Plain Python values. Several outputs that have no names are known by their places."""
    if tf.nest.is_nested(outputs):
        return _transposed({key: _by_example(each, count) for key, each in _named(outputs).items()})
    if isinstance(outputs, tf.SparseTensor):
        outputs = tf.sparse.to_dense(outputs)
    values = outputs.to_list() if isinstance(outputs, tf.RaggedTensor) else outputs.numpy()
    values = values if isinstance(values, list) else values.tolist()
    if outputs.dtype == tf.string:
        values = tf.nest.map_structure(lambda text: text.decode(errors="backslashreplace"), values)
    if not outputs.shape.rank:
        return [values] * count
    if len(values) != count:
        raise ConfigError(
            f"An output has shape {outputs.shape} for a batch of {count} examples. To predict, "
            "each needs a row for each example."
        )
    return values


def _varying(name: str, outputs: Any) -> list[str]:
    if not tf.nest.is_nested(outputs):
        return [] if outputs.shape[1:].is_fully_defined() else [name]
    parts = _named(outputs).items()
    return [n for key, each in parts for n in _varying(f"{name}/{key}" if name else key, each)]


def _named(nest: Any) -> dict[str, Any]:
    items = nest.items() if isinstance(nest, Mapping) else enumerate(nest)
    return {str(key): each for key, each in items if each is not None}


def _transposed(columns: Mapping[str, Any]) -> tables.Rows:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
