"""How much more memory this process can take without being killed for it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# A control group's limit, its use, and the part of that which is only a cache of files.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)")
_V2 = ("memory.max", "memory.current", r"^(?:in)?active_file (\d+)")


def spare_memory(root: Path = Path("/")) -> int:
    """In bytes. Between two steps the activations are gone, so room is left for their return."""
    free = min([psutil.virtual_memory().available, *_left_in_control_groups(root)])
    with suppress(OSError, KeyError):
        status = (root / "proc/self/status").read_text(encoding="utf-8", errors="replace")
        kib = dict(re.findall(r"^Vm(HWM|RSS):\s*(\d+)", status, re.MULTILINE))
        free -= (int(kib["HWM"]) - int(kib["RSS"])) * 1024
    return free


def _left_in_control_groups(root: Path) -> Iterator[int]:
    """A container or a cluster's job has limits that the machine's own figures do not show."""
    lines = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines()
    for _, controller, name in (line.split(":", 2) for line in lines):
        if controller not in ("", "memory"):
            continue
        path = Path(name.lstrip("/"))
        limit, use, cache = _V1 if controller else _V2
        for group in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(OSError, ValueError):  # The group is not mounted, or has no limit.
                allowed, used, counts = (
                    (folder / file).read_text(encoding="utf-8")
                    for file in (limit, use, "memory.stat")
                )
                cached = sum(map(int, re.findall(cache, counts, re.MULTILINE)))
                yield int(allowed) - int(used) + cached
