"""Copies a run's config, curves and outcome to an MLflow run, from the run's own files."""

import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from controller.records.journal import Journal
from controller.records.logs import metrics
from controller.records.logs.metrics import TRAIN_SPLIT, Row
from controller.support import files
from controller.support.layout import Name

_MAX_METRICS, _MAX_PARAMS, _MAX_CHARACTERS = 900, 50, 5000  # In a request, and in a value.
_STATUSES = {"interrupted": "KILLED", "failed": "FAILED"}


def identify(directory: str, config: Mapping[str, Any], step: int) -> str:
    """What MLflow knows the run by. A copy is another run, and so is a start with new settings."""
    known, settings = _identity(directory), repr(sorted(config.items()))
    original = known.get("model_dir", directory)
    is_copy = original != directory and _identity(original).get("id") == known["id"]
    if not known or is_copy or (step == 0 and known["settings"] != settings):
        known = {"id": uuid.uuid4().hex, "settings": settings}
    content = json.dumps(known | {"model_dir": directory}).encode()
    files.replace(os.path.join(directory, Name.MLFLOW), content)
    return known["id"]


def _identity(directory: str) -> dict[str, str]:
    path = os.path.join(directory, Name.MLFLOW)
    return json.loads(files.read(path)) if files.exists(path) else {}


class Mirror:
    """Any call may fail. The next one asks the tracker how far it had come."""

    def __init__(
        self, uri: str | None, experiment: str, directory: str, id_: str, config: Mapping[str, Any]
    ) -> None:
        self._uri, self._experiment, self._directory, self._id = uri, experiment, directory, id_
        self._config = {_name(k): str(v)[:_MAX_CHARACTERS] for k, v in config.items()}
        self._run_id: str | None = None
        self.requests_done = 0

    def send(self, status: str | None = None) -> None:
        """All that is new. With a `status`, the launch has ended."""
        try:
            run_id, record = self._run_id or self._connect(), Journal.read(self._directory)
            for split in (TRAIN_SPLIT, *record.eval_splits, *record.test_splits):
                self._send_rows(run_id, split)
            if status:
                self._log(
                    run_id, tags={"epicycle.status": status, "epicycle.reason": record.reason or ""}
                )
                self._client.set_terminated(run_id, _STATUSES.get(status, "FINISHED"))
            self._run_id = run_id
        except BaseException:
            self._run_id = None
            raise

    def _connect(self) -> str:
        import mlflow

        client = self._client = mlflow.MlflowClient(self._uri)
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        tags = {"epicycle.id": self._id, "epicycle.model_dir": self._directory}
        runs = client.search_runs([experiment], f"tags.`epicycle.id` = '{uuid.UUID(self._id).hex}'")
        name = os.path.basename(self._directory)
        run = runs[0] if runs else client.create_run(experiment, tags=tags, run_name=name)
        run_id, params = run.info.run_id, run.data.params
        client.update_run(run_id, status="RUNNING")
        self._tags, self._offsets = dict(run.data.tags), dict[str, int]()
        settings = list(self._config.items())
        for first in range(0, len(settings), _MAX_PARAMS):
            part = settings[first : first + _MAX_PARAMS]
            # MLflow refuses another value for a parameter.
            changed = {f"changed.{k}": v for k, v in part if params.get(k, v) != v}
            self._log(run_id, params={k: v for k, v in part if k not in params}, tags=changed)
        return run_id

    def _send_rows(self, run_id: str, split: str) -> None:
        mark, points = _name(f"epicycle.last_step.{split}"), list[tuple[Any, ...]]()

        def flush(tags: Mapping[str, int]) -> None:
            self._log(run_id, points[:_MAX_METRICS], tags=tags)
            del points[:_MAX_METRICS]

        last = int(self._tags.get(mark, -1))
        for row in (each for each in self._new_rows(split) if each.step > last):
            if points and len(points) + len(row.metrics) > _MAX_METRICS:
                flush({mark: last})
            named = ((_name(f"{split}/{name}"), value) for name, value in row.metrics.items())
            points += [(name, value, int(row.time * 1000), row.step) for name, value in named]
            while len(points) > _MAX_METRICS:
                flush({})
            last = row.step
        if points:
            flush({mark: last})
        self._tags[mark] = str(last)

    def _new_rows(self, split: str) -> Iterator[Row]:
        if not files.exists(path := metrics.metrics_path(self._directory, split)):
            return iter(())
        offset = self._offsets.get(split, 0)
        with files.open_for_reading(path) as file:
            file.seek(offset := 0 if offset > files.size(path) else offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offsets[split] = offset + len(whole + newline)
        return filter(None, map(metrics.parse, whole.split(b"\n")))

    def _log(self, run_id: str, points: Any = (), params: Any = None, tags: Any = None) -> None:
        from mlflow import entities

        self._client.log_batch(
            run_id,
            [entities.Metric(*each) for each in points],
            [entities.Param(*each) for each in (params or {}).items()],
            [entities.RunTag(k, str(v)[:_MAX_CHARACTERS]) for k, v in (tags or {}).items()],
            synchronous=True,
        )
        self.requests_done += 1


def _name(text: str) -> str:
    """MLflow takes only what could be a plain relative path."""
    parts = re.sub(r"[^\w./ -]", lambda odd: f"_{ord(odd[0]):x}_", text).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:240]
