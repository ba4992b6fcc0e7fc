"""Tells whether another machine may hold the lock on a file."""

import os
from pathlib import Path

MOUNTS = Path("/proc/self/mountinfo")
LOCKS = Path("/proc/locks")
# The types of file system whose locks another machine may hold begin with these.
_ON_A_SERVER = ("nfs", "cifs", "smb", "lustre", "ceph", "gpfs", "beegfs", "wekafs", "fuse", "9p")


def is_on_a_server(path: str) -> bool:
    """Returns whether a path that exists is on a file system that machines share."""
    if not MOUNTS.exists():
        return False
    device = os.stat(path).st_dev
    wanted = f"{os.major(device)}:{os.minor(device)}"
    for line in os.fsdecode(MOUNTS.read_bytes()).splitlines():
        mount, _, file_system = line.partition(" - ")
        if mount.split()[2] == wanted:
            return file_system.startswith(_ON_A_SERVER)
    return False


def is_locked_from_here(path: str) -> bool:
    """Returns whether the kernel lists an exclusive lock on a file, for a process of its own."""
    try:
        status = os.stat(path)
        listed = LOCKS.read_text()
    except OSError:
        return False
    wanted = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    locks = (line.split() for line in listed.splitlines())
    return any(wanted in fields and "WRITE" in fields for fields in locks)
