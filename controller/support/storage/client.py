"""Makes requests to a bucket, and turns the client library's errors into OSErrors."""

import contextlib
import dataclasses
import errno
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from controller.errors import ConfigError
from controller.support import threads
from controller.support.storage import connections

RETRY_SECS = 30.0
_REQUESTS_AT_ONCE = 8
_PART_BYTES = 16 << 20
_MAX_PARTS = 9000  # S3 takes 10,000.
_PARTS_AT_ONCE = 4
_STATUS = re.compile(r"status code: (\d{3})([\w ]*)")

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Conflict(OSError):
    """An object is not the version that a request was meant for."""


@dataclasses.dataclass(frozen=True)
class Stored:
    """One version of an object.

    Attributes:
      etag: What the store tells this version from others by.
      modified: When it was written, in whole seconds by the store's clock, if that is known.
      generation: What Google's store takes in place of the `etag`. A listing does not have it.
    """

    url: str
    etag: str
    size: int
    modified: int = dataclasses.field(default=0, compare=False)
    generation: str | None = dataclasses.field(default=None, compare=False)

    @property
    def version(self) -> tuple[int, int]:
        """Its size and time. The nanoseconds tell two versions of the same second apart."""
        return self.size, self.modified * 10**9 + zlib.crc32(self.etag.encode()) % 10**9


class Client:
    """Makes requests by URL, and tries one that fails again for up to `retry_secs`."""

    def __init__(self, retry_secs: float | None = None) -> None:
        self._retry_secs = retry_secs

    def find(self, url: str) -> Stored | None:
        """Returns what the store says of an object, or None if there is none."""
        try:
            with self._request(url) as (store, key):
                return _stored(url, store.head(key)) if key else None
        except FileNotFoundError:
            return None

    def list_folder(self, url: str) -> tuple[list[Stored], list[str]]:
        """Returns the objects that are directly in a folder, and the URLs of the folders in it."""
        with self._request(url) as (store, key):
            listing = store.list_with_delimiter(key or None)
        folders = [f"{bucket_of(url)}/{folder}" for folder in listing["common_prefixes"]]
        return _listed(url, listing["objects"]), folders

    def list_tree(self, url: str) -> list[Stored]:
        """Returns the objects in a folder, at any depth."""
        with self._request(url) as (store, key):
            found = _listed(url, store.list(key or None).collect())
        folders = {stored.url.rpartition("/")[0] for stored in found}
        return [stored for stored in found if stored.url not in folders]

    def get(self, url: str) -> tuple[bytes, Stored]:
        with self._request(url) as (store, key):
            response = store.get(key)
            stored = _stored(url, response.meta)
            return bytes(response.bytes()), stored

    def get_range(self, stored: Stored, start: int, end: int) -> bytes:
        """Returns some bytes of this version, or raises Conflict if it has been replaced."""
        with self._request(stored.url) as (store, key):
            options = {"range": (start, end), "if_match": stored.etag}
            return bytes(store.get(key, options=options).bytes())

    def download(self, stored: Stored, local_path: str) -> None:
        """Copies this version to a file, or raises Conflict if it has been replaced."""

        def fetch_part(start: int) -> None:
            content = self.get_range(stored, start, min(start + _PART_BYTES, stored.size))
            with open(local_path, "r+b") as file:
                file.seek(start)
                file.write(content)

        with open(local_path, "wb"):
            in_parallel(fetch_part, range(0, stored.size, _PART_BYTES), at_once=_PARTS_AT_ONCE)

    def put(self, url: str, content: bytes) -> Stored:
        return self._put(url, content, mode="overwrite")

    def put_over(self, url: str, content: bytes, expected: Stored | None) -> Stored:
        """Writes an object, or raises Conflict unless it is as `expected`. None means absent."""
        if expected is None:
            return self._put(url, content, mode="create")
        if url.startswith("s3://"):
            return self._put(url, content, mode={"e_tag": expected.etag})
        found = expected if expected.generation else self.find(url)
        if found is None or found != expected:
            raise Conflict(errno.EAGAIN, "It has been replaced")
        return self._put(url, content, mode={"version": found.generation})

    def upload(
        self, local_path: str, url: str, size: int, check: Callable[[], None] = lambda: None
    ) -> Stored:
        """Writes the first `size` bytes of a file to an object, in parts.

        Args:
          check: Called before each part and after the last. If it raises, nothing is written.
        """
        part_bytes = max(_PART_BYTES, size // _MAX_PARTS)

        def parts() -> Iterator[bytes]:
            with open(local_path, "rb") as file:
                for start in range(0, size, part_bytes):
                    check()
                    yield file.read(min(part_bytes, size - start))
            check()

        with self._request(url) as (store, key):
            result = store.put(key, parts(), chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)
        return Stored(url, _quoted(result["e_tag"]), size, generation=result["version"])

    def delete(self, url: str) -> None:
        """Deletes an object, if it is there."""
        with contextlib.suppress(FileNotFoundError), self._request(url) as (store, key):
            store.delete(key)

    def _put(self, url: str, content: bytes, mode: object) -> Stored:
        with self._request(url) as (store, key):
            result = store.put(key, content, mode=mode, use_multipart=False)
        return Stored(url, _quoted(result["e_tag"]), len(content), generation=result["version"])

    @contextlib.contextmanager
    def _request(self, url: str) -> Iterator[tuple[Any, str]]:
        """Yields the library's client of a URL's bucket, and the URL's key there."""
        bucket = bucket_of(url)
        store = connections.connect(bucket, self._retry_secs or RETRY_SECS)
        from obstore import exceptions

        key = url[len(bucket) + 1 :]
        if key and not {"", ".", ".."}.isdisjoint(key.split("/")):
            raise ConfigError(f"A path in a bucket cannot have '//', '.' or '..', as {url} has.")
        try:
            yield store, key
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "There is no such object", url) from None
        except (exceptions.PreconditionError, exceptions.AlreadyExistsError):
            raise Conflict(errno.EAGAIN, "It has been replaced") from None
        except exceptions.BaseError as error:
            raise _as_os_error(error, bucket) from None


