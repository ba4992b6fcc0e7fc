"""Files in a bucket, read and written with no local copy in between."""

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, cast

from controller.support.storage import client, downloads, scratch
from controller.support.storage.base import Storage
from controller.support.storage.client import Client, Conflict, Stored
from controller.support.storage.ranges import RangeReader

_LISTING_LASTS_SECS = 0.5


class Bucket(Storage):
    """Makes requests for each call. A folder exists for as long as there is a file in it."""

    def __init__(self) -> None:
        self._client = Client()
        # Callers often ask about each file that they have just listed, and that needs no request.
        self._listed: dict[str, Stored] = {}
        self._listed_until = 0.0

    def version(self, path: str) -> tuple[int, int] | None:
        stored = self._find(path)
        return stored.version if stored else None

    def is_directory(self, path: str) -> bool:
        if self._just_listed(path):
            return False
        objects, folders = self._client.list_folder(path)
        return bool(objects or folders)

    def list_names(self, directory: str) -> list[str]:
        began = time.monotonic()
        objects, folders = self._client.list_folder(directory)
        ended = time.monotonic()
        listed = {stored.url: stored for stored in objects}
        self._listed = listed
        self._listed_until = ended + _LISTING_LASTS_SECS + (ended - began)
        downloads.drop(
            lambda copy: os.path.dirname(copy.url) == directory and listed.get(copy.url) != copy
        )
        return [os.path.basename(url) for url in {*listed, *folders}]

    def read(self, path: str) -> bytes:
        content, _ = self._client.get(path)
        return content

    def open_for_reading(self, path: str) -> BinaryIO:
        return cast(BinaryIO, RangeReader(self._require(path)))

    def write(self, path: str, content: bytes) -> None:
        self.forget_listing()
        self._client.put(path, content)

    def rename(self, source: str, target: str) -> None:
        self.upload(downloads.fetch(self._require(source)), target)
        self._client.delete(source)
        downloads.drop(lambda copy: copy.url == source)

    def make_directory(self, path: str) -> None:
        """Does nothing, since the folder comes with its first file."""

    def make_new_directory(self, path: str) -> bool:
        try:
            self._client.put_over(os.path.join(path, ".taken"), b"", expected=None)
        except Conflict:
            return False
        return True

    def remove(self, path: str) -> None:
        self.forget_listing()
        inside = [stored.url for stored in self._client.list_tree(path)]
        if inside:
            client.in_parallel(self._client.delete, inside)
        elif path != client.bucket_of(path):  # Google's store would delete the bucket itself.
            self._client.delete(path)

    def download(self, path: str, local_path: str) -> None:
        shutil.copyfile(downloads.fetch(self._require(path)), local_path)

    def upload(self, local_path: str, path: str) -> None:
        self.forget_listing()
        size = os.path.getsize(local_path)
        if client.is_small(size):
            self._client.put(path, Path(local_path).read_bytes())
        else:
            self._client.upload(local_path, path, size)

    def readable_folder(self, paths: Sequence[str]) -> str:
        versions = [self._require(path) for path in paths]
        return downloads.in_one_folder(client.in_parallel(downloads.fetch, versions))

    @contextlib.contextmanager
    def writable_folder(self, directory: str) -> Iterator[str]:
        folder = Path(scratch.new_folder())
        try:
            yield str(folder)
            for path in filter(Path.is_file, folder.rglob("*")):
                self.upload(str(path), os.path.join(directory, path.relative_to(folder)))
        finally:
            shutil.rmtree(folder)

    def forget_listing(self) -> None:
        self._listed = {}

    def _just_listed(self, path: str) -> Stored | None:
        return self._listed.get(path) if time.monotonic() < self._listed_until else None

    def _find(self, path: str) -> Stored | None:
        return self._just_listed(path) or self._client.find(path)

    def _require(self, path: str) -> Stored:
        stored = self._find(path)
        if stored is None:
            raise FileNotFoundError(errno.ENOENT, "There is no such object", path)
        return stored
