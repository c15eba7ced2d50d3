"""The memory limits that containers, Kubernetes and SLURM set through Linux's control groups."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")


@dataclasses.dataclass(frozen=True)
class Group:
    """A control group with a memory limit, which its members and those of the groups below it share."""

    folder: Path
    version: int

    def limit(self) -> int | None:
        """Return the group's lowest limit. Past `memory.high` a group is never killed, but is slowed to a crawl."""
        if self.version == 2:
            limits = [self._number("memory.max"), self._number("memory.high")]
        else:  # a container may not see the ancestor that has the limit
            limits = [self._number("memory.limit_in_bytes"), self._stat().get("hierarchical_memory_limit")]
        return min((limit for limit in limits if limit is not None), default=None)

    def held(self) -> int:
        """Return the bytes that the kernel can't reclaim.

        Active file cache is as reclaimable as inactive. Counting it would make a data file that is read in
        every epoch look like a full container.
        """
        usage = self._number("memory.current" if self.version == 2 else "memory.usage_in_bytes") or 0
        prefix, stat = "" if self.version == 2 else "total_", self._stat()
        return max(0, usage - sum(stat.get(prefix + name, 0) for name in _RECLAIMABLE))

    def swap_left(self) -> int | None:
        """Return how much more the group may swap out, or None if only the machine bounds that."""
        if self.version == 2:
            allowed, swapped = self._number("memory.swap.max"), self._number("memory.swap.current") or 0
            return None if allowed is None else max(0, allowed - swapped)
        both = self._number("memory.memsw.limit_in_bytes")  # version 1 counts memory and swap together
        if both is None:
            return None
        swapped = (self._number("memory.memsw.usage_in_bytes") or 0) - (self._number("memory.usage_in_bytes") or 0)
        return max(0, both - (self.limit() or 0) - max(0, swapped))

    def _stat(self) -> dict[str, int]:
        return {name: int(value) for name, value in map(str.split, _read(self.folder / "memory.stat").splitlines())}

    def _number(self, name: str) -> int | None:
        text = _read(self.folder / name).strip()
        return int(text) if text.isdigit() else None  # "max", or no such file


def own_groups(root: Path) -> list[Group]:
    """Return this process's memory group and its visible ancestors, in the file system at `root`."""
    paths = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths[1 if controllers else 2] = PurePosixPath(path)
    groups = []
    for version, mounted, mount_point in _mounts(root):
        if version not in paths:
            continue
        # A container may see only its own group, mounted as the top, under a path that it can't resolve.
        inside = paths[version].is_relative_to(mounted) and ".." not in paths[version].parts
        leaf = paths[version].relative_to(mounted) if inside else PurePosixPath()
        groups += [Group(root / mount_point.lstrip("/") / folder, version) for folder in (leaf, *leaf.parents)]
    return groups


def _mounts(root: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the version, the mounted group and the mount point of each hierarchy that can limit memory."""
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        if kind == "cgroup2" or (kind == "cgroup" and "memory" in options.split(",")):
            mounted, mount_point = mount.split()[3:5]
            yield 2 if kind == "cgroup2" else 1, mounted, mount_point


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
