"""Stands in for a function of the C library, where TensorFlow's own libraries call it.

A shared library calls such a function through a table of addresses, which the dynamic linker has
filled in. This module changes one entry of that table for a while, in memory. It reads 64-bit
little-endian ELF files, which is what TensorFlow's builds for Linux are.
"""

import contextlib
import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

_LIBRARIES = ("libtensorflow", "libgrpc")  # Some builds keep gRPC in a library of its own.
_MAPS = Path("/proc/self/maps")
_SECTION = struct.Struct("<4xI16xQQI20x")
_RELOCATIONS = 4  # The type of a section that lists the table's entries.
_RELOCATION = np.dtype([("address", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_SYMBOL = np.dtype([("name", "<u4"), ("info", "<u2"), ("section", "<u2"), ("rest", "V16")])
_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}


class _Section(NamedTuple):
    """A part of an ELF file. `link` is the number of the section that it refers to."""

    type: int
    offset: int
    size: int
    link: int


class _Mapping(NamedTuple):
    """A range of this process's memory, and the file that it comes from, if any."""

    start: int
    end: int
    protection: int
    path: str


@contextlib.contextmanager
def replacing(function_name: str, replacement: int) -> Iterator[int]:
    """Has TensorFlow call the C function at the address `replacement` within the block.

    It yields how many entries it has changed. No other library is affected.
    """
    entries = _entries_for(function_name)
    with contextlib.ExitStack() as undo:
        for entry in entries:
            undo.callback(_write, entry, ctypes.c_uint64.from_address(entry).value)
            _write(entry, replacement)
        yield len(entries)


def _entries_for(function_name: str) -> list[int]:
    """Returns each place in memory where one of the libraries keeps the function's address."""
    starts: dict[str, int] = {}
    for mapping in _mappings():  # They come in order of address.
        if os.path.basename(mapping.path).startswith(_LIBRARIES):
            starts.setdefault(mapping.path, mapping.start)
    return [
        start + offset
        for path, start in starts.items()
        for offset in _offsets_in(path, function_name)
    ]


def _offsets_in(path: str, function_name: str) -> Iterator[int]:
    """Yields the entries for a function that a library imports, as offsets from its start."""
    wanted = function_name.encode() + b"\0"
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:

        def read(section: _Section) -> bytes:
            return image[section.offset : section.offset + section.size]

        sections = _sections_of(image)
        for section in sections:
            if section.type != _RELOCATIONS:
                continue
            symbols = np.frombuffer(read(sections[section.link]), _SYMBOL)
            names_at = sections[sections[section.link].link].offset
            relocations = np.frombuffer(read(section), _RELOCATION)
            for number in np.flatnonzero(symbols["section"] == 0):  # Those that it imports.
                name_at = names_at + int(symbols["name"][number])
                if image[name_at : name_at + len(wanted)] == wanted:
                    yield from relocations["address"][relocations["symbol"] == number].tolist()


def _sections_of(image: mmap.mmap) -> list[_Section]:
    first, count = struct.unpack_from("<40xQ12xH", image)  # The file's header says where they are.
    headers = image[first : first + count * _SECTION.size]
    return [_Section(*fields) for fields in _SECTION.iter_unpack(headers)]


def _mappings() -> Iterator[_Mapping]:
    if not _MAPS.exists():  # This is not Linux.
        return
    for line in os.fsdecode(_MAPS.read_bytes()).splitlines():
        span, permissions, _, _, _, *path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        protection = sum(_PROTECTIONS.get(letter, 0) for letter in permissions)
        yield _Mapping(start, end, protection, "".join(path))


def _write(entry: int, address: int) -> None:
    """Writes an address into a table, which the linker has usually made read-only."""
    usual = next(each.protection for each in _mappings() if each.start <= entry < each.end)
    _protect(entry, usual | mmap.PROT_WRITE)
    ctypes.c_uint64.from_address(entry).value = address
    _protect(entry, usual)


def _protect(address: int, protection: int) -> None:
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), protection):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
