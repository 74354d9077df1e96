"""The cgroups and scratch folders that one instance owns, so that a later daemon can find them."""

from collections.abc import Iterator
from pathlib import Path

from miraged.kernel.linux import boot_id
from miraged.zones import cores, trash
from miraged.zones.cgroup import Cgroup


class Claim:
    """A cgroup, and a folder whose name says which: role, boot, slot and cgroup id."""

    def __init__(self, folder: Path, cgroup: Cgroup) -> None:
        self.folder = folder
        self.cgroup = cgroup
        self.role = folder.name.split(".")[0]

    @classmethod
    def new(cls, state_dir: Path, role: str) -> "Claim":
        def folder(cgroup: Cgroup) -> Path:
            return state_dir / "zones" / f"{role}.{boot_id()}.{cgroup.slot}.{cgroup.id}"

        (state_dir / "zones").mkdir(0o700, exist_ok=True)
        cgroup = Cgroup.claim(lambda made: folder(made).mkdir())
        cores.rearrange(cgroup.path.parent)
        return cls(folder(cgroup), cgroup)

    async def release(self) -> None:
        await self.cgroup.kill()
        self.cgroup.remove()  # First, since only the folder leads a later daemon to it.
        cores.rearrange(self.cgroup.path.parent)
        await trash.discard(self.folder.parent.parent, self.folder)


def left_over(state_dir: Path) -> Iterator[Claim | Path]:
    """Each claim that still holds, and the folder of each that does not."""
    Cgroup.sweep()
    for folder in state_dir.glob("zones/*.*.*.*"):
        _, boot, slot, cgroup_id = folder.name.split(".")
        cgroup = Cgroup.find(int(slot), int(cgroup_id)) if boot == boot_id() else None
        yield Claim(folder, cgroup) if cgroup else folder
