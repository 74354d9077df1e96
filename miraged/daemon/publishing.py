"""Publishes the host's evidence to a broker. Nothing waits for it: the disk is its queue."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import structlog

from miraged.daemon.children import Child
from miraged.daemon.tasks import background
from miraged.errors import MiragedError, describe
from miraged.evidence.records import Figures
from miraged.evidence.store import Store
from miraged.fleet import messages
from miraged.fleet.errands import Publish, Ready, Report, Setup
from miraged.fleet.messages import Parcel, Resend
from miraged.fleet.outbox import Outbox
from miraged.fleet.settings import BrokerSettings

POLL_SECONDS = 0.25
RETRY_SECONDS = 1
REPLY_SECONDS = 30
ALERT_SECONDS = 60
CLOSE_SECONDS = 2

Warn = Callable[[str, Figures], None]

log = structlog.get_logger()


class Publishing:
    def __init__(self, store: Store, broker: BrokerSettings, uid: int, warn: Warn) -> None:
        self._store, self._warn = store, warn
        self._setup = Setup(uid, messages.host_name(store.keys.origin), broker)
        self._outbox = Outbox(store.state_dir)
        self._child: Child | None = None
        self._task: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._serial = self._rewound_at = 0
        self._resend: Resend | None = None
        self._failing_since: float | None = None

    async def start(self) -> None:
        """Raises MiragedError if the credentials cannot be read. The broker need not be up."""
        await self._courier()
        self._task = background(self._run())

    async def close(self) -> None:
        """Gives what is left a moment to go. The rest goes when a daemon next starts."""
        self._closing.set()
        if self._task:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._task, CLOSE_SECONDS)
            await asyncio.to_thread(self._outbox.save)
        await self._dismiss()

    async def _run(self) -> None:
        while True:
            last, pause = self._closing.is_set(), POLL_SECONDS
            try:
                await self._catch_up()
            except (MiragedError, OSError) as error:
                self._failed(describe(error))
                pause = RETRY_SECONDS
            if last:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), pause)

    async def _catch_up(self) -> None:
        await self._ask(b"")
        if resend := self._resend:
            self._resend, self._rewound_at = None, self._serial
            await asyncio.to_thread(self._outbox.rewind, resend.offset)
        if self._outbox.cursor.offset == self._store.ledger.place.offset:
            return
        signed = map(self._sign, self._outbox.parcels())
        while not self._resend and (message := await asyncio.to_thread(next, signed, b"")):
            await self._ask(message)
            if self._failing_since is not None:
                self._failing_since = None
                log.info("publishing again")

    def _sign(self, parcel: Parcel) -> bytes:
        parcel.serial = self._serial = max(self._serial + 1, time.time_ns())
        return messages.wrap(parcel, self._store.keys.signers())

    async def _ask(self, message: bytes) -> None:
        report = await self._exchange(await self._courier(), Publish(message))
        # Every parcel that was on its way at a rewind shows the same gap. One rewind mends it.
        if isinstance(report, Report) and report.resend and report.resend.serial > self._rewound_at:
            self._resend = report.resend

    async def _courier(self) -> Child:
        if not self._child:
            self._child = Child("miraged.fleet.courier", Ready | Report)
            try:
                await self._exchange(self._child, self._setup)
            except MiragedError as error:
                await self._dismiss()
                raise MiragedError(f"fleet: {error}") from None
        return self._child

    async def _exchange(self, child: Child, errand: Setup | Publish) -> Ready | Report:
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                child.channel.send(errand)
                reply: Ready | Report = (await child.channel.receive())[0]
        except (EOFError, MiragedError, TimeoutError):
            await self._dismiss()
            raise MiragedError("the courier stopped answering") from None
        if reply.fault:
            raise MiragedError(reply.fault[:300])
        return reply

    async def _dismiss(self) -> None:
        if child := self._child:
            self._child = None
            await child.stop()

    def _failed(self, why: str) -> None:
        if self._failing_since is None:
            self._failing_since = time.monotonic()
            log.warning("cannot publish", why=why)
        elif time.monotonic() - self._failing_since > ALERT_SECONDS:
            self._failing_since = float("inf")  # Once for each outage.
            self._warn("fleet.unreachable", {"why": why})
