"""Sends batches to MLflow, and passes over the entries that it will never take."""

import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from controller.support.secrets import without_credentials

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, RunTag

Entry: TypeAlias = "Metric | Param | RunTag"

_log = logging.getLogger("epicycle")

# The codes by which MLflow refuses what a request holds. Any other failure may pass.
_INVALID = "INVALID_PARAMETER_VALUE"  # It has checked an entry, and would refuse any like it.
_REFUSED_BY_DATABASE = "BAD_REQUEST"  # A database that is overloaded or read-only says this too.
_REFUSED_TAG = "epicycle.last_refused"


class BatchSender:
    """Halves a batch that is refused until it has the entries at fault, and sends the rest.

    Attributes:
      requests_done: How many requests the tracker has taken or refused for good.
    """

    def __init__(self) -> None:
        self.requests_done = 0
        self._reported: set[str] = set()
        self._invalid: set[str] = set()

    def send(self, client: "MlflowClient", run_id: str, entries: Sequence[Entry]) -> None:
        """Sends the entries in order. It raises for a failure that is not the fault of any one."""
        entries = [entry for entry in entries if _name_of(entry) not in self._invalid]
        if not entries:
            return
        if self._try_sending(client, run_id, entries) is None:
            return
        if len(entries) > 1:
            half = len(entries) // 2
            self.send(client, run_id, entries[:half])
            self.send(client, run_id, entries[half:])
            return
        # An entry is at fault only if it is refused again, just after a sound one has been taken.
        name = _name_of(entries[0])
        client.set_tag(run_id, _REFUSED_TAG, name, synchronous=True)
        if refusal := self._try_sending(client, run_id, entries):
            self._pass_over(name, refusal)

    def _pass_over(self, name: str, refusal: Exception) -> None:
        if getattr(refusal, "error_code", None) == _INVALID:
            self._invalid.add(name)
        if name not in self._reported:
            self._reported.add(name)
            _log.warning("MLflow refuses %s, so it goes without: %s", name, describe(refusal))

    def _try_sending(
        self, client: "MlflowClient", run_id: str, entries: Sequence[Entry]
    ) -> Exception | None:
        """Makes one request, and returns the error if the tracker refuses it for good."""
        from mlflow import entities

        refusal = None
        try:
            client.log_batch(
                run_id,
                metrics=[entry for entry in entries if isinstance(entry, entities.Metric)],
                params=[entry for entry in entries if isinstance(entry, entities.Param)],
                tags=[entry for entry in entries if isinstance(entry, entities.RunTag)],
                synchronous=True,
            )
        except Exception as error:
            if not is_final(error):
                raise
            refusal = error
        self.requests_done += 1
        return refusal


def is_final(error: Exception) -> bool:
    """Returns whether MLflow would refuse the same request again."""
    return getattr(error, "error_code", None) in (_INVALID, _REFUSED_BY_DATABASE)


def describe(error: Exception) -> str:
    """Returns the first line of an error, with no password in it."""
    return without_credentials(str(error)).partition("\n")[0][:300]


def _name_of(entry: Entry) -> str:
    """Names an entry, and with it all those that the tracker would refuse likewise."""
    kind = {"Metric": "metric", "Param": "parameter"}.get(type(entry).__name__, "tag")
    name = f"the {kind} {entry.key!r}"
    if kind == "metric" and not math.isfinite(float(entry.value)):
        return f"{entry.value} for {name}"
    return name
