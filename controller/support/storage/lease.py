"""A lease: the right to write to a run in a bucket, which lapses unless it is renewed.

It is one small object, and every write to it is conditional. So of two processes that want it, one
gets it, and a holder that has lost it cannot renew it.
"""

import contextlib
import dataclasses
import json
import logging
import threading
import time
import uuid
from collections.abc import Iterator

from controller.errors import ConfigError, RunError
from controller.support.storage.client import Client, Conflict, Stored, bucket_of
from controller.support.threads import Ticker

LEASE_SECS = 20.0
_RENEWALS_PER_LEASE = 5
_POLL_SECS = 0.5
_CLOCK_TICK_SECS = 1  # A store gives times in whole seconds.

_log = logging.getLogger("epicycle")
_checked_buckets: set[str] = set()


@dataclasses.dataclass(frozen=True)
class _Record:
    """A lease as the bucket has it. One that has been given up has no holder."""

    stored: Stored
    holder: str | None
    secs: float


class Lease:
    """A lease that this process holds. Make it with `held`.

    Attributes:
      client: Gives up on a request before the lease could have lapsed, so is the one to write with.
      is_lost: Whether another process has been seen to have taken it.
    """

    def __init__(self, url: str) -> None:
        self.secs = LEASE_SECS
        self.client = Client(retry_secs=self.secs / 4)
        self.is_lost = False
        self._url = url
        self._holder = uuid.uuid4().hex
        self._stored: Stored | None = None
        self._renewed_at = (0.0, 0.0)
        self._writing = threading.RLock()

    def try_to_take(self, earlier: Stored | None) -> bool:
        """Writes the lease over its `earlier` version, and returns False if another was first."""
        self._stored = earlier
        return self._write(self._holder, Client())

    def renew(self) -> None:
        """Extends the lease. Raises a RunError if it is lost, or an OSError if it cannot tell."""
        with self._writing:
            self.is_lost = self.is_lost or not self._write(self._holder, self.client)
        self.require_not_lost()

    def confirm(self) -> None:
        """Returns only if the lease will outlast a request that is made now."""
        self.require_not_lost()
        if self._is_half_spent():
            with self._writing:
                if self._is_half_spent():  # Another thread may have been renewing it.
                    self.renew()

    def require_not_lost(self) -> None:
        if self.is_lost:
            directory = self._url.rpartition("/")[0]
            raise RunError(
                f"Another process has taken over {directory}, since this one did not renew its "
                f"lease for {self.secs:g} s. This one writes nothing more."
            )

    def give_up(self) -> None:
        """Frees the lease at once. It is not deleted, since a deletion has no condition."""
        try:
            with self._writing:
                if not self.is_lost:
                    self._write(None, self.client)
        except OSError as error:
            _log.warning("Could not free %s, which will lapse by itself: %s", self._url, error)

    def require_conditional_writes(self) -> None:
        """Refuses a store that takes a write whose condition does not hold."""
        bucket = bucket_of(self._url)
        if bucket in _checked_buckets:
            return
        outdated = Stored(self._url, etag=f'"{"0" * 32}"', size=0, generation="1")
        for expected in (None, outdated):
            with contextlib.suppress(Conflict):
                self._stored = Client().put_over(self._url, self._content(None), expected)
                raise ConfigError(
                    f"The store of {bucket} ignores the conditions of a write, so nothing would "
                    "stop a second trainer. Upgrade it, or train in a folder."
                )
        _checked_buckets.add(bucket)

    def _is_half_spent(self) -> bool:
        # The first clock stands still while the machine sleeps, and the second may be set back.
        age = max(now - then for now, then in zip(_clocks(), self._renewed_at, strict=True))
        return age > self.secs / 2

    def _write(self, holder: str | None, client: Client) -> bool:
        """Writes the lease, and returns False if another process has written it meanwhile."""
        began = _clocks()
        while True:
            try:
                self._stored = client.put_over(self._url, self._content(holder), self._stored)
            except Conflict:
                # An earlier write of ours may have arrived, although its answer did not.
                found = _read(self._url, client)
                if found is None or found.holder != self._holder:
                    return False
                self._stored = found.stored
            else:
                self._renewed_at = began
                return True

    def _content(self, holder: str | None) -> bytes:
        # A store may tell versions apart by their content alone, so no two are the same.
        content = {"holder": holder, "secs": self.secs, "write": uuid.uuid4().hex}
        return json.dumps(content).encode()


@contextlib.contextmanager
def held(url: str, refusal: Exception) -> Iterator[Lease]:
    """Takes a lease, and renews it in the background. Raises `refusal` if a live process has it."""
    lease = Lease(url)
    while not lease.try_to_take(wait_until_free(url, refusal)):
        pass  # Another process was first, and the next look shows whether it is alive.

    def renew_unless_lost() -> None:
        # Whoever writes next is told of a loss, by `confirm`.
        with contextlib.suppress(RunError):
            lease.renew()

    try:
        lease.require_conditional_writes()
        with Ticker("lease", lease.secs / _RENEWALS_PER_LEASE, renew_unless_lost):
            yield lease
    finally:
        lease.give_up()


def wait_until_free(url: str, refusal: Exception) -> Stored | None:
    """Waits until a dead holder's lease has lapsed, and returns its object if there is one.

    Only a renewal shows that the holder is alive, and then it raises `refusal`.
    """
    first = _read(url, Client())
    if first is None or first.holder is None:
        return first.stored if first else None
    secs_left = first.stored.modified + first.secs + _CLOCK_TICK_SECS - _time_at_the_store(url)
    secs_left = min(secs_left, first.secs)
    if secs_left > 0:
        _log.info("Waiting up to %.0f s to see whether the holder of %s is alive.", secs_left, url)
    deadline = time.monotonic() + secs_left
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECS)
        now = _read(url, Client())
        if now is None or now.holder is None:
            return now.stored if now else None
        if now.stored != first.stored:
            raise refusal
    return first.stored


def seems_held(url: str) -> bool:
    """Returns whether a lease has been renewed lately by this machine's clock. It only reads."""
    found = _read(url, Client())
    if found is None or found.holder is None:
        return False
    return time.time() < found.stored.modified + found.secs + _CLOCK_TICK_SECS


def _read(url: str, client: Client) -> _Record | None:
    try:
        content, stored = client.get(url)
    except FileNotFoundError:
        return None
    if not content:  # It is the lock file of a run that was copied from a disk.
        return _Record(stored, holder=None, secs=LEASE_SECS)
    try:
        fields = json.loads(content)
        return _Record(stored, fields["holder"], float(fields["secs"]))
    except (ValueError, KeyError, TypeError):  # It lapses like any other.
        return _Record(stored, holder="unknown", secs=LEASE_SECS)


def _time_at_the_store(url: str) -> float:
    """Reads the store's clock from a new object, since this machine's may be wrong."""
    client = Client()
    probe = f"{url}.{uuid.uuid4().hex}"
    client.put(probe, b"")
    _, stored = client.get(probe)
    client.delete(probe)
    return stored.modified


def _clocks() -> tuple[float, float]:
    return time.monotonic(), time.time()
