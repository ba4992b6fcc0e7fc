"""A run, as a program reads and uses it."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from controller.api import arguments, inspections
from controller.api.arguments import Choice, Path
from controller.checkpoints import manifest
from controller.config import imports, origins, remaking
from controller.config.config_source import ConfigSource
from controller.display import notebook, summary
from controller.display.console import printing_messages
from controller.errors import ConfigError
from controller.jobs import tables
from controller.jobs.export import formats
from controller.records import replays, status, stored_config
from controller.records.acceptance import Acceptance
from controller.records.config import config_path
from controller.records.journal import Journal, journal_path
from controller.records.logs import curves
from controller.records.logs.metrics import TRAIN_SPLIT, metrics_path
from controller.support import checks, files, generators
from controller.types import Json, Model

if TYPE_CHECKING:
    import pandas as pd

    from controller.engine.model.loader import ScoredModel
    from controller.experiment import Experiment
    from controller.jobs.diff.run_records import GivenRun
    from controller.jobs.replay import Replay
    from controller.jobs.run_history import RunHistory


class Run:
    """Reads a run directory, and evaluates, exports or replays its checkpoints.

    It reads `model_dir` afresh each time, so it also follows a run that is still training.

    A `checkpoint` is "best", "latest", a step, or "best:3" or "latest:3" for the mean of three.
    None is the best, or else the latest. An `output` is where to write in place of the run
    directory, which then is only read. `accept_changes` lets a method use a checkpoint although
    the model no longer gives the outputs that it recorded.

    Args:
      experiment: For a Task that was made in Python. Otherwise the stored config makes it.

    Attributes:
      is_out_of_time: Whether `train` returned it because `max_run_secs` was up.
    """

    def __init__(
        self,
        model_dir: Path,
        experiment: "Experiment | ConfigSource | None" = None,
    ) -> None:
        self.model_dir = files.checkpoint_directory(model_dir)
        self.is_out_of_time = False
        self._experiment = experiment
        self._steps: range | None = None  # The steps to choose checkpoints among, if not all.

    @property
    def status(self) -> str:
        """The state: "running", "complete", "stopped early", "interrupted" or "failed"."""
        return status.gather(self.model_dir)["state"]

    @property
    def step(self) -> int:
        """The step that the last launch has reached."""
        return status.gather(self.model_dir)["step"]

    @property
    def best_step(self) -> int | None:
        """The step of the best checkpoint, or None if none has a score."""
        return status.gather(self.model_dir)["best_step"]

    @property
    def checkpoints(self) -> list[int]:
        """The steps of the checkpoints that can be used."""
        listed = status.gather(self.model_dir)["checkpoints"]
        return [checkpoint["step"] for checkpoint in listed if not checkpoint["problem"]]

    @property
    def test_scores(self) -> dict[str, float]:
        """The best checkpoint's test scores, as `<split>/<name>`, once the run has ended."""
        return status.gather(self.model_dir)["test_scores"]

    @property
    def config(self) -> dict[str, Any]:
        """Each setting's value, by its name in gin."""
        if config := stored_config.read(self.model_dir):
            return config.values()
        self._require_run()  # A run without a Task has no config, which is no error.
        if files.exists(config_path(self.model_dir)):
            stored_config.require_text(self.model_dir)
        return {}

    def history(self, split: str = TRAIN_SPLIT) -> "pd.DataFrame":
        """Returns a split's curves, with a column for each metric and a row for each step."""
        import pandas as pd

        self._require_run()
        record = Journal.read(self.model_dir)
        if not files.exists(metrics_path(self.model_dir, str(split))):
            known_splits = [TRAIN_SPLIT, *record.eval_splits, *record.test_splits]
            checks.choice("The split", split, known_splits)
        rows = curves.read(self.model_dir, str(split), record)
        if split != TRAIN_SPLIT:
            rows = [row for row in rows if record.still_stands(row.step, row.launch)]
        steps = pd.Index([row.step for row in rows], dtype="int64", name="step")
        return pd.DataFrame([row.metrics for row in rows], steps)

    def load_model(self, checkpoint: Choice = None, *, accept_changes: bool = False) -> Model:
        """Returns a new Keras model, as it was scored."""
        scored = self._load_standalone(checkpoint, accept_changes)
        scored.acceptance.record(self.model_dir, "load_model")
        return scored.model

    def evaluate(
        self,
        checkpoint: Choice = None,
        output: Path | None = None,
        split: str | None = None,
        *,
        accept_changes: bool = False,
    ) -> dict[Any, Any]:
        """Scores a checkpoint on the evaluation splits, or on the whole of `split`.

        Returns:
          A dict such as `{"validation/loss": 0.3}`. For the checkpoint "all", one such dict for
          each step.
        """
        wanted = arguments.checked_step_or_mean(checkpoint, "all")
        output = arguments.resolved_output(output)
        acceptance = Acceptance(accept_changes)
        with self._borrowing_the_model(), self._configured() as experiment:
            from controller.jobs.evaluate import evaluate_once

            by_step = evaluate_once(
                experiment,
                self.model_dir,
                wanted,
                choose=functools.partial(self._choose, experiment),
                within=self._steps,
                read_config=origins.of(experiment).config,
                output=output,
                split=split,
                acceptance=acceptance,
            )
        acceptance.record(self.model_dir, "eval", output)
        if wanted == "all":
            return by_step
        _, scores = by_step.popitem()
        return scores

    def predict(
        self,
        split: str,
        checkpoint: Choice = None,
        output: Path | None = None,
        *,
        accept_changes: bool = False,
    ) -> str:
        """Writes a row for each example to a .jsonl, .csv or .parquet file. Returns its path."""
        split = checks.text("--split", split)
        output = arguments.resolved_output(output, is_file=True)
        if output:
            tables.require_writable(output)
        with self._borrowing_the_model(), self._loaded(checkpoint, accept_changes) as scored:
            from controller.jobs.predict import predict

            path = predict(scored, split, self.model_dir, output)
        scored.acceptance.record(self.model_dir, "predict", output)
        return path

    def export(
        self,
        checkpoint: Choice = None,
        format: str = formats.DEFAULT,
        output: Path | None = None,
        *,
        accept_changes: bool = False,
    ) -> str:
        """Writes the model in a `format`, once that has been scored. Returns its path."""
        export_format = formats.named(format)
        wanted = arguments.checked_step_or_mean(checkpoint)
        output = arguments.resolved_output(output, is_file=bool(export_format.suffix))
        with self._borrowing_the_model(), self._configured() as experiment:
            from controller.jobs.export import exporting

            scored = self._load(experiment, wanted, accept_changes)
            path = exporting.export(experiment, scored, export_format, self.model_dir, output)
        if not output:  # The export's own note lists accepted changes in any case.
            scored.acceptance.record(self.model_dir, "export")
        return path

    def replay(self, checkpoint: str | int) -> "Replay":
        """Rebuilds a step, or the "best" ever scored. The other methods then take that step."""
        wanted = arguments.checked_step(checkpoint, "best")
        if wanted is None:
            raise ConfigError("--mode=replay needs --checkpoint: the step to rebuild, or best.")
        with self._run_history() as history:
            from controller.jobs.replay import replay

            return replay(history, wanted)

    def blame(self, checkpoint: Choice = None) -> dict[str, Json]:
        """Ranks the `examples` and `layers` of a step: by default, where the run went wrong."""
        wanted = arguments.checked_step(checkpoint)
        step = None if wanted is None else checks.integer("--checkpoint", int(wanted))
        with self._run_history() as history:
            from controller.jobs.blame import blame

            return blame(history, step)

    def inspect(
        self, first: int | None = None, last: int | None = None, output: Path | None = None
    ) -> "pd.DataFrame":
        """Replays steps `first` to `last`, says what is wrong there, and measures each layer.

        With one step it measures that alone, and with none the run's last 20.

        Returns:
          A row for each step and layer. Its `attrs` hold the `findings`, and `is_healthy`.
        """
        report = inspection_report(self, first, last, output)
        inspections.show_findings(report)
        return inspections.as_frame(report)

    def diff(self, other: "Run | Path") -> dict[str, Json]:
        """Returns the `differences` from another run, and the `first_step` and `cause` of them."""
        if not isinstance(other, Run | str | os.PathLike):
            raise ConfigError(f"diff needs a Run or a run's directory, not {other!r}.")
        if not isinstance(other, Run):
            other = Run(other)
        self._require_run()
        if not files.exists(journal_path(other.model_dir)):
            raise ConfigError(f"There is no run in {other.model_dir}. Check --other.")
        with printing_messages():
            source = self._experiment
            imports.import_tensorflow(show_logs=getattr(source, "show_tf_logs", False))
            from controller.jobs.diff.diffing import diff

            return diff(self._as_given(), other._as_given())

    def __repr__(self) -> str:
        return f"Run({self.model_dir!r})"

    def __str__(self) -> str:
        return summary.render(status.gather(self.model_dir), {})

    def _repr_html_(self) -> str:
        return notebook.render(status.gather(self.model_dir))

    def _require_run(self) -> None:
        """Raises a ConfigError if there is no run in the directory."""
        status.gather(self.model_dir)

    def _borrowing_the_model(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context around each use of a checkpoint, for a subclass to override.

        A Task builds a new model for each use, so here there is nothing to give back.
        """
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _run_history(self) -> Iterator["RunHistory"]:
        """Yields what a replay needs to know of the run."""
        self._require_run()
        source = self._experiment
        with printing_messages(), generators.preserved():
            show_logs = isinstance(source, ConfigSource) and source.show_tf_logs
            imports.import_tensorflow(show_logs=show_logs)
            from controller.compat import keras_compat
            from controller.jobs.run_history import RunHistory

            remake = functools.partial(remaking.remake, self.model_dir, source)
            with keras_compat.generator_setting_preserved():
                yield RunHistory(self.model_dir, remake)

    def _as_given(self) -> "GivenRun":
        """Returns what `diff` needs to replay this run."""
        from controller.jobs.diff.run_records import GivenRun

        is_from_config = self._experiment is None or isinstance(self._experiment, ConfigSource)
        return GivenRun(
            directory=self.model_dir,
            open_history=self._run_history,
            is_portable=is_from_config and type(self) is Run,
        )

    @contextlib.contextmanager
    def _configured(self) -> Iterator["Experiment"]:
        """Yields the run's Experiment, with its gin bindings in force."""
        has_replays = files.exists(replays.folder(self.model_dir))
        if not (manifest.committed_steps(self.model_dir) or has_replays):
            raise ConfigError(f"{self.model_dir} has no checkpoint. Check --model_dir.")
        with printing_messages(), generators.preserved():
            source = self._experiment or ConfigSource(stored_in=self.model_dir)
            if isinstance(source, ConfigSource):
                experiment = source.load()
            else:
                experiment = arguments.require_experiment(source)
            from controller.compat import keras_compat

            with origins.of(experiment).applied(), keras_compat.generator_setting_preserved():
                yield experiment

    @contextlib.contextmanager
    def _loaded(self, checkpoint: Choice, accept_changes: bool) -> Iterator["ScoredModel"]:
        """Yields a checkpoint's model, with the experiment's gin bindings in force."""
        wanted = arguments.checked_step_or_mean(checkpoint)
        with self._configured() as experiment:
            yield self._load(experiment, wanted, accept_changes)

    def _load(
        self, experiment: "Experiment", wanted: str | None, accept_changes: bool
    ) -> "ScoredModel":
        loader = experiment.build_loader(Acceptance(accept_changes))
        # The checkpoint is chosen only now, after the slow part, since a live trainer prunes.
        return loader.load_as_scored(self._choose(experiment, wanted))

    def _choose(self, experiment: "Experiment", wanted: str | None) -> list[manifest.Checkpoint]:
        """Returns the checkpoints that `wanted` names. There are several if it names a mean.

        They are ranked as `--mode=status` ranks them, unless the caller has given settings. The
        stored config may be an earlier launch's, so the journal's objective wins over it.
        """
        from controller.records.ranking import selection

        record = Journal.read(self.model_dir)
        is_outdated = (
            self._uses_stored_objective() and experiment.objective in record.earlier_objectives
        )
        objective = record.objective if is_outdated else experiment.objective
        return selection.select_all(self.model_dir, wanted, objective)

    def _uses_stored_objective(self) -> bool:
        """Returns whether `best_metric` and `best_mode` come from the run's stored config."""
        source = self._experiment
        if source is None:
            return True
        if not isinstance(source, ConfigSource) or source.gin_files:
            return False
        return not (source.given("Experiment.best_metric") or source.given("Experiment.best_mode"))

    def _load_standalone(self, checkpoint: Choice, accept_changes: bool) -> "ScoredModel":
        """Returns a model that has been seen to work the same without the gin bindings."""
        wanted = arguments.checked_step_or_mean(checkpoint)
        with self._configured() as experiment:
            from controller.jobs.export import exporting

            scored = self._load(experiment, wanted, accept_changes)
            exporting.require_free_of_bindings(experiment, scored)
        return scored


def inspection_report(
    run: Run, first: int | None, last: int | None, output: Path | None
) -> dict[str, Json]:
    """Returns the report of `--mode=inspect`, from which `Run.inspect` makes its table."""
    first, last = inspections.checked_steps(first, last)
    output = arguments.resolved_output(output)
    with run._run_history() as history:
        from controller.jobs.inspection.inspecting import inspect

        return inspect(history, first, last, output)
