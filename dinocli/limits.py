"""The cores and the memory that this process may use. In a container they are fewer than the machine's."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:  # not Linux, or a controller that is not on
        return []


def _cgroups(controller: str) -> Iterator[Path]:
    """Ours and those above it, whose limits hold too. A container may see its own at the root."""
    for entry in _words(_MEMBERSHIP):
        _, _, rest = entry.partition(":")
        controllers, _, name = rest.partition(":")
        # Version 2 has one tree, and lists no controllers.
        if name and (not controllers or controller in controllers.split(",")):
            group = PurePosixPath(name.lstrip("/"))
            yield from (_MOUNT / controllers / each for each in (group, *group.parents))


def cpu_quota() -> int | None:
    """In whole cores. A thread beyond the quota makes the others wait for it."""
    quotas = []
    for folder in _cgroups("cpu"):
        words = _words(folder / "cpu.max") or [
            word for name in ("quota", "period") for word in _words(folder / f"cpu.cfs_{name}_us")
        ]
        if len(words) == 2 and words[0].isdigit():  # no limit is `max`, or -1
            quotas.append(max(1, math.floor(int(words[0]) / int(words[1]))))
    return min(quotas, default=None)


def usable_cores() -> int:
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


def usable_memory() -> int:
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = (word for folder in _cgroups("memory") for name in names for word in _words(folder / name))
    return min([psutil.virtual_memory().total, *(int(word) for word in limits if word.isdigit())])
