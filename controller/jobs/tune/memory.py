"""Reads from Linux how much memory is free, and how much a process has taken."""

import re
from pathlib import Path

GB = 10**9

_CGROUPS = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    """Returns the memory that a new process could take, within any container's or job's limit."""
    of_machine = _sum_of_fields(Path("/proc/meminfo").read_text(), "MemAvailable")
    return min([of_machine, *_free_in_cgroups()])


def bytes_held_by(pid: int) -> int:
    """Returns a process's own memory. Files that it has mapped do not count, since they can go."""
    return _sum_of_fields(Path(f"/proc/{pid}/status").read_text(), "RssAnon|RssShmem")


def volunteer_to_be_killed() -> None:
    """Makes this process the kernel's first choice, should the machine run out of memory."""
    score = Path("/proc/self/oom_score_adj")
    if score.exists():
        score.write_text("1000")


def _sum_of_fields(text: str, names: str) -> int:
    kilobytes = re.findall(rf"(?m)^(?:{names}):\s+(\d+) kB", text)
    return 1024 * sum(map(int, kilobytes))


def _free_in_cgroups() -> list[int]:
    """Returns what is left under each limit of this process's control group and its parents."""
    free = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:  # Version 2 has one tree for all controllers.
                free += _free_in(_CGROUPS / folder, "memory.max", used="anon")
            elif "memory" in controllers.split(","):
                free += _free_in(_CGROUPS / "memory" / folder, "memory.limit_in_bytes", "total_rss")
    return free


def _free_in(folder: Path, limit_file: str, used: str) -> list[int]:
    """Returns what is left under one group's limit, or nothing if the group has none."""
    statistics = folder / "memory.stat"
    if not ((folder / limit_file).exists() and statistics.exists()):
        return []
    limit = (folder / limit_file).read_text().strip()
    taken = re.search(rf"(?m)^{used} (\d+)", statistics.read_text())
    return [int(limit) - int(taken[1])] if limit.isdecimal() and taken else []
