"""A run in a bucket, as the process that holds its lease reads and writes it."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from controller.support.storage import client, downloads, upload_plan
from controller.support.storage.base import Storage
from controller.support.storage.client import Client, Conflict
from controller.support.storage.lease import Lease
from controller.support.storage.uploader import Uploader
from controller.support.storage.working_copy import WorkingCopy


class Mirror(Storage):
    """Writes to a local folder, from which `uploader` sends the changes in the background.

    Only reading a file that is not here yet waits for the store. Once the uploader has given up,
    every call raises its RunError, which is how the run comes to end.
    """

    def __init__(self, root: str, leases: Sequence[Lease], *, follows_others: bool) -> None:
        self._copy = WorkingCopy(root)
        self.uploader = Uploader(self._copy, leases, follows_others)

    def close(self) -> None:
        """Waits for the upload, and removes the local folder."""
        try:
            self.uploader.close()
        finally:
            self._copy.close()

    def version(self, path: str) -> tuple[int, int] | None:
        with self._locked(path) as local:
            if os.path.isfile(local):
                found = os.stat(local)
                return found.st_size, found.st_mtime_ns
            stored = self._copy.stored(path)
            return stored.version if stored else None

    def is_directory(self, path: str) -> bool:
        with self._locked(path) as local:
            return os.path.isdir(local) or bool(self._copy.stored_below(path))

    def list_names(self, directory: str) -> list[str]:
        with self._locked(directory) as local:
            names = set(os.listdir(local) if os.path.isdir(local) else ())
            for url in self._copy.stored_below(directory):
                names.add(url.removeprefix(f"{directory}/").partition("/")[0])
            return list(names)

    def read(self, path: str) -> bytes:
        return Path(self._fetched(path)).read_bytes()

    def open_for_reading(self, path: str) -> BinaryIO:
        return open(self._fetched(path), "rb", buffering=0)

    def write(self, path: str, content: bytes) -> None:
        with self._drafting(path) as draft:
            Path(draft).write_bytes(content)

    def append(self, path: str, content: bytes) -> None:
        with open(self.local_file(path), "ab") as file, self._locked(path):
            file.write(content)
            file.flush()

    def rename(self, source: str, target: str) -> None:
        if self.version(source):
            local_source = self.local_file(source)
            with self._locked(target) as local_target:
                self._move(local_source, local_target, target)
                self._note_removal([source])
        elif self.is_directory(source):
            for name in self.list_names(source):
                self.rename(os.path.join(source, name), os.path.join(target, name))
            self.remove(source)
        else:
            raise FileNotFoundError(errno.ENOENT, "There is no such file", source)

    def make_directory(self, path: str) -> None:
        with self._locked(path) as local:
            os.makedirs(local, exist_ok=True)

    def remove(self, path: str) -> None:
        copy = self._copy
        with self._locked(path) as local:
            self._note_removal([path, *copy.local_files(path), *copy.stored_below(path)])
            if os.path.isdir(local):
                shutil.rmtree(local)
            elif os.path.exists(local):
                os.remove(local)

    def download(self, path: str, local_path: str) -> None:
        shutil.copyfile(self._fetched(path), local_path)

    def upload(self, local_path: str, path: str) -> None:
        with self._drafting(path) as draft:
            shutil.copyfile(local_path, draft)

    def readable_folder(self, paths: Sequence[str]) -> str:
        return downloads.in_one_folder(client.in_parallel(self._fetched, paths))

    def writable_folder(self, directory: str) -> contextlib.AbstractContextManager[str]:
        self.make_directory(directory)
        return contextlib.nullcontext(self._copy.local_path(directory))

    def local_file(self, path: str) -> str:
        """Returns a local path at which a file may be appended to. It need not exist yet."""
        self.make_directory(os.path.dirname(path))
        local = self._copy.local_path(path)
        if not os.path.exists(local) and self.version(path):
            self.upload(self._fetched(path), path)
        return local

    def _fetched(self, path: str) -> str:
        """Returns the path of a local file with the content of `path`."""
        with self._locked(path) as local:
            if os.path.isfile(local):
                return local
            stored = self._copy.stored(path)
        if stored:
            with contextlib.suppress(Conflict):
                return downloads.fetch(stored)
            stored = Client().find(path)  # Another process has replaced it since the listing.
        if stored is None:
            raise FileNotFoundError(errno.ENOENT, "There is no such file", path)
        return downloads.fetch(stored)

    @contextlib.contextmanager
    def _drafting(self, path: str) -> Iterator[str]:
        """Yields a local file to fill, which then becomes `path` at once."""
        with self._locked(self._copy.root) as root:
            descriptor, draft = tempfile.mkstemp(dir=root, prefix=".", suffix=".draft")
        os.close(descriptor)
        try:
            yield draft
            with self._locked(path) as local:
                self._move(draft, local, path)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _move(self, local_source: str, local_target: str, url: str) -> None:
        os.makedirs(os.path.dirname(local_target), exist_ok=True)
        os.replace(local_source, local_target)
        if upload_plan.is_manifest(url):
            self.uploader.hurry()
            self._copy.drop_old_tensors()

    def _note_removal(self, urls: Sequence[str]) -> None:
        self._copy.removed.update(urls)
        for url in urls:
            self._copy.sent.pop(url, None)

    @contextlib.contextmanager
    def _locked(self, path: str) -> Iterator[str]:
        """Yields the local path for a URL, while no snapshot can be taken."""
        self.uploader.check()
        with self._copy.lock:
            yield self._copy.local_path(path)
