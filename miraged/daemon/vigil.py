"""Findings that are certain: a layer got past, a hook gone, a log past its share. And probing."""

import time
from weakref import WeakKeyDictionary

from miraged.daemon import denials
from miraged.daemon.responses import Figures, Responses
from miraged.daemon.sandbox import Sandbox
from miraged.daemon.supervisor import Supervisor
from miraged.evidence.describe import subject
from miraged.evidence.records import Decision, Packet

LOG_FULL = "log.full"


class Vigil:
    def __init__(self, supervisor: Supervisor, responses: Responses) -> None:
        self._supervisor = supervisor
        self._responses = responses
        self._probing: WeakKeyDictionary[Sandbox, denials.Probing] = WeakKeyDictionary()

    def hear(self, sandbox: Sandbox, denied: list[Decision]) -> None:
        probing = self._probing.setdefault(sandbox, denials.Probing())
        for last in probing.hear(denied, time.monotonic()):
            figures: Figures = {
                "destinations": denials.PROBING_DESTINATIONS,
                "seconds": denials.PROBING_SECONDS,
                "last": subject(last),
            }
            self._responses.on_sandbox(sandbox, "probing", "warning", figures)
        for packet in [record for record in denied if type(record) is Packet]:
            # A container may hold raw sockets from before it was attached.
            excused = sandbox.attached and packet.zone == "workload"
            if not excused and denials.bypassed_sockets(
                packet, rules_removed=sandbox.saved.reloaded
            ):
                frame = {"frame": subject(packet), "reason": packet.reason}
                self._certain(sandbox, packet.zone, "layer.bypassed", frame)

    def unguarded(self, sandbox: Sandbox, path: str) -> None:
        self._responses.on_sandbox(sandbox, "mount.unguarded", "warning", {"path": path})

    async def check_hooks(self) -> None:
        """Each hook that is missing is put back."""
        supervisor = self._supervisor
        broken = []
        for sandbox in supervisor.running:
            if missing := sandbox.zone.missing_hooks():
                self._certain(sandbox, "workload", "hook.missing", {"hooks": ", ".join(missing)})
                broken.append(sandbox)
        for shared in supervisor.proxies.values():
            if shared.serving and (missing := shared.serving.missing_hooks()):
                self._certain(
                    shared.members[0], "proxy", "hook.missing", {"hooks": ", ".join(missing)}
                )
        if missing := supervisor.host.gate.restore_hooks():
            self._responses.on_host("hook.missing", "critical", {"hooks": ", ".join(missing)})

        for sandbox in broken:
            if not sandbox.ending:
                await sandbox.zone.restore_hooks()

    def check_log(self, sandbox: Sandbox) -> bool:
        """True if it must be frozen."""
        assert sandbox.log
        config = self._supervisor.host.config
        size, share = sandbox.log.size_bytes, config.log_size
        # Past half of its share, the kernel's events are only counted: the rest is for requests.
        sandbox.zone.enforced.itemise = size < share // 2
        sandbox.zone.enforced.denials.per_second = config.denial_rate
        if full := size > share and not sandbox.frozen_by:
            figures = {"bytes": size, "share": share}
            self._responses.on_sandbox(sandbox, LOG_FULL, "warning", figures)
        return full

    def _certain(self, sandbox: Sandbox, zone: str, rule: str, figures: dict[str, str]) -> None:
        if zone == "workload":
            self._responses.on_sandbox(sandbox, rule, "critical", figures)
        elif (shared := self._supervisor.proxy_of(sandbox)) and sandbox is shared.members[0]:
            self._responses.condemn(shared, shared.generation, rule, figures)
