"""Loads an experiment from the command line's options, and runs the mode asked for.

TensorFlow takes seconds to import, so all that can fail without it is tried first.
"""

import contextlib
import json
import logging
import math
import os
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags as absl_flags

from controller.checkpoints import manifest
from controller.cli import console, plan_report
from controller.cli.flags import TRAINING_MODES, Options
from controller.cli.gin_binding import Bindings, missing_bindings
from controller.cli.gin_files import Place, Script, read_text
from controller.errors import ConfigError
from controller.interop import deeplab2
from controller.records import claim
from controller.records.config import Config, config_path
from controller.records.journal import Journal
from controller.support import checks, files, locks

if TYPE_CHECKING:
    from controller.experiment import Experiment

_log = logging.getLogger("epicycle")


class Launcher:
    def __init__(self, options: Options, began: float) -> None:
        self._options, self._began = options, began
        self._directory = options.model_dir
        self._script = Script()
        self._stored_defaults: Collection[str] = ()
        for name in options.gin_files:
            self._script.add_file(name)
        self._folders = [*self._script.folders, os.getcwd()]

    def run(self) -> int:
        mode = self._options.mode
        if mode in TRAINING_MODES:
            locks.refuse_second_trainer(self._directory)
        if mode == "continuous_eval":
            return self._evaluate_continuously()
        if mode in ("eval", "export") and not manifest.committed_steps(self._directory):
            raise ConfigError(f"{self._directory} has no checkpoint. Check --model_dir.")
        if mode in TRAINING_MODES:
            with self._configured():
                from controller.cli import training

                options, ignored = self._options, self._stored_defaults
                return training.train(options, self._bindings, self._folders, ignored, self._began)
        with self._experiment() as experiment:
            {"eval": self._evaluate, "export": self._export, "plan": self._plan}[mode](experiment)
        return 0

    def _evaluate(self, experiment: "Experiment") -> None:
        from controller.modes import evaluate

        config, wanted = self._bindings.config, self._options.checkpoint
        evaluate.evaluate_once(experiment, self._directory, wanted, config)

    def _export(self, experiment: "Experiment") -> None:
        from controller.modes import export

        export.export(experiment, self._directory, self._options.checkpoint)

    def _plan(self, experiment: "Experiment") -> None:
        from controller.modes import plan

        report = plan.plan(experiment, self._directory) | {
            "settings": self._bindings.non_defaults()
        }
        text = json.dumps(report, indent=2) if self._options.json else plan_report.render(report)
        console.show(text, self._stdout)

    def _evaluate_continuously(self) -> int:
        # The claim comes before the slow start, or the first checkpoints could be gone by then.
        with locks.evaluation_lock(self._directory), claim.holding(self._directory):
            if not self._options.gin_files:
                self._wait_for_a_config()
            with self._experiment() as experiment:
                from controller.modes.evaluate import Follower

                exit_code = Follower(experiment, self._directory).run()
        if exit_code == 0:  # After a signal the claim stays, for the restart that may follow.
            claim.release(self._directory)
        return exit_code

    def _wait_for_a_config(self) -> None:
        script = Script()
        self._add_flag_bindings(script)
        name = "EvalHook.continuous_timeout_secs"
        given = {binding.name: binding.value for binding in script.bindings}
        deadline = time.monotonic() + (checks.optional_positive(name, given.get(name)) or math.inf)
        if not files.exists(config_path(self._directory)):
            _log.info("Waiting for a trainer to start in %s.", self._directory)
        while not files.exists(config_path(self._directory)) and time.monotonic() < deadline:
            time.sleep(0.5)

    def _add_deeplab2_config(self, path: str) -> None:
        text = read_text(Path(path).expanduser())
        translation = deeplab2.translate(text, path)
        rows = text.split("\n")
        for each in translation.settings:
            self._script.add_setting(
                each.name, each.value, Place(path, each.line, rows[each.line - 1])
            )
        report = [f"# {path}, as gin", *map(str, translation.settings)]
        report += [f"# Not used: {section}" for section in translation.unused]
        print("\n".join(report), file=sys.stderr if self._options.json else sys.stdout)

    def _add_flag_bindings(self, script: Script) -> None:
        for number, text in enumerate(self._options.gin_bindings, 1):
            script.add_text(text, f"--gin_bindings #{number}")

    @contextlib.contextmanager
    def _experiment(self) -> Iterator["Experiment"]:
        """On one device, whatever the run trains on."""
        with self._configured():
            from controller.experiment import Experiment

            yield Experiment()

    @contextlib.contextmanager
    def _configured(self) -> Iterator[None]:
        """Binds the config, and traces what goes wrong while it is used to a gin line."""
        if not self._options.gin_files:
            self._add_stored_config()
        if self._options.deeplab2_config is not None:
            self._add_deeplab2_config(self._options.deeplab2_config)
        self._add_flag_bindings(self._script)
        console.import_tensorflow(show_logs=self._options.show_tf_logs)
        absl_flags.FLAGS.mark_as_parsed()  # So that the user's modules can read their defaults.
        self._stdout = sys.stdout
        # Whatever the user's code prints must stay out of JSON.
        with contextlib.redirect_stdout(sys.stderr if self._options.json else sys.stdout):
            self._bindings = Bindings(self._script, self._folders, self._stored_defaults)
            try:
                yield
            except ConfigError as error:
                raise self._bindings.located(error) from error
            except (RuntimeError, TypeError) as error:
                if missing := missing_bindings(error):
                    raise missing from error
                raise

    def _add_stored_config(self) -> None:
        path = config_path(self._directory)
        config = Config.read(self._directory)
        if config is None:
            raise ConfigError(f"There is no {path}. Check --model_dir, or pass --gin_file.")
        self._stored_defaults = config.defaults
        self._script.add_text(files.read(path).decode("utf-8-sig", errors="replace"), path)
        stored = Journal.read(self._directory).import_folders
        folders = [os.path.normpath(os.path.join(self._directory, each)) for each in stored]
        self._folders = list(dict.fromkeys([*folders, *self._folders]))
