"""Writes a model's outputs for a split: one row an example, in order."""

import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from controller.cluster import devices
from controller.data import source as sources
from controller.engine.evaluation.device_pool import DevicePool
from controller.engine.evaluation.eval_progress import EvalProgress
from controller.engine.evaluation.predictor import Predictor
from controller.engine.inputs import bad_input, read_errors
from controller.engine.inputs.reader import PassReader
from controller.engine.model import computations
from controller.engine.model.builder import Builder
from controller.engine.model.loader import ScoredModel
from controller.engine.step import merging
from controller.errors import ConfigError
from controller.jobs import destination, tables
from controller.solver import steps
from controller.support.layout import Name
from controller.task import Task, overrides
from controller.types import Batch, ConcreteFunction, Json, Nest

_log = logging.getLogger("epicycle")


def predict(scored: ScoredModel, split: str, directory: str, output: str | None) -> str:
    """Writes the predictions to `output`, or else into the run's `directory`. Returns the path."""
    built = scored.built
    devices.announce(built.builder.devices)
    stem = os.path.join(directory, Name.PREDICTIONS, f"{destination.name_for(split)}-{scored.name}")
    outputs = outputs_apart(built.task, scored, split)
    if outputs is None:
        path = _write_by_batch(scored, split, stem, output)
    else:
        with built.building():
            built.builder.inputs(split)  # Only inputs that have been built have a fingerprint.
        _tell_of_changed_data(scored, split)
        path = _write_outputs(outputs, stem, output)
    _log.info("The predictions of %s for %s are in %s.", scored.title, split, path)
    return path


@functools.singledispatch
def outputs_apart(task: Task, scored: ScoredModel, split: str) -> Nest | None:
    """Returns a whole split's outputs, for a kind of Task that registers its own way to them.

    None has the model called on the split's batches.
    """
    return None


def _write_outputs(outputs: Nest, stem: str, output: str | None) -> str:
    """Writes a row for each example of arrays that are already computed."""
    tensors = tf.nest.map_structure(_as_tensor, _with_lists_as_arrays(outputs))
    tensors = steps.for_serving(tensors)
    count = int(steps.count_examples(tensors))
    rows = _transposed({"index": range(count), "outputs": _by_example(tensors, count)})
    return _write(iter([rows]), _varying_columns("", {"outputs": tensors}), stem, output)


def _with_lists_as_arrays(outputs: Nest) -> Nest:
    """Returns a list of labels or numbers as one array, where a nest would be a column for each."""
    is_flat_list = isinstance(outputs, list) and all(map(np.isscalar, outputs))
    return np.asarray(outputs) if is_flat_list else outputs


def _as_tensor(leaf: Nest) -> Nest:
    return leaf if leaf is None or tf.is_tensor(leaf) else tf.constant(leaf)


def _write(rows: Iterator[tables.Rows], varying: list[str], stem: str, output: str | None) -> str:
    with destination.suggesting_output(output):
        if not output:
            return tables.write_named_by_content(stem, rows, varying)
        tables.write(output, rows, varying)
    return output


def _write_by_batch(scored: ScoredModel, split: str, stem: str, output: str | None) -> str:
    built = scored.built
    with built.building():
        batches = built.builder.one_pass(split, built.builder.inputs(split))
        _check_inputs(split, batches)
        built.task.build_metrics(training=False)  # A Task's own step may update them.
        predictor = built.predictor(batches)
    _tell_of_changed_data(scored, split)
    varying = _varying_columns("", _written_specs(built.task, predictor))
    with read_errors.explained(split), predictor.rollback.undoing():
        return _write(_rows(predictor, batches, scored), varying, stem, output)


def _as_written(task: Task, result: Mapping[str, Nest]) -> dict[str, Nest]:
    """Returns a batch's result, with the Task's predictions in the place of the model's outputs."""
    if not overrides(task, "build_predictions"):
        return dict(result)
    predictions = task.build_predictions(result["outputs"])
    return {**result, "outputs": steps.for_serving(predictions)}


def _written_specs(task: Task, predictor: Predictor) -> Nest:
    """Returns a nest that has the shapes of what `_as_written` gives for any batch."""
    result = predictor.function.structured_outputs
    if not overrides(task, "build_predictions"):
        return result
    specs = tf.nest.map_structure(_spec_of, result)
    written = tf.function(lambda result: _as_written(task, result))
    return written.get_concrete_function(specs).structured_outputs


