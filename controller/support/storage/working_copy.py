"""What the writer of a run in a bucket knows: its own changes, and the bucket's files."""

import dataclasses
import os
import shutil
import threading
from collections.abc import Iterator
from typing import NamedTuple

from controller.support.storage import downloads, scratch, upload_plan
from controller.support.storage.client import Stored


class Stamp(NamedTuple):
    """What tells one version of a local file from the next."""

    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: str) -> "Stamp":
        found = os.stat(path)
        return cls(found.st_ino, found.st_size, found.st_mtime_ns)


@dataclasses.dataclass(frozen=True)
class Change:
    """A file to upload. It is the first `stamp.size` bytes of `path`, since a log may grow."""

    path: str
    stamp: Stamp


class WorkingCopy:
    """The files that were written here, laid over a listing of the bucket. It makes no requests.

    Hold `lock` to change a local file, or to use an attribute.

    Attributes:
      in_bucket: By URL, the objects that the bucket has as far as is known.
      removed: The URLs that were removed here. A local file of the same name overrides that.
      sent: By URL, the version of the local file that the bucket has.
    """

    def __init__(self, root: str) -> None:
        self.root = root
        self.lock = threading.RLock()
        self.in_bucket: dict[str, Stored] = {}
        self.removed: set[str] = set()
        self.sent: dict[str, Stamp] = {}
        self._folder = scratch.new_folder()

    def local_path(self, url: str) -> str:
        """Returns where a file or a folder of the run is, once it has been written here."""
        return self._folder + url.removeprefix(self.root)

    def local_files(self, directory: str) -> Iterator[str]:
        """Yields the URLs of the files below a directory that were written here."""
        for folder, _, names in os.walk(self.local_path(directory)):
            url = self.root + folder.removeprefix(self._folder)
            yield from (os.path.join(url, name) for name in names)

    def stored(self, url: str) -> Stored | None:
        """Returns the bucket's version of a file, unless that has been removed here."""
        return None if url in self.removed else self.in_bucket.get(url)

    def stored_below(self, directory: str) -> list[str]:
        """Returns the URLs of the bucket's files below a directory, but for those removed here."""
        below = (url for url in self.in_bucket if url.startswith(f"{directory}/"))
        return [url for url in below if url not in self.removed]

    def snapshot(self, outbox: str) -> tuple[dict[str, Change], set[str]]:
        """Returns the changed files and the removed objects, as they are at one moment.

        Each file gets a second name in `outbox`, so that training may replace or prune it.
        """
        changes = {}
        with self.lock:
            local = upload_plan.finished(list(self.local_files(self.root)))
            for number, url in enumerate(local):
                path = self.local_path(url)
                if os.path.exists(path) and Stamp.of(path) != self.sent.get(url):
                    link = os.path.join(outbox, str(number))
                    os.link(path, link)
                    changes[url] = Change(link, Stamp.of(link))
            self.removed = self.removed.intersection(self.in_bucket).difference(local)
            return changes, set(self.removed)

    def take_listing(self, listing: dict[str, Stored]) -> None:
        """Replaces the listing of the bucket with a newer one."""
        with self.lock:
            earlier = self.in_bucket
            self.in_bucket = listing
            for url in filter(self._is_unchanged, list(self.sent)):
                if listing.get(url) == earlier.get(url):
                    continue
                del self.sent[url]
                # Both a trainer and its evaluator write best.json, and the later version holds.
                if url.endswith(".json"):
                    os.remove(self.local_path(url))
        # A reader may still be using the earlier listing.
        known = {*earlier.values(), *listing.values()}
        downloads.drop(lambda copy: copy.url.startswith(f"{self.root}/") and copy not in known)

    def drop_old_tensors(self) -> None:
        """Removes the older checkpoints' tensors that the bucket has, if they take much room."""
        with self.lock:
            for stored in downloads.surplus(self._uploaded()):
                if self._is_unchanged(stored.url):
                    os.remove(self.local_path(stored.url))
                    del self.sent[stored.url]

    def close(self) -> None:
        """Removes the local folder. What the bucket has of it is kept among the downloads."""
        with self.lock:
            for stored in self._uploaded():
                if self._is_unchanged(stored.url):
                    downloads.adopt(stored, self.local_path(stored.url))
            shutil.rmtree(self._folder)

    def _uploaded(self) -> list[Stored]:
        """Returns the objects that were sent from here, in the order in which they were written."""
        urls = self.sent.keys() & self.in_bucket.keys()
        oldest_first = sorted(urls, key=lambda url: self.sent[url].modified_ns)
        return [self.in_bucket[url] for url in oldest_first]

    def _is_unchanged(self, url: str) -> bool:
        path = self.local_path(url)
        return os.path.isfile(path) and Stamp.of(path) == self.sent[url]
