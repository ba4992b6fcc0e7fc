"""Tells what kind of file system a path is on."""

import os
from pathlib import Path

MOUNTS = Path("/proc/self/mountinfo")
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
