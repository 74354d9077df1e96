"""Watched cgroups: nothing below one has a network until it is attached."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
import structlog

from miraged import folders
from miraged.containers import group, interfaces, pause, survey
from miraged.containers.kit import Kit
from miraged.errors import MiragedError
from miraged.kernel import programs, tc
from miraged.kernel.layout import MAX_CGROUP_LEVEL
from miraged.kernel.tc import INGRESS, Filters

_BAR = tc.HANDLE + 1

log = structlog.get_logger()


class _Placed(msgspec.Struct):
    """The hooks outlive the daemon, so this is kept for the one that must lift them."""

    version: int = 1
    names: set[str] = set()
    barred: set[int] = set()  # The host's end of each held container's veth.


class Watches:
    def __init__(self, state_dir: Path) -> None:
        self._file = state_dir / "watched.json"
        self._placed = _Placed()
        self._hooked: dict[str, int] = {}  # The id of each cgroup that this daemon has hooked.
        self._held: set[str] = set()
        self._enrolled: set[str] = set()
        self._pause = pause.Pause(state_dir)
        self._peers: dict[tuple[int, int], list[int]] = {}  # By namespace and number of links.
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            self._placed = msgspec.json.decode(self._file.read_bytes(), type=_Placed)

    @property
    def names(self) -> set[str]:
        return self._placed.names

    def keep(self, kit: Kit, wanted: set[str], enrolled: set[str]) -> list[str]:
        """Returns the hooks that had to be put back."""
        for name in wanted - self._hooked.keys():
            if survey.holds_miraged(group.path_of(name)):
                raise MiragedError(f"cannot watch {name}: miraged itself is in it")
            if len(Path(name.strip("/")).parts) > MAX_CGROUP_LEVEL:
                raise MiragedError(
                    f"cannot watch {name}: it is over {MAX_CGROUP_LEVEL} levels deep"
                )
        lifted = self.names - wanted
        for name in lifted:
            with group.unless_removed(), folders.opened(group.path_of(name)) as cgroup:
                kit.hold.remove(cgroup)
            self._hooked.pop(name, None)
        # A lifted name is kept until its processes run, in case this daemon dies first.
        self._save(_Placed(names=wanted | lifted, barred=self._placed.barred))
        missing = [name for name in sorted(wanted) if not self._hook(kit, name)]
        self._pause.cover(kit, self._hooked.values())
        released = lifted | {name for name in enrolled - self._enrolled if _is_under(name, wanted)}
        paused = {pid for name in released for pid in group.members(group.path_of(name))}
        strays = dict(_strays(wanted, enrolled))
        for name in strays.keys() - self._held:  # It sees only silence, so say why.
            log.info("has no network until it is attached", cgroup=ascii(name))
        self._held = set(strays)
        held = [pid for pids in strays.values() for pid in pids]
        self._bar(kit, held)
        pause.resume(paused - set(map(int, held)))
        self._enrolled = enrolled
        self._save(_Placed(names=wanted, barred=self._placed.barred))
        return [f"the watch on {name}" for name in missing]

    def _save(self, placed: _Placed) -> None:
        if placed != self._placed:
            draft = self._file.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(placed))
            draft.rename(self._file)
            self._placed = placed

    def _hook(self, kit: Kit, name: str) -> bool:
        """It is made if need be, so that the hook is there before the first child."""
        group.path_of(name).mkdir(parents=True, exist_ok=True)
        with folders.opened(group.path_of(name)) as cgroup:
            number, absent = os.fstat(cgroup).st_ino, kit.hold.missing(cgroup)
            if absent:
                group.require_company(group.path_of(name), kit.hold)
                kit.hold.place(cgroup)
        before, self._hooked[name] = self._hooked.get(name), number
        return not (absent and before == number)

    def _bar(self, kit: Kit, pids: list[str]) -> None:
        """No cgroup hook sees a packet socket, so a held container's veth passes nothing either."""
        known, self._peers = self._peers, {}
        for pid in pids:
            with contextlib.suppress(OSError), open(f"/proc/{pid}/ns/net", "rb") as netns:
                inode = os.fstat(netns.fileno()).st_ino
                key = inode, Path(f"/proc/{pid}/net/dev").read_bytes().count(b"\n")
                if inode != survey.namespace("thread-self", "net") and key not in self._peers:
                    if key not in known:
                        known[key] = [veth.peer for veth in interfaces.read(netns.fileno()).veths]
                    self._peers[key] = known[key]
        wanted = {peer for peers in self._peers.values() for peer in peers}
        ours = kit.ids[programs.SENT_FILTER]
        with contextlib.closing(Filters()) as filters:
            new = {peer for peer in wanted if not filters.is_first(peer, INGRESS, ours)}
        new |= wanted - self._placed.barred  # What runs first may be a fence that is about to go.
        if not new and wanted == self._placed.barred:
            return
        for peer in self._placed.barred - wanted:
            tc.remove(peer, INGRESS, _BAR)
        with contextlib.suppress(OSError):  # A full disk must not leave one unbarred.
            self._save(_Placed(names=self.names, barred=wanted))
        program = kit.programs[programs.SENT_FILTER]  # It drops all from a link in no map.
        for peer in new:
            with interfaces.filtering():
                tc.add_qdisc(peer)
                tc.place(peer, INGRESS, program, _BAR)


def _is_under(name: str, tops: set[str]) -> bool:
    return any(group.path_of(name).is_relative_to(group.path_of(top)) for top in tops)


def _strays(tops: set[str], enrolled: set[str]) -> Iterator[tuple[str, list[str]]]:
    for top in tops:
        for folder in group.walk(group.path_of(top), lambda at: group.name_of(at) in enrolled):
            with contextlib.suppress(OSError):
                if pids := (folder / "cgroup.procs").read_text().split():
                    yield group.name_of(folder), pids
