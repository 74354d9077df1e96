"""The daemon from start to stop. A transient one is the same daemon, started by a caller."""

import asyncio
import contextlib
import resource
import signal
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

import structlog
import uvloop

from miraged import logs
from miraged.daemon import adoption, metrics, systemd
from miraged.daemon.config import Config
from miraged.daemon.host import Host
from miraged.daemon.reloading import Reloader
from miraged.daemon.responses import Responses
from miraged.daemon.rounds import Rounds
from miraged.daemon.server import Server
from miraged.daemon.sinks import Sinks
from miraged.daemon.supervisor import Supervisor
from miraged.daemon.tasks import background
from miraged.daemon.tenants import Tenants
from miraged.daemon.vigil import Vigil
from miraged.errors import MiragedError

log = structlog.get_logger()


def serve(
    state_dir: Path, read_config: Callable[[], Config], first: socket.socket | None = None
) -> None:
    """The caller holds the state folder's lock. With a `first` caller, the daemon is transient."""
    logs.configure("supervisor")
    if first:
        systemd.disown()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    host = Host(state_dir, read_config)
    try:
        uvloop.run(_serve(host, first))
    finally:
        if not host.has_state_dir:
            raise MiragedError(f"the state folder {state_dir} was moved or deleted")


async def _serve(host: Host, first: socket.socket | None) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    loop.add_signal_handler(signal.SIGHUP, lambda: None)
    supervisor = Supervisor(host)
    responses = Responses(supervisor)
    supervisor.on_disarmed = responses.on_disarmed
    vigil = Vigil(supervisor, responses)
    rounds = Rounds(supervisor, responses, vigil)
    rounds.on_state_dir_gone = stopping.set
    supervisor.on_refused, supervisor.on_unguarded = vigil.hear, vigil.unguarded
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(host.stop)
        stack.push_async_callback(supervisor.settled)  # An alert can end a run until the last.
        await host.start(responses.on_host, responses.on_found)
        await host.join_fleet(responses.tell_operator)
        host.gate.on_proxy = responses.on_proxy
        host.gate.on_found = responses.on_information
        figures = partial(metrics.collect, supervisor, responses.alerting, rounds)
        stack.push_async_callback(Sinks(host, responses, figures).close)
        await adoption.adopt(supervisor)
        stack.push_async_callback(supervisor.stop)
        if supervisor.running:
            host.recorder.witnessing.alert_again()
        tenants = Tenants(supervisor, responses, transient=first is not None)
        stack.push_async_callback(tenants.close)
        supervisor.tend_cgroups = tenants.tend
        await tenants.apply()
        stack.callback(background(tenants.run()).cancel)
        server = Server(supervisor, responses.alerting, stopping, transient=first is not None)
        stack.push_async_callback(server.close)
        loop.add_signal_handler(signal.SIGHUP, lambda: background(_reload(server.reloader)))
        if first:
            server.welcome(first)
        stack.callback(background(rounds.run()).cancel)
        log.info("ready", state_dir=str(host.state_dir), sandboxes=len(supervisor.sandboxes))
        with systemd.serving():
            await stopping.wait()
        if host.state_is_deleted:  # No daemon could adopt them now. Containers stay cut off.
            built = [box for box in supervisor.running if not box.attached]
            await asyncio.gather(*(supervisor.end(box, "lost") for box in built))


async def _reload(reloader: Reloader) -> None:
    try:
        log.info("reloaded", changes=await reloader.reload())
    except MiragedError as error:
        log.error("cannot reload", error=str(error))
