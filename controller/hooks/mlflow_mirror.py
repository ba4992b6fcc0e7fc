"""Copies a run's config, curves and outcome to an MLflow run, from the run's own files."""

import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from controller.hooks.mlflow_batches import BatchSender, Entry
from controller.records.journal import Journal
from controller.records.logs import metrics
from controller.records.logs.metrics import TRAIN_SPLIT, Row
from controller.support import files
from controller.support.layout import Name

if TYPE_CHECKING:
    from mlflow import MlflowClient

_MAX_METRICS = 900  # In one request.
_MAX_PARAMS = 50  # In one request.
_MAX_CHARACTERS = 5000  # In one value.
_STATUSES = {"interrupted": "KILLED", "failed": "FAILED"}


class _CurvePoint(NamedTuple):
    """The arguments of MLflow's `Metric`."""

    key: str
    value: float
    timestamp_ms: int
    step: int


def identify(directory: str, config: Mapping[str, object], step: int) -> str:
    """Returns the id that MLflow knows the run by, and records it in the run directory.

    A copy of a run is another run, and so is a start from step 0 with new settings.
    """
    identity = _read_identity(directory)
    settings = repr(sorted(config.items()))
    original = identity.get("model_dir", directory)
    is_copy = original != directory and _read_identity(original).get("id") == identity["id"]
    if not identity or is_copy or (step == 0 and identity["settings"] != settings):
        identity = {"id": uuid.uuid4().hex, "settings": settings}
    content = json.dumps(identity | {"model_dir": directory}).encode()
    files.replace(os.path.join(directory, Name.MLFLOW), content)
    return identity["id"]


def _read_identity(directory: str) -> dict[str, str]:
    path = os.path.join(directory, Name.MLFLOW)
    return json.loads(files.read(path)) if files.exists(path) else {}


class Mirror:
    """Sends MLflow what it does not yet have of a run.

    Any call may fail. The next one then connects again, and asks the tracker how far it had come.
    """

    _client: "MlflowClient"  # `_connect` makes it.

    def __init__(
        self,
        uri: str | None,
        experiment: str,
        directory: str,
        id_: str,
        config: Mapping[str, object],
    ) -> None:
        self._batches = BatchSender()
        self._uri = uri
        self._experiment = experiment
        self._directory = directory
        self._id = id_
        self._config = {
            _valid_name(name): str(value)[:_MAX_CHARACTERS] for name, value in config.items()
        }
        self._run_id: str | None = None  # MLflow's own id, while it is connected.
        self._tags: dict[str, str] = {}
        self._offsets: dict[str, int] = {}  # How much of each split's metrics file has been read.

    @property
    def requests_done(self) -> int:
        """How many batches the tracker has answered, which shows that it is there."""
        return self._batches.requests_done

    def send(self, status: str | None = None) -> None:
        """Sends all that is new. A `status` means that the launch has ended."""
        try:
            run_id = self._run_id or self._connect()
            record = Journal.read(self._directory)
            for split in (TRAIN_SPLIT, *record.eval_splits, *record.test_splits):
                self._send_rows(run_id, split)
            if status:
                outcome = {"epicycle.status": status, "epicycle.reason": record.reason or ""}
                self._log_batch(run_id, tags=outcome)
                self._client.set_terminated(run_id, _STATUSES.get(status, "FINISHED"))
            self._run_id = run_id
        except BaseException:
            self._run_id = None
            raise

    def _connect(self) -> str:
        """Finds or creates the MLflow run, sends it the config, and returns its id."""
        import mlflow

        client = mlflow.MlflowClient(self._uri)
        self._client = client
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        runs = client.search_runs([experiment], f"tags.`epicycle.id` = '{uuid.UUID(self._id).hex}'")
        if runs:
            run = runs[0]
        else:
            tags = {"epicycle.id": self._id, "epicycle.model_dir": self._directory}
            name = os.path.basename(self._directory)
            run = client.create_run(experiment, tags=tags, run_name=name)
        run_id = run.info.run_id
        client.update_run(run_id, status="RUNNING")
        self._tags = dict(run.data.tags)
        self._offsets = {}
        self._send_config(run_id, logged=run.data.params)
        return run_id

    def _send_config(self, run_id: str, logged: Mapping[str, str]) -> None:
        settings = list(self._config.items())
        for first in range(0, len(settings), _MAX_PARAMS):
            new = {}
            changed = {}
            for name, value in settings[first : first + _MAX_PARAMS]:
                if name not in logged:
                    new[name] = value
                elif logged[name] != value:
                    # MLflow refuses another value for a parameter, so that becomes a tag.
                    changed[f"changed.{name}"] = value
            self._log_batch(run_id, params=new, tags=changed)

    def _send_rows(self, run_id: str, split: str) -> None:
        """Sends a split's new rows. A tag records the last step that has been sent whole."""
        tag = _valid_name(f"epicycle.last_step.{split}")
        last_step = int(self._tags.get(tag, -1))
        points: list[_CurvePoint] = []

        def flush(tags: Mapping[str, int]) -> None:
            self._log_batch(run_id, points=points[:_MAX_METRICS], tags=tags)
            del points[:_MAX_METRICS]

        for row in self._new_rows(split):
            if row.step <= last_step:
                continue
            if points and len(points) + len(row.metrics) > _MAX_METRICS:
                flush({tag: last_step})
            for name, value in row.metrics.items():
                key = _valid_name(f"{split}/{name}")
                points.append(_CurvePoint(key, value, int(row.time * 1000), row.step))
            while len(points) > _MAX_METRICS:  # This one row needs several requests.
                flush({})
            last_step = row.step
        if points:
            flush({tag: last_step})
        self._tags[tag] = str(last_step)

    def _new_rows(self, split: str) -> Iterator[Row]:
        """Returns the whole lines that a split's metrics file has gained since the last call."""
        path = metrics.metrics_path(self._directory, split)
        if not files.exists(path):
            return iter(())
        offset = self._offsets.get(split, 0)
        with files.open_for_reading(path) as file:
            if offset > files.size(path):  # The file has been cut back since.
                offset = 0
            file.seek(offset)
            lines, newline, _ = file.read().rpartition(b"\n")
        self._offsets[split] = offset + len(lines + newline)
        return filter(None, map(metrics.parse, lines.split(b"\n")))

    def _log_batch(
        self,
        run_id: str,
        *,
        points: Sequence[_CurvePoint] = (),
        params: Mapping[str, str] | None = None,
        tags: Mapping[str, object],
    ) -> None:
        from mlflow import entities

        # The tags come last, since one of them may say that the points have been sent.
        entries: list[Entry] = [
            *(entities.Metric(*point) for point in points),
            *(entities.Param(name, value) for name, value in (params or {}).items()),
            *(entities.RunTag(name, str(value)[:_MAX_CHARACTERS]) for name, value in tags.items()),
        ]
        self._batches.send(self._client, run_id, entries)


def _valid_name(text: str) -> str:
    """Escapes a name for MLflow, which takes only what could be a plain relative path."""
    escaped = re.sub(r"[^\w./ -]", lambda match: f"_{ord(match[0]):x}_", text)
    parts = [part if part.strip(".") else "_" for part in escaped.split("/")]
    return "/".join(parts)[:240]
