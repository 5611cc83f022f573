"""How much more memory this process may take, under a container's or a scheduler's limit."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# For each version of control groups: the files that hold a limit, the file that holds the usage,
# and the entry of memory.stat that says how much of the usage is a cache that can be dropped.
_VERSION_1 = ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"
_VERSION_2 = ("memory.max", "memory.high"), "memory.current", "inactive_file"
_MEGABYTE = 2**20


def free_bytes() -> int:
    """The least of what the machine, this process's control groups and Slurm leave free."""
    return max(0, min([psutil.virtual_memory().available, *_free_in_groups(), *_free_in_slurm()]))


def _free_in_groups() -> Iterator[int]:
    """Yield the bytes that are left under each limit of our control groups.

    A group above ours may set a limit too, and in a container ours is often mounted as the root.
    """
    for controllers, name in re.findall(r"^\d+:([^:]*):/(.*)$", _read(_OWN_GROUPS), re.MULTILINE):
        if controllers and "memory" not in controllers.split(","):
            continue
        limits, usage, cache = _VERSION_1 if controllers else _VERSION_2
        for group in (Path(name), *Path(name).parents):
            folder = _GROUPS / controllers / group
            cached = re.search(rf"^{cache} (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
            used = _number(_read(folder / usage)) - (int(cached[1]) if cached else 0)
            for limit in filter(None, (_number(_read(folder / each)) for each in limits)):
                yield limit - used


def _free_in_slurm() -> Iterator[int]:
    """Yield the bytes that are left of this task's share in a Slurm job, if there is a limit.

    Slurm may set no control group and still end a job that takes too much. 0 means no limit.
    """

    def setting(name: str) -> int:
        return _number(os.environ.get(f"SLURM_{name}", ""))

    tasks = max(1, setting("TASKS_PER_NODE"))
    for_node = setting("MEM_PER_NODE") or setting("MEM_PER_CPU") * max(1, setting("CPUS_ON_NODE"))
    if for_node:
        this, used = psutil.Process(), 0
        for process in (this, *this.children(recursive=True)):
            with suppress(psutil.Error):
                used += process.memory_info().rss
        yield for_node * _MEGABYTE // tasks - used


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _number(text: str) -> int:
    """The number that a text starts with, as in Slurm's "2(x3)"; 0 for none, as in "max"."""
    found = re.match(r"\d+", text)
    return int(found[0]) if found else 0
