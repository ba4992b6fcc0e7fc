"""Does what every export needs, whatever its format: the checks, the proof and a whole write."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable

import tensorflow as tf

from controller.compat import keras_compat
from controller.config import origins
from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.experiment import Experiment
from controller.jobs import destination
from controller.jobs.export import export_note, portable, preprocessing, report
from controller.jobs.export.export_note import ExportNote
from controller.jobs.export.formats import ExportFormat
from controller.jobs.export.proof import Proof, Prover
from controller.jobs.export.runtime import Runtime
from controller.support import files
from controller.support.layout import Name

_log = logging.getLogger("epicycle")

_Write = Callable[[ScoredModel, str], Runtime]


def export(
    experiment: Experiment,
    scored: ScoredModel,
    export_format: ExportFormat,
    directory: str,
    output: str | None,
) -> str:
    """Writes the model to `output`, or else into the run's `directory`. Returns its path."""
    exporter = _Exporter(experiment, scored, export_format, directory)
    exports = os.path.join(directory, Name.EXPORT)
    with destination.suggesting_output(output):
        if export_format.suffix:
            return exporter.to_file(output or exports)
        if output:
            return exporter.to_named_folder(output)
        return exporter.to_folder(os.path.join(exports, scored.name), drafts_in=directory)


def require_free_of_bindings(experiment: Experiment, scored: ScoredModel) -> None:
    """Refuses a model that would work otherwise in a program without the run's gin bindings."""
    with_bindings = scored.probe_afresh()
    with origins.of(experiment).set_aside():
        without = scored.probe_afresh()
    if without != with_bindings:
        raise ConfigError(
            f"The model reads a gin binding each time it is called, and without it {without}. "
            "Read the setting when the layer is made, or export a SavedModel."
        )


class _Exporter:
    """Writes a draft, proves it, and only then puts it in its place."""

    def __init__(
        self,
        experiment: Experiment,
        scored: ScoredModel,
        export_format: ExportFormat,
        directory: str,
    ) -> None:
        self._experiment = experiment
        self._scored = scored
        self._format = export_format
        self._directory = directory
        self._writer = export_format.writer()
        if not export_format.applies_serving_signature:
            preprocessing.check_layers_left_out(scored)
        if export_format.is_converted:
            preprocessing.check_code_left_out(scored.built.task, scored)
        if export_format.outlives_bindings:
            require_free_of_bindings(experiment, scored)

    def to_file(self, target: str) -> str:
        """Writes the file `target`, or a file in that folder. Returns its path."""
        suffix = self._format.suffix
        if not target.endswith(suffix):
            target = os.path.join(target, self._scored.name + self._format.tag + suffix)
        self._note().require_may_replace(target)
        with tempfile.TemporaryDirectory() as folder:
            draft = os.path.join(folder, os.path.basename(target))
            proof, advice = self._write_and_prove(draft, target)
            content = files.read(draft)
        files.make_directory(os.path.dirname(target))
        files.replace(target, content, writer=files.unique_name())
        self._note().write_beside_file(target, proof, content)
        self._announce(
            target, advice, report.lines(proof, len(content), export_note.path_beside(target))
        )
        return target

    def to_named_folder(self, output: str) -> str:
        """Writes into a folder of the user's, if that holds nothing but an earlier export."""
        if not export_note.is_only_an_export(output):
            destination.require_empty(output)
        self._note().require_may_replace(output)
        target = os.path.realpath(output) if files.is_local(output) else output
        return self.to_folder(target, drafts_in=os.path.dirname(target) or self._directory)

    def to_folder(self, target: str, drafts_in: str) -> str:
        """Writes the folder `target`, and returns its path."""
        with destination.replacing_folder(target, drafts_in) as draft:
            proof, advice = self._write_and_prove(draft, target)
            size = _size_of_folder(draft)
            self._note().write_into_folder(draft, proof, size)
        self._announce(target, advice, report.lines(proof, size, export_note.path_in(target)))
        return target

    def _write_and_prove(self, draft: str, target: str) -> tuple[Proof, str]:
        """Returns what was measured of the draft, and the format's advice on loading it."""
        scored = self._scored
        experiment = self._experiment
        for state in keras_compat.recurrent_states(scored.model):
            state.assign(tf.zeros_like(state))  # It was scored from a state of zeros.
        prover = Prover(scored, experiment.objective, experiment.hooks.evaluation.eval_steps)
        with portable.computing(scored.built):
            write = self._writer.write
            if hasattr(self._writer, "write_instead"):
                if result := self._try_writing(write, draft, prover):
                    return result
                write = self._writer.write_instead
            loaded = self._write(write, draft)
            proof = prover.measure(loaded)
        fault = prover.find_fault(proof, self._format)
        if fault is None:
            return proof, loaded.advice
        scored.acceptance.require(fault.problem, fault.remedy)
        self._note().require_may_replace(target)  # It now counts as one that was not scored.
        return proof, loaded.advice

    def _try_writing(self, write: _Write, draft: str, prover: Prover) -> tuple[Proof, str] | None:
        """Works like `_write_and_prove`, but for a fault it says why and returns None."""
        try:
            loaded = self._write(write, draft)
        except ConfigError as error:
            problem = error.message.partition("\n")[0]
        else:
            proof = prover.measure(loaded)
            fault = prover.find_fault(proof, self._format)
            if fault is None:
                return proof, loaded.advice
            problem = fault.problem
        _log.info("Trying another way, after this: %s", problem)
        return None

    def _write(self, write: _Write, draft: str) -> Runtime:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._scored.built.tracer.explaining_export())
            if self._format.outlives_bindings:
                stack.enter_context(origins.of(self._experiment).set_aside())
            return write(self._scored, draft)

    def _note(self) -> ExportNote:
        return ExportNote.of(self._scored, self._directory)

    def _announce(self, target: str, advice: str, lines: list[str]) -> None:
        heading = f"Exported {self._scored.title} to {target}. {advice}".rstrip()
        _log.info("%s", "\n".join([heading, *lines]))


def _size_of_folder(folder: str) -> int:
    paths = [os.path.join(folder, name) for name in files.list_names(folder)]
    return sum(
        _size_of_folder(path) if files.is_directory(path) else files.size(path) for path in paths
    )
