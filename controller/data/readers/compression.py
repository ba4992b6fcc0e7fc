"""Reads files that are compressed with GZIP or ZLIB, as TFRecord files may be."""

import gzip
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from controller.data.readers import cache, file_pool
from controller.errors import ConfigError

_GZIP = b"\x1f\x8b"
_ZLIB = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")  # There is one for each effort.
_BYTES_AT_ONCE = 1 << 20


def is_compressed(start: bytes) -> bool:
    """Returns whether a file that starts with these bytes looks compressed."""
    return start.startswith((_GZIP, *_ZLIB))


def first_bytes(start: bytes, count: int) -> bytes:
    """Decompresses up to `count` bytes from a file's start. Other kinds of file give none."""
    try:
        return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(start, count)  # 32 takes both.
    except zlib.error:
        return b""


def plain_copy(path: str, version: tuple[int, int]) -> str:
    """Returns the path of a decompressed copy in the cache, which is made if need be."""

    def write(copy: BinaryIO) -> None:
        copy.writelines(_decompressed(path, version))

    return cache.derived(("decompressed", path), version, write)


def _decompressed(path: str, version: tuple[int, int]) -> Iterator[bytes]:
    with file_pool.borrowed(path, version) as file:
        file.seek(0)
        is_gzip = file.read(len(_GZIP)) == _GZIP
        file.seek(0)
        try:
            yield from _from_gzip(file) if is_gzip else _from_zlib(file)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ConfigError(
                f"Cannot decompress {path}: {error}. Copy or write the file again."
            ) from error


def _from_gzip(file: BinaryIO) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=file, mode="rb") as plain:
        while content := plain.read(_BYTES_AT_ONCE):
            yield content


def _from_zlib(file: BinaryIO) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    while not stream.eof:
        compressed = stream.unconsumed_tail or file.read(_BYTES_AT_ONCE)
        content = stream.decompress(compressed, _BYTES_AT_ONCE)
        if not (compressed or content):
            raise EOFError("it is truncated")
        yield content
    if stream.unused_data or file.read(1):
        raise zlib.error("more follows the end of its stream")