def is_small(size: int) -> bool:
    """Returns whether an object is best written by one request."""
    return size <= _PART_BYTES


def bucket_of(url: str) -> str:
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.partition('/')[0]}"


def in_parallel(
    request: Callable[[_Item], _Result], items: Iterable[_Item], at_once: int = _REQUESTS_AT_ONCE
) -> list[_Result]:
    """Makes a request for each item. After a failure it begins no more, and raises that."""
    items = list(items)
    if len(items) <= 1:
        return [request(item) for item in items]
    with threads.executor("request", at_once) as executor:
        return list(executor.map(request, items))


def _stored(url: str, meta: Any) -> Stored:
    return Stored(
        url=url,
        etag=_quoted(meta["e_tag"]),
        size=meta["size"],
        modified=int(meta["last_modified"].timestamp()),
        generation=meta["version"],
    )


def _listed(folder: str, listing: Iterable[Any]) -> list[Stored]:
    """Returns a listing's objects, without the empty one by which some tools mark a folder."""
    found = (_stored(f"{bucket_of(folder)}/{meta['path']}", meta) for meta in listing)
    return [stored for stored in found if stored.url != folder]


def _quoted(etag: str) -> str:
    """Puts an ETag in quotes, which some stores leave out in a listing."""
    return '"' + etag.strip('"') + '"'


def _as_os_error(error: Exception, bucket: str) -> Exception:
    """Returns an error that says briefly what the store answered, and whether that will last."""
    text = str(error).partition("\n\nDebug source")[0]
    status = _STATUS.search(text)
    code = re.search(r"<Code>(\w+)</Code>", text)
    if status is None:
        if "redirect" in text:
            return ConfigError(f"{bucket} is in another region. Set AWS_REGION to that.")
        cause = text.splitlines()[0].rpartition(" - ")[2]
        return OSError(errno.EHOSTUNREACH, f"The store does not answer ({cause})")
    answer = code[1] if code else f"{status[1]}{status[2]}"
    if status[1] == "404":
        return ConfigError(f"There is no bucket {bucket}. Make it, or check its name.")
    if status[1] in ("400", "401", "403") and answer != "RequestTimeout":
        return PermissionError(
            errno.EACCES, f"The store refuses ({answer}). Check the credentials and their rights"
        )
    return OSError(errno.EIO, f"The store has failed ({answer})")
