"""Does what every export needs, whatever its format: the checks, the note and a whole write."""

import logging
import os
import tempfile
from collections.abc import Callable

import tensorflow as tf

from controller.compat import keras_compat
from controller.engine.model.loader import ScoredModel
from controller.jobs import destination
from controller.jobs.export import export_note, preprocessing
from controller.jobs.export.export_note import ExportNote
from controller.jobs.export.formats import ExportFormat
from controller.support import files
from controller.support.layout import Name

_log = logging.getLogger("epicycle")


def export(
    scored: ScoredModel, export_format: ExportFormat, directory: str, output: str | None
) -> str:
    """Writes the model to `output`, or else into the run's `directory`. Returns its path."""
    if not export_format.applies_serving_signature:
        preprocessing.check_layers_left_out(scored)
    for state in keras_compat.recurrent_states(scored.model):
        state.assign(tf.zeros_like(state))  # It was scored from a state of zeros.

    writer = export_format.writer()
    note = ExportNote.of(scored, directory)
    exports = os.path.join(directory, Name.EXPORT)
    suffix = export_format.suffix

    def write(draft: str) -> None:
        with scored.built.tracer.explaining_export():
            writer.write(scored, draft)

    with destination.suggesting_output(output):
        if suffix:
            target = output or exports
            if not target.endswith(suffix):
                target = os.path.join(target, scored.name + suffix)
            _export_file(write, note, target)
        elif output:
            target = _checked_folder(output, note)
            _export_folder(write, note, target, drafts_in=os.path.dirname(target) or directory)
        else:
            target = os.path.join(exports, scored.name)
            _export_folder(write, note, target, drafts_in=directory)

    advice = f" {writer.how_to_read(scored)}" if hasattr(writer, "how_to_read") else ""
    _log.info("Exported %s to %s.%s", scored.title, target, advice)
    return target


def _export_file(write: Callable[[str], None], note: ExportNote, target: str) -> None:
    note.require_may_replace(target)
    with tempfile.TemporaryDirectory() as folder:
        draft = os.path.join(folder, os.path.basename(target))
        write(draft)
        files.make_directory(os.path.dirname(target))
        note.write_with_file(draft, target)
        files.replace(target, files.read(draft), writer=files.unique_name())


def _export_folder(
    write: Callable[[str], None], note: ExportNote, target: str, drafts_in: str
) -> None:
    with destination.replacing_folder(target, drafts_in) as draft:
        write(draft)
        note.write_into_folder(draft)


def _checked_folder(output: str, note: ExportNote) -> str:
    """Returns the folder's real path. It refuses one that holds anything but an earlier export."""
    if not export_note.is_only_an_export(output):
        destination.require_empty(output)
    note.require_may_replace(output)
    return os.path.realpath(output) if files.is_local(output) else output
