"""Reports a run to MLflow, on a thread, so that no tracker can hold up training."""

import importlib
import logging
import os
import threading

import gin

from controller.hooks import mlflow_batches, mlflow_mirror
from controller.hooks.base import Hook, State
from controller.policy.cadence import Cadence
from controller.policy.durations import StepConverter
from controller.records import journal
from controller.support import checks, extras, threads
from controller.support.secrets import without_credentials

_log = logging.getLogger("epicycle")

_PERIOD_SECS = 1.0
_RETRY_SECS = 5.0
_LAST_WAIT_SECS = 10.0  # How long the end of a launch waits for each answer of the tracker.
_HURRIED_WAIT_SECS = 2.0  # How long an interrupted launch waits in all.
_ENVIRONMENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # It would show a password.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # Its own take minutes, and would hide an outage.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


@gin.configurable
class MLflowHook(Hook):
    """Logs the config, every summary and evaluation, and the outcome.

    Args:
      tracking_uri: By default MLflow's own, such as MLFLOW_TRACKING_URI.
      experiment: The MLflow experiment's name. It is made if need be.
    """

    _sender: "_Sender"  # `on_start` makes it.

    def __init__(self, tracking_uri: str | None = None, experiment: str = "Default") -> None:
        if tracking_uri is not None and not (isinstance(tracking_uri, str) and tracking_uri):
            shown = without_credentials(repr(tracking_uri))
            raise checks.reject("MLflowHook.tracking_uri", shown, "a URL in quotes")
        self._uri = tracking_uri
        self._experiment = checks.text("MLflowHook.experiment", experiment)

    def _count_steps(self, scale: StepConverter) -> Cadence:
        # This is checked here, and not in __init__, so that an export does without MLflow.
        extras.require("mlflow", "mlflow", "MLflowHook")
        return super()._count_steps(scale)

    def on_start(self, state: State) -> None:
        for name, value in _ENVIRONMENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        importlib.import_module("mlflow")
        id_ = mlflow_mirror.identify(state.model_dir, state.config, state.step)
        settings = self._uri, self._experiment, state.model_dir, id_, state.config
        self._sender = _Sender(mlflow_mirror.Mirror(*settings))

    def on_end(self, state: State) -> None:
        if not self._sender.finish(state.status):
            _log.warning(
                "MLflow does not have all of this run. It catches up at the next launch, also if "
                "the run is complete."
            )


class _Sender:
    """Keeps the mirror up to date from a thread, and retries whatever fails."""

    def __init__(self, mirror: mlflow_mirror.Mirror) -> None:
        self._mirror = mirror
        self._is_failing = False
        self._is_done = False
        self._status: str | None = None
        self._ending = threading.Event()
        self._thread = threads.start("mlflow", self._work)

    def finish(self, status: str) -> bool:
        """Sends the rest for as long as the tracker answers, and returns whether all was sent."""
        self._status = status
        self._ending.set()
        if status == journal.INTERRUPTED:
            self._thread.join(_HURRIED_WAIT_SECS)
            return self._is_done
        answers = None
        while self._thread.is_alive() and answers != self._mirror.requests_done:
            answers = self._mirror.requests_done
            self._thread.join(_LAST_WAIT_SECS)
        return self._is_done

    def _work(self) -> None:
        while not self._ending.is_set():
            was_sent = self._try_sending(None)
            self._ending.wait(_PERIOD_SECS if was_sent else _RETRY_SECS)
        self._is_done = self._try_sending(self._status)

    def _try_sending(self, status: str | None) -> bool:
        try:
            self._mirror.send(status)
        except Exception as error:
            if not self._is_failing:
                outlook = "once that is put right" if mlflow_batches.is_final(error) else "later"
                cause = mlflow_batches.describe(error)
                _log.warning(
                    "Cannot log to MLflow. Training goes on, and it will catch up %s: %s",
                    outlook,
                    cause,
                )
            self._is_failing = True
            return False
        if self._is_failing:
            _log.info("MLflow has caught up.")
        self._is_failing = False
        return True
