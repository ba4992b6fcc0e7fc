"""Sends a working copy's changes to its bucket in the background, and fetches those of others.

It works in rounds. Each takes the run as it is at one moment, so on a slow store it passes over
the checkpoints that have been pruned meanwhile, and never falls further behind.
"""

import functools
import logging
import shutil
import threading
import time
from collections.abc import Callable, Sequence

from controller.errors import RunError
from controller.support import threads
from controller.support.storage import client, downloads, scratch, upload_plan
from controller.support.storage.client import Client, Conflict, Stored
from controller.support.storage.lease import Lease
from controller.support.storage.working_copy import Change, WorkingCopy

# Without a new checkpoint, the curves and run.json go up this often.
ROUND_SECS = 5.0
# Google's store takes about one write a second to an object.
PAUSE_SECS = 1.1
GIVE_UP_SECS = 300.0
_MAX_LISTINGS = 5

_log = logging.getLogger("epicycle")


class Uploader:
    """Keeps a bucket up to date for as long as the `leases` are held.

    Args:
      follows_others: Whether another process may write to the run, as a separate evaluator does.
    """

    def __init__(self, copy: WorkingCopy, leases: Sequence[Lease], follows_others: bool) -> None:
        self._copy = copy
        self._leases = leases
        self._client = leases[0].client
        self._follows_others = follows_others
        self._failure: Exception | None = None
        self._failing_since: float | None = None
        self._round_ended = -PAUSE_SECS
        self._one_at_a_time = threading.Lock()
        self._is_wanted = threading.Event()
        self._is_closed = threading.Event()
        self.refresh(also_events=True)
        self._thread = threads.start("uploader", self._work)

    def hurry(self) -> None:
        """Has the next round begin as soon as it may."""
        self._is_wanted.set()

    def check(self) -> None:
        """Raises if a lease is lost, or the store has been given up on."""
        for lease in self._leases:
            lease.require_not_lost()
        if self._failure:
            raise self._failure

    def flush(self) -> None:
        """Returns once the bucket has all that has been written, or raises."""
        while not self._try_round():
            pass

    def close(self) -> None:
        """Ends the background work, and sends what is left."""
        self._is_closed.set()
        self._is_wanted.set()
        self._thread.join()
        self.flush()

    def refresh(self, *, also_events: bool = False) -> None:
        """Lists the bucket again, and fetches the run's records so that no reader has to wait."""
        with self._one_at_a_time:
            self._refresh(also_events=also_events)

    def _work(self) -> None:
        try:
            self._is_closed.wait(PAUSE_SECS)
            while not self._is_closed.is_set():
                self._is_wanted.clear()
                if self._try_round(lists=self._follows_others):
                    self._is_wanted.wait(ROUND_SECS)
        except Exception as failure:
            self._failure = failure

    def _try_round(self, *, lists: bool = False) -> bool:
        """Makes one round, and returns False if it has to be tried again."""
        with self._one_at_a_time:
            self.check()
            time.sleep(max(self._round_ended + PAUSE_SECS - time.monotonic(), 0))
            try:
                # A request that failed may have arrived all the same.
                if lists or self._failing_since is not None:
                    self._refresh()
                self._send_changes()
            except OSError as error:
                self._round_ended = time.monotonic()
                self._note_failure(error)
                return False
            if self._failing_since is not None:
                _log.info("%s is up to date again.", self._copy.root)
            self._failing_since = None
            return True

    def _note_failure(self, error: OSError) -> None:
        root = self._copy.root
        cause = error.strerror or error
        if self._failing_since is None:
            self._failing_since = time.monotonic()
            _log.warning("Cannot upload to %s: %s. Trying for %g s.", root, cause, GIVE_UP_SECS)
        elif time.monotonic() - self._failing_since > GIVE_UP_SECS:
            self._failure = RunError(
                f"Could not upload to {root} for {GIVE_UP_SECS:g} s: {cause}.\nThe checkpoints "
                "that are there are whole, and the next launch resumes from the newest."
            )

    def _refresh(self, *, also_events: bool = False) -> None:
        copy = self._copy
        for _ in range(_MAX_LISTINGS):
            listing = {stored.url: stored for stored in Client().list_tree(copy.root)}
            records = [
                stored
                for url, stored in listing.items()
                if url not in copy.sent and _is_record(url.removeprefix(copy.root), also_events)
            ]
            try:
                client.in_parallel(downloads.fetch, records)
                break
            except (Conflict, FileNotFoundError):
                continue  # Its writer has moved on, and so has the listing.
        copy.take_listing(listing)

    def _send_changes(self) -> None:
        outbox = scratch.new_folder()
        try:
            changes, removed = self._copy.snapshot(outbox)
            for stage in upload_plan.stages(changes, removed, set(self._copy.in_bucket)):
                requests: list[Callable[[], None]] = [
                    *(functools.partial(self._upload, url, changes[url]) for url in stage.uploads),
                    *(functools.partial(self._mark, url) for url in stage.markers),
                    *(functools.partial(self._delete, url) for url in stage.deletions),
                ]
                client.in_parallel(lambda request: request(), requests)
            if changes:
                self._round_ended = time.monotonic()
        finally:
            shutil.rmtree(outbox)

    def _upload(self, url: str, change: Change) -> None:
        size = change.stamp.size
        if client.is_small(size):
            with open(change.path, "rb") as file:
                stored = self._put(url, file.read(size))
        else:
            self._confirm_leases()
            stored = self._client.upload(change.path, url, size, check=self._confirm_leases)
        with self._copy.lock:
            self._copy.in_bucket[url] = stored
            self._copy.sent[url] = change.stamp

    def _mark(self, url: str) -> None:
        # It counts as removed from the start, so that it goes even if this round fails.
        try:
            stored = self._put(url, b"")
        finally:
            with self._copy.lock:
                self._copy.removed.add(url)
        with self._copy.lock:
            self._copy.in_bucket[url] = stored

    def _delete(self, url: str) -> None:
        self._confirm_leases()
        self._client.delete(url)
        with self._copy.lock:
            self._copy.in_bucket.pop(url, None)
            self._copy.sent.pop(url, None)
        downloads.drop(lambda copy: copy.url == url)

    def _put(self, url: str, content: bytes) -> Stored:
        """Writes over the version that is known, so a late request replaces no successor's file."""
        self._confirm_leases()
        try:
            return self._client.put_over(url, content, self._copy.in_bucket.get(url))
        except Conflict:
            found = self._client.find(url)
        # If the leases still hold after that look, the other version was no successor's.
        for lease in self._leases:
            lease.renew()
        return self._client.put_over(url, content, found)

    def _confirm_leases(self) -> None:
        for lease in self._leases:
            lease.confirm()


def _is_record(path: str, also_events: bool) -> bool:
    """Returns whether the file at this path within a run is one that each launch reads."""
    *folders, name = path.lstrip("/").split("/")
    if not folders:
        return name.endswith((".json", ".jsonl", ".gin"))
    is_log = name == "metrics.jsonl" or (also_events and name.startswith("events.out.tfevents."))
    return len(folders) == 1 and is_log
