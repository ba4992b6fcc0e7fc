"""A run, as a program reads and uses it."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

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
from controller.records.journal import Journal
from controller.records.logs import curves
from controller.records.logs.metrics import TRAIN_SPLIT, metrics_path
from controller.support import checks, files, generators

if TYPE_CHECKING:
    import pandas as pd

    from controller.engine.model.loader import ScoredModel
    from controller.experiment import Experiment
    from controller.jobs.replay import Replay
    from controller.jobs.replayer import RunHistory


Choice = str | int | None
Place = str | os.PathLike[str] | None


class Run:
    """Reads `model_dir` afresh each time, so it also follows a run that is still training.

    A `checkpoint` is "best", "latest", a step, or "best:3" or "latest:3" for the mean of three.
    None is the best, or else the latest. An `output` is where to write in place of the run
    directory, which then is only read. `accept_changes` lets a method use a checkpoint although
    the model no longer gives the outputs that it recorded.

    Args:
      experiment: For a Task that was made in Python. Otherwise the stored config makes it.
    """

    is_out_of_time = False  # True if `train` returned it because `max_run_secs` was up.

    def __init__(
        self,
        model_dir: str | os.PathLike[str],
        experiment: "Experiment | ConfigSource | None" = None,
    ) -> None:
        self.model_dir = files.checkpoint_directory(model_dir)
        self._experiment = experiment
        self._steps: range | None = None  # Those that its methods choose among, if not all.

    @property
    def status(self) -> str:
        """One of "running", "complete", "stopped early", "interrupted" and "failed"."""
        return status.gather(self.model_dir)["state"]

    @property
    def step(self) -> int:
        return status.gather(self.model_dir)["step"]

    @property
    def best_step(self) -> int | None:
        return status.gather(self.model_dir)["best_step"]

    @property
    def checkpoints(self) -> list[int]:
        listed = status.gather(self.model_dir)["checkpoints"]
        return [each["step"] for each in listed if not each["problem"]]

    @property
    def test_scores(self) -> dict[str, float]:
        """The best checkpoint's, as `<split>/<name>`. Empty until the run has ended."""
        return status.gather(self.model_dir)["test_scores"]

    @property
    def config(self) -> dict[str, Any]:
        """Each setting's value, by its name in gin."""
        if config := stored_config.read(self.model_dir):
            return config.values()
        status.gather(self.model_dir)  # Raises, unless it is a run without a Task.
        if files.exists(config_path(self.model_dir)):
            stored_config.require_text(self.model_dir)
        return {}

    def history(self, split: str = TRAIN_SPLIT) -> "pd.DataFrame":
        """A column for each metric, indexed by step."""
        import pandas as pd

        status.gather(self.model_dir)
        record, path = Journal.read(self.model_dir), metrics_path(self.model_dir, str(split))
        if not files.exists(path):
            checks.choice(
                "The split", split, [TRAIN_SPLIT, *record.eval_splits, *record.test_splits]
            )
        rows = curves.read(self.model_dir, str(split), record)
        if split != TRAIN_SPLIT:
            rows = [row for row in rows if record.still_stands(row.step, row.launch)]
        steps = pd.Index([row.step for row in rows], dtype="int64", name="step")
        return pd.DataFrame([row.metrics for row in rows], steps)

    def load_model(self, checkpoint: Choice = None, *, accept_changes: bool = False) -> Any:
        """Returns a new Keras model, as it was scored."""
        scored = self._load_standalone(checkpoint, accept_changes)
        scored.acceptance.record(self.model_dir, "load_model")
        return scored.model

    def evaluate(
        self,
        checkpoint: Choice = None,
        output: Place = None,
        split: str | None = None,
        *,
        accept_changes: bool = False,
    ) -> dict[Any, Any]:
        """Returns `{"validation/loss": ...}`, or for "all" one such dict for each step."""
        wanted, output = _checked_step_or_mean(checkpoint, "all"), _resolved(output)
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
        return by_step if wanted == "all" else by_step.popitem()[1]

    def predict(
        self,
        split: str,
        checkpoint: Choice = None,
        output: Place = None,
        *,
        accept_changes: bool = False,
    ) -> str:
        """Writes a row for each example to a .jsonl, .csv or .parquet file. Returns its path."""
        split, output = checks.text("--split", split), _resolved(output, is_file=True)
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
        output: Place = None,
        *,
        accept_changes: bool = False,
    ) -> str:
        """Writes a SavedModel, or with "keras" a `.keras` file. Returns its path."""
        chosen = formats.named(format)
        output = _resolved(output, is_file=chosen.is_one_file)
        with self._borrowing_the_model(), contextlib.ExitStack() as within:
            if chosen.outlives_bindings:
                scored = self._load_standalone(checkpoint, accept_changes)
                within.enter_context(printing_messages())
                within.enter_context(generators.preserved())
            else:
                scored = within.enter_context(self._loaded(checkpoint, accept_changes))
            path = chosen.export(scored, self.model_dir, output)
        if not output:  # The export's own note has them in any case.
            scored.acceptance.record(self.model_dir, "export")
        return path

    def replay(self, checkpoint: str | int) -> "Replay":
        """Rebuilds a step, or the "best" ever scored. The other methods then take that step."""
        if (wanted := checked_step(checkpoint, "best")) is None:
            raise ConfigError("--mode=replay needs --checkpoint: the step to rebuild, or best.")
        with self._past() as past:
            from controller.jobs.replay import replay

            return replay(past, wanted)

    def blame(self, checkpoint: Choice = None) -> dict[str, Any]:
        """Ranks the `examples` and `layers` of a step: by default, where the run went wrong."""
        wanted = checked_step(checkpoint)
        step = None if wanted is None else checks.integer("--checkpoint", int(wanted))
        with self._past() as past:
            from controller.jobs.blame import blame

            return blame(past, step)

    def __repr__(self) -> str:
        return f"Run({self.model_dir!r})"

    def __str__(self) -> str:
        return summary.render(status.gather(self.model_dir), {})

    def _repr_html_(self) -> str:
        return notebook.render(status.gather(self.model_dir))

    def _borrowing_the_model(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds each use of a checkpoint. A Task builds a model for it, and borrows none."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _past(self) -> Iterator["RunHistory"]:
        status.gather(self.model_dir)
        source = self._experiment
        with printing_messages(), generators.preserved():
            imports.import_tensorflow(
                show_logs=isinstance(source, ConfigSource) and source.show_tf_logs
            )
            from controller.jobs.replayer import RunHistory

            yield RunHistory(
                self.model_dir, functools.partial(remaking.remake, self.model_dir, source)
            )

    @contextlib.contextmanager
    def _configured(self) -> Iterator["Experiment"]:
        has_replays = files.exists(replays.folder(self.model_dir))
        if not (manifest.committed_steps(self.model_dir) or has_replays):
            raise ConfigError(f"{self.model_dir} has no checkpoint. Check --model_dir.")
        with printing_messages(), generators.preserved():
            source = self._experiment or ConfigSource(stored_in=self.model_dir)
            experiment = (
                source.load() if isinstance(source, ConfigSource) else require_experiment(source)
            )
            with origins.of(experiment).applied():
                yield experiment

    @contextlib.contextmanager
    def _loaded(self, checkpoint: Choice, accept_changes: bool) -> Iterator["ScoredModel"]:
        wanted = _checked_step_or_mean(checkpoint)
        with self._configured() as experiment:
            loader = experiment.build_loader(Acceptance(accept_changes))
            # Chosen only now, after the slow part, since a live trainer prunes.
            yield loader.load_as_scored(self._choose(experiment, wanted))

    def _choose(self, experiment: "Experiment", wanted: str | None) -> list[manifest.Checkpoint]:
        """As status does, unless settings are given. The stored ones may be an earlier launch's."""
        from controller.records.ranking import selection

        source, record = self._experiment, Journal.read(self.model_dir)
        is_stored = source is None or (
            isinstance(source, ConfigSource)
            and not source.gin_files
            and not any(source.given(f"Experiment.best_{name}") for name in ("metric", "mode"))
        )
        is_outdated = is_stored and experiment.objective in record.earlier_objectives
        objective = record.objective if is_outdated else experiment.objective
        return selection.select_all(self.model_dir, wanted, objective)

    def _load_standalone(self, checkpoint: Choice, accept_changes: bool) -> "ScoredModel":
        """For a model that is called after the experiment's bindings have gone."""
        with self._loaded(checkpoint, accept_changes) as scored:
            with_bindings = scored.probe_afresh()
        if (without := scored.probe_afresh()) != with_bindings:
            raise ConfigError(
                f"The model reads a gin binding each time it is called, and without it {without}. "
                "Read the setting when the layer is made, or export a SavedModel."
            )
        return scored


def require_experiment(experiment: Any) -> "Experiment":
    from controller.experiment import Experiment

    if not isinstance(experiment, Experiment):
        raise checks.reject("The experiment", experiment, "a controller.Experiment")
    return experiment


def _resolved(output: Place, *, is_file: bool = False) -> str | None:
    if output is None:
        return None
    if not os.fspath(output):
        raise ConfigError("--output is empty. Is a shell variable unset?")
    return (files.resolve if is_file else files.checkpoint_directory)(output)


def _checked_step_or_mean(checkpoint: Choice, *other_names: str) -> str | None:
    if re.fullmatch("(best|latest):[1-9][0-9]*", str(checkpoint)):
        return str(checkpoint)
    hint = "best:3 or latest:3 is the mean of three."
    return checked_step(checkpoint, "best", "latest", *other_names, hint=hint)


def checked_step(checkpoint: Choice, *names: str, hint: str = "") -> str | None:
    if checkpoint is None:
        return None
    if checkpoint not in names and not re.fullmatch("(ckpt-)?[0-9]+", str(checkpoint)):
        allowed = f"{', '.join(names)} or a step" if names else "a step"
        raise checks.reject("--checkpoint", checkpoint, allowed, hint)
    return str(checkpoint).removeprefix("ckpt-")
