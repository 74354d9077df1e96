"""What is done about a finding. A response hits the culprit only."""

import contextlib
import os
from collections.abc import Mapping

from miraged.daemon.alerting import Alerting
from miraged.daemon.gate import ProxyRequest
from miraged.daemon.proxies import ProxyZone
from miraged.daemon.sandbox import HOLDS, Sandbox
from miraged.daemon.supervisor import Supervisor
from miraged.daemon.tasks import background
from miraged.detect.findings import Finding
from miraged.evidence.records import Alert, Severity
from miraged.gate import messages as m
from miraged.text import printable, text

Figures = Mapping[str, str | int | float]

HOST = "host"


def _alert(rule: str, severity: Severity, culprit: str, figures: Figures) -> Alert:
    return Alert(
        id="", rule=rule, severity=severity, culprit=culprit, peers=[], figures=dict(figures)
    )


class Responses:
    def __init__(self, supervisor: Supervisor) -> None:
        self.alerting = Alerting(supervisor.host.state_dir)
        self._supervisor = supervisor

    def on_sandbox(self, sandbox: Sandbox, rule: str, severity: Severity, figures: Figures) -> None:
        self.act(_alert(rule, severity, sandbox.name, figures), [sandbox])

    def on_host(self, rule: str, severity: Severity, figures: Figures) -> None:
        """A fault in the evidence or the enforcement that every run relies on."""
        self.act(_alert(rule, severity, HOST, figures), self._supervisor.running)

    def on_found(self, found: Finding) -> None:
        """Peers may be honest, so only the culprit's log is told, if it has one."""
        alert = _alert(found.rule, found.severity, found.culprit, found.figures)
        alert.peers, alert.series, alert.statistical = found.peers, found.series, True
        self.act(alert, [box for box in self._supervisor.running if box.name == found.culprit])

    def on_information(self, sandbox: Sandbox, message: m.Found) -> None:
        if not sandbox.proving:
            found = message.finding
            alert = _alert(printable(found.rule), found.severity, sandbox.name, found.figures)
            alert.statistical = message.statistical
            self.act(alert, [sandbox])

    def on_disarmed(self, sandbox: Sandbox, moved: list[str], faults: list[str]) -> None:
        for rule, found in (("mount.disarmed", moved), ("mount.unchecked", faults)):
            if found:
                figures: Figures = {
                    "count": len(found),
                    "which": text(os.fsencode(", ".join(found))),
                }
                self.on_sandbox(sandbox, rule, "warning", figures)

    def tell_operator(self, rule: str, figures: Figures, culprit: str = HOST) -> None:
        """A warning that is in no run's log, and stops nothing."""
        self.act(_alert(rule, "warning", culprit, figures), [])

    def act(self, alert: Alert, subjects: list[Sandbox]) -> None:
        responses = [self._response(sandbox, alert) for sandbox in subjects]
        self._raise(alert, subjects, ", ".join(sorted(set(responses))) or "record")
        for sandbox, response in zip(subjects, responses, strict=True):
            if response == "freeze":
                background(self._freeze(sandbox, alert.rule))
            elif response == "kill":
                self._supervisor.end(sandbox, alert.rule)

    def on_proxy(self, request: ProxyRequest) -> None:
        shared = self._supervisor.proxies.get(request.proxy)
        if not shared:
            self._supervisor.host.gate.send(m.ProxyDown(request.proxy, "no sandbox uses it"))
        elif isinstance(request, m.NeedProxy):
            background(shared.offer())
        elif isinstance(request, m.NeedSockets):
            shared.lend_sockets(request.generation)
        elif isinstance(request, m.ProxyStalled):
            background(shared.replace(request.generation, "it stalled", empty=True))
        else:
            rule = "proxy." + printable(request.rule.removeprefix("proxy."))
            self.condemn(shared, request.generation, rule, request.figures)

    def condemn(self, shared: ProxyZone, generation: int, rule: str, figures: Figures) -> None:
        """The proxy is the culprit, so its workloads go on."""
        first = shared.members[0]
        if not first.proving:
            alert = _alert(rule, "critical", f"proxy:{first.policy.group or first.name}", figures)
            alert.peers = [member.name for member in shared.members]
            self._raise(alert, shared.members, "replace the proxy")
        background(shared.replace(generation, rule, empty=True, lied=True))

    def _response(self, sandbox: Sandbox, alert: Alert) -> str:
        if alert.severity == "notice" or sandbox.passive:
            return "record"
        kind = "statistical" if alert.statistical else alert.severity
        return str(getattr(sandbox.policy.respond, kind))

    def _raise(self, alert: Alert, told: list[Sandbox], response: str) -> None:
        if not self.alerting.raise_(alert, told, response):
            return
        # A freeze is signed when it is confirmed.
        frozen = any(sandbox.frozen_by for sandbox in told)
        if alert.severity == "critical" and (frozen or "freeze" not in response):
            background(self._sign())

    async def _freeze(self, sandbox: Sandbox, rule: str) -> None:
        sandbox.notice_thaw()
        if sandbox.frozen_by in ("", *HOLDS):
            await sandbox.freeze(rule)
            await self._sign()

    async def _sign(self) -> None:
        with contextlib.suppress(OSError):  # The next round meets it too, and acts.
            await self._supervisor.host.recorder.checkpoint()