def _spec_of(leaf: Nest) -> tf.TypeSpec | None:
    """Returns the spec of a traced output. An eager predictor's outputs are specs already."""
    return leaf if leaf is None or isinstance(leaf, tf.TypeSpec) else tf.type_spec_from_value(leaf)


def _tell_of_changed_data(scored: ScoredModel, split: str) -> None:
    """Says if the split has changed, or else the training data, which is prepared as it is."""
    data = scored.built.builder.data
    platform = computations.describe_platform(scored.built.parts())
    changes = (data.describe_change(name, platform) for name in (split, scored.built.split))
    if change := next(filter(None, changes), None):
        _log.info("%s The predictions are for the data as it is now.", change)


def _check_inputs(split: str, batches: PassReader) -> None:
    """Refuses endless data, and warns if the rows may not be what the user expects."""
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


def _rows(predictor: Predictor, batches: PassReader, scored: ScoredModel) -> Iterator[tables.Rows]:
    """Runs the model on each batch, and yields that batch's rows."""
    progress = EvalProgress(batches.split, doing="Predicting", has_limit=False)
    progress.start(batches.num_batches)
    builder = scored.built.builder
    first = 0
    for number, (batch, get_result) in enumerate(_results(predictor.function, batches, builder)):
        try:
            result = get_result()
        except tf.errors.OpError:
            suspect = batches.suspect(number, batch)
            bad_input.explain(predictor.function, suspect, scored.model, batches.sample)
            raise
        count = int(steps.count_examples(batch))
        result = _as_written(scored.built.task, result)
        yield _rows_of_batch(result, range(first, first + count), batches)
        first += count
        progress.reach(number + 1)


def _rows_of_batch(result: Mapping[str, Nest], indices: range, batches: PassReader) -> tables.Rows:
    columns: dict[str, Sequence[Json]] = {"index": indices}
    source = batches.source
    if source is not None and sources.has_locations(source):
        columns["source"] = [sources.describe(source, index) for index in indices]
    for name in ("outputs", "loss"):
        if name in result:
            columns[name] = _by_example(result[name], len(indices))
    return _transposed(columns)


def _results(
    function: ConcreteFunction, batches: PassReader, builder: Builder
) -> Iterator[tuple[Batch, Callable[[], Mapping[str, Nest]]]]:
    """Yields each batch, and a function that gives its result. It uses every device if it can."""
    if len(builder.devices) > 1:
        whole_variable = builder.replicas.whole_variable
        why_not = merging.why_unmergeable(function, whole_variable)
        if not why_not:
            pool = DevicePool(function, builder.devices, whole_variable)
            return ((batch, future.result) for batch, future in pool.map(batches))
        _log.info("One device predicts, since %s.", why_not)
    return ((batch, functools.partial(function, batch)) for batch in batches)


def _by_example(outputs: Nest, count: int) -> list[Json]:
    """Returns the outputs of each of the `count` examples, as plain Python values."""
    if tf.nest.is_nested(outputs):
        return _transposed({key: _by_example(part, count) for key, part in _named(outputs).items()})
    if isinstance(outputs, tf.SparseTensor):
        outputs = tf.sparse.to_dense(outputs)
    values = outputs.to_list() if isinstance(outputs, tf.RaggedTensor) else outputs.numpy()
    if not isinstance(values, list):
        values = values.tolist()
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


def _varying_columns(name: str, outputs: Nest) -> list[str]:
    """Returns the names of the outputs whose shape may differ from one example to the next."""
    if not tf.nest.is_nested(outputs):
        return [] if outputs.shape[1:].is_fully_defined() else [name]
    names = []
    for key, part in _named(outputs).items():
        names += _varying_columns(f"{name}/{key}" if name else key, part)
    return names


def _named(nest: Nest) -> dict[str, Nest]:
    """Returns a nest's parts by name. Those of a list or a tuple are known by their positions."""
    items = nest.items() if isinstance(nest, Mapping) else enumerate(nest)
    return {str(key): part for key, part in items if part is not None}


def _transposed(columns: Mapping[str, Sequence[Json]]) -> tables.Rows:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
