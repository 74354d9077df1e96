"""The life of each sandbox, from its admission to its end record."""

import asyncio
import contextlib
import itertools
import math
import os
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import structlog

from miraged import control, exposure, heap
from miraged.containers.container import Container
from miraged.daemon import admission, owners, proving, proxies, starting
from miraged.daemon.accounts import Totals
from miraged.daemon.host import Host
from miraged.daemon.sandbox import Sandbox, Saved
from miraged.daemon.tasks import background
from miraged.errors import MiragedError, describe
from miraged.evidence import bundle
from miraged.evidence.records import Decision, End, Information, Proof
from miraged.gate import authority
from miraged.policy import model
from miraged.zones import environment, limits
from miraged.zones.disarm import disarm

log = structlog.get_logger()


class Supervisor:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.sandboxes: dict[str, Sandbox] = {}
        self.proxies: dict[str, proxies.ProxyZone] = {}
        self.changed = asyncio.Event()  # Set whenever a sandbox has gone.
        self.totals = Totals()
        self.on_refused: Callable[[Sandbox, list[Decision]], None] = lambda *_: None
        self.tend_cgroups: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)
        self.attaching = asyncio.Lock()  # Held to enrol a cgroup, so that no two overlap.
        self.on_unguarded: Callable[[Sandbox, str], None] = lambda *_: None
        self.on_disarmed: Callable[[Sandbox, list[str], list[str]], None] = lambda *_: None
        self._numbers = itertools.count(1)

    @property
    def running(self) -> list[Sandbox]:
        return [box for box in self.sandboxes.values() if box.ready and not box.ending]

    def find(self, name: str, *, ending: bool = False) -> Sandbox:
        for sandbox in self.sandboxes.values():
            if name in (sandbox.name, sandbox.saved.run) and sandbox.ready:
                if sandbox.ending and not ending:
                    raise MiragedError(f"{sandbox.name} is ending")
                return sandbox
        raise MiragedError(f"there is no sandbox {name!r}; `miraged ps` lists them")

    def proxy_of(self, sandbox: Sandbox) -> proxies.ProxyZone | None:
        return self.proxies.get(proxies.key_for(sandbox))

    def enrol(self, saved: Saved) -> Sandbox:
        sandbox = Sandbox(next(self._numbers), saved, self.host.state_dir)
        if sandbox.name in self.sandboxes:
            raise MiragedError(
                f"there is already a sandbox {sandbox.name}; kill it, or rename this"
            )
        self.sandboxes[sandbox.name] = sandbox
        sandbox.totals = self.totals
        return sandbox

    async def create(self, request: control.Create, caller: int) -> Sandbox:
        """No command can enter until every layer is in place and the start is in the ledger."""
        request.name = request.name or f"run-{secrets.token_hex(3)}"
        owner = owners.identify(caller) if request.owned else None
        sandbox = self.enrol(Saved(request=request, authority=authority.create("run"), owner=owner))
        try:
            await self._start(sandbox)
        except BaseException:
            await self.end(sandbox, "failed_start")
            raise
        return sandbox

    async def _start(self, sandbox: Sandbox) -> None:
        host, request, policy = self.host, sandbox.saved.request, sandbox.policy
        admission.check(request, policy, host.state_dir)
        host.reserve.require_room()
        sandbox.free_at_start = host.reserve.free
        for mount in filter(lambda mount: mount.writable, request.root.mounts):
            exposure.remember(host.state_dir, Path(mount.source))
        sandbox.saved.file_digest = admission.file_digest(request.policy_file)
        sandbox.secrets = admission.read_secrets(policy)
        admission.check_proxy(policy, host.state_dir)
        if request.evidence:
            self.reserve_evidence(sandbox)
        sandbox.zone = zone = host.new_zone("workload", sandbox.record)
        sandbox.open_span(zone.enforced)
        zone.enforced.set_rules(starting.workload_rules(policy))
        place = zone.cgroup, zone.claim.folder
        sandbox.limits = await asyncio.to_thread(limits.apply, *place, policy.limits)
        await zone.build(starting.workload_root(sandbox), policy.limits.pids)
        start = starting.start_record(sandbox, host)
        sandbox.open_log(await host.recorder.begin(start, request.policy))
        if request.prove:
            await self._prove(sandbox)
            if any(map(Proof.stops_the_run, sandbox.proofs)):
                await self.end(sandbox, "proof_failed")
                return
        await self.serve(sandbox)
        if host.recorder.witnessing.required:
            await host.recorder.witnessing.cosigned()
        sandbox.awaits_command = bool(request.command)
        self.admit(sandbox)
        log.info("started", sandbox=sandbox.name, run=sandbox.saved.run)

    async def _prove(self, sandbox: Sandbox) -> None:
        """The agent then meets the gate afresh, with none of its allowances spent."""
        sandbox.proving = True
        await self.serve(sandbox)
        sandbox.proofs = await proving.prove(self.host, sandbox, self.proxy_of(sandbox))
        await self._withdraw(sandbox)
        self.host.settle(sandbox.zone)
        sandbox.proving = False
        sandbox.saved.spent, sandbox.saved.information = {}, {}
        sandbox.record(sandbox.proofs)
        await self.host.recorder.checkpoint()

    def reserve_evidence(self, sandbox: Sandbox) -> None:
        """The folder must exist to be guarded, should it lie inside a writable mount."""
        request = sandbox.saved.request
        folder = bundle.check_destination(Path(request.evidence))
        request.evidence = str(folder)
        for other in self.sandboxes.values():
            if other is not sandbox and other.saved.request.evidence == request.evidence:
                raise MiragedError(f"{folder} is already where {other.name}'s evidence goes")
        if not folder.exists():
            folder.mkdir(parents=True)
            sandbox.held.callback(lambda: None if sandbox.log else folder.rmdir())

    async def serve(self, sandbox: Sandbox) -> None:
        """Connects a zone that is whole, new or adopted, to the gate."""
        saved = sandbox.saved
        saved.zone = None if sandbox.attached else sandbox.built.saved
        saved.maps = {name: table.id for name, table in self.host.enforcer.loaded.maps.items()}
        if sandbox.passive:
            return
        link = sandbox.zone.link
        sandbox.listeners = sandbox.listeners or [
            sandbox.held.enter_context(make()) for make in (link.listener, link.resolver)
        ]
        await self.host.gate.open(sandbox, self._provide(sandbox))

    async def change_policy(
        self, sandbox: Sandbox, policy: model.Policy, secrets: dict[str, bytes]
    ) -> None:
        """The gate first, so that it can still close the flows that the kernel is about to stop."""
        before = self.proxy_of(sandbox)
        sandbox.policy, sandbox.secrets = policy, secrets
        sandbox.saved.request.policy, sandbox.unsaved = model.encode(policy), True
        with contextlib.suppress(OSError):
            sandbox.save()
        if not sandbox.passive:
            await self.host.gate.reload(sandbox, self._provide(sandbox))
        if isinstance(sandbox.zone, Container):
            await sandbox.zone.apply(policy)
        elif not sandbox.ending:
            sandbox.zone.enforced.set_rules(starting.workload_rules(policy))
        if before is not self.proxy_of(sandbox):
            await self._leave(before, sandbox)

    def _provide(self, sandbox: Sandbox) -> str:
        """What follows from its policy: variables, and a proxy, whose key is returned."""
        request = sandbox.saved.request
        sandbox.env = environment.for_workload(sandbox.policy, request.image_env) | request.env
        if key := proxies.key_for(sandbox):
            if key not in self.proxies:
                self.proxies[key] = proxies.ProxyZone(self.host, key, sandbox.policy)
            if sandbox not in self.proxies[key].members:
                self.proxies[key].join(sandbox)
        return key

    async def _withdraw(self, sandbox: Sandbox) -> None:
        await self.host.gate.close(sandbox)
        await self._leave(self.proxy_of(sandbox), sandbox)

    async def _leave(self, shared: proxies.ProxyZone | None, sandbox: Sandbox) -> None:
        if shared and sandbox in shared.members:
            await shared.leave(sandbox)
            if not shared.members:
                del self.proxies[shared.key]

    def admit(self, sandbox: Sandbox) -> None:
        gone = "container_gone" if sandbox.attached else "init_gone"
        self._end_with(sandbox, sandbox.zone.init, gone)
        if sandbox.saved.owner:
            pidfd = owners.watch(sandbox.saved.owner)
            sandbox.held.callback(os.close, pidfd)
            self._end_with(sandbox, pidfd, "caller_gone")
        if not sandbox.attached:
            sandbox.built.keep_guards(partial(self.on_unguarded, sandbox))
        sandbox.saved.admitted = True
        sandbox.save()
        sandbox.on_refused = self.on_refused
        self.host.sensing.add(sandbox.name, sandbox.zone.cgroup.path, sandbox.record)
        sandbox.held.callback(self.host.sensing.remove, sandbox.name)
        sandbox.ready = True

    def _end_with(self, sandbox: Sandbox, pidfd: int, cause: str) -> None:
        loop = asyncio.get_running_loop()

        def ended() -> None:
            loop.remove_reader(pidfd)
            self.end(sandbox, cause)

        loop.add_reader(pidfd, ended)
        sandbox.held.callback(loop.remove_reader, pidfd)

    def end(
        self, sandbox: Sandbox, cause: str, exit_code: int | None = None
    ) -> asyncio.Future[control.Ended]:
        """The first cause holds. The work goes on whether or not anyone waits."""
        sandbox.ending = sandbox.ending or background(self._end(sandbox, cause, exit_code))
        return asyncio.shield(sandbox.ending)

    async def _end(self, sandbox: Sandbox, cause: str, exit_code: int | None) -> control.Ended:
        try:
            await self._dismantle(sandbox, cause)
            ended = await self._conclude(sandbox, cause, exit_code)
        finally:
            del self.sandboxes[sandbox.name]
            self.changed.set()
        for watcher in sandbox.watchers:
            watcher.send(ended)
        heap.give_back()
        return ended

    async def _dismantle(self, sandbox: Sandbox, cause: str) -> None:
        zone = getattr(sandbox, "zone", None)
        if zone and sandbox.dies_of(cause):
            await zone.cgroup.kill()
        await self._withdraw(sandbox)
        sandbox.held.close()
        if zone:
            await zone.destroy()
            sandbox.close_span(zone.enforced)
        for mount in sandbox.saved.zone.writable if sandbox.saved.zone else ():
            self.on_disarmed(sandbox, *await asyncio.to_thread(disarm, mount))

    async def _conclude(self, sandbox: Sandbox, cause: str, exit_code: int | None) -> control.Ended:
        recorder, run, logged = self.host.recorder, sandbox.log, sandbox.logged
        carried = {rule: math.ceil(each.total) for rule, each in sandbox.saved.information.items()}
        end = End(
            cause=cause,
            exit_code=exit_code,
            policy_digest=run.start.policy_digest if run else "",
            bpf_digest=run.start.bpf_digest if run else "",
            counts=logged.totals(sandbox.saved.spans),
            requests=dict(+logged.requests),
            information=Information(sum(carried.values()), carried),
        )
        ended = control.Ended(sandbox.name, end, logged.allowed, logged.denied, len(logged.alerts))
        if not run:
            return ended
        try:
            try:
                await recorder.finish(run, end)
            finally:
                sandbox.forget()  # If the end was not written, the next daemon closes the log.
            try:
                await recorder.witnessing.cosigned()
            except MiragedError as error:
                ended.warning = str(error)
            if evidence := sandbox.saved.request.evidence:
                await asyncio.to_thread(bundle.export, self.host.state_dir, run.id, Path(evidence))
        except (MiragedError, OSError) as error:
            ended.error = f"cannot write the evidence of run {run.id}: {describe(error)}"
        log.info("ended", sandbox=sandbox.name, cause=cause, error=ended.error or None)
        return ended

    async def settled(self) -> None:
        """Returns when no sandbox is starting or ending."""
        while any(not box.ready or box.ending for box in self.sandboxes.values()):
            await asyncio.sleep(0.01)

    async def stop(self) -> None:
        """Leaves every sandbox as it is, contained and with no network, for the next daemon."""
        await self.settled()
        for sandbox in self.running:
            sandbox.held.close()
            await self.host.gate.close(sandbox)
        for shared in list(self.proxies.values()):  # A sandbox may end meanwhile.
            await shared.halt()
        for sandbox in self.running:
            self.host.settle(sandbox.zone)
            with contextlib.suppress(OSError):
                sandbox.save()
