"""The collector's side of the broker: it makes the stream, reads it, and outlasts any outage."""

import asyncio
import signal
from contextlib import suppress

import structlog
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from miraged.evidence.entries import encode
from miraged.fleet import broker
from miraged.fleet.collector import Collector
from miraged.fleet.messages import EVIDENCE, RESEND, STREAM
from miraged.fleet.settings import CollectorSettings

BATCH = 32
POLL_SECONDS = 0.5
RETRY_SECONDS = 1

log = structlog.get_logger()


class Subscriber:
    def __init__(self, collector: Collector, settings: CollectorSettings) -> None:
        self._collector, self._settings = collector, settings
        self._broker = broker.Broker(settings.broker, "collector")
        self._fault = ""

    async def run(self) -> None:
        """Until SIGTERM or SIGINT. A batch that is being judged is finished first."""
        following = asyncio.create_task(self._follow())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, following.cancel)
        await asyncio.wait([following])
        if not following.cancelled():
            following.result()

    async def _follow(self) -> None:
        while True:
            client = None
            try:
                await self._read(client := await self._broker.connect())
            except broker.FAULTS as error:
                self._interrupted(broker.why(client, error))
            finally:
                if client:
                    await broker.close(client)
            await asyncio.sleep(RETRY_SECONDS)

    def _interrupted(self, fault: str) -> None:
        with suppress(OSError):  # The fault may be a full disk. An alert is logged first.
            if fault != self._fault:
                self._fault = fault
                self._collector.alert("fleet.interrupted", "", fault)
            self._collector.look_for_silence(self._settings.silent_after)

    async def _read(self, client: Client) -> None:
        """Not by the library's `fetch`, which obeys a Status header that any host could add."""
        collector, stream = self._collector, client.jetstream(timeout=broker.TIMEOUT_SECONDS)
        arrived, inbox = asyncio.Queue[Msg](), client.new_inbox()
        await client.subscribe(inbox, cb=arrived.put)
        config = api.ConsumerConfig(
            deliver_subject=inbox,
            deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=await self._place(stream) + 1,
            ack_policy=api.AckPolicy.ALL,
            max_ack_pending=BATCH,
        )
        consumer = await stream.add_consumer(STREAM, config)
        self._fault = ""
        log.info("collecting", sequence=collector.progress.sequence)
        while True:
            try:
                async with asyncio.timeout(POLL_SECONDS):
                    batch = [await arrived.get()]
            except TimeoutError:
                await stream.consumer_info(STREAM, consumer.name)  # Is it quiet, or lost?
            else:
                batch += [arrived.get_nowait() for _ in range(arrived.qsize())]
                taken = [(m.metadata.sequence.stream, m.subject, m.data) for m in batch]
                for host, resend in (await asyncio.to_thread(collector.take, taken)).items():
                    await client.publish(RESEND + host, encode(resend))
                await batch[-1].ack()
            collector.look_for_silence(self._settings.silent_after)

    async def _place(self, stream: JetStreamContext) -> int:
        """The collector keeps its own place in the stream, so the broker may forget it."""
        try:
            info = await stream.stream_info(STREAM)
        except NotFoundError:
            subjects, size = [EVIDENCE + "*"], self._settings.backlog
            info = await stream.add_stream(name=STREAM, subjects=subjects, max_bytes=size)
        progress, created = self._collector.progress, str(info.created)
        if progress.created not in ("", created):
            progress.sequence = 0
        progress.created = created
        # A broker that crashes may lose what it had acknowledged, and use those numbers again.
        progress.sequence = min(progress.sequence, info.state.last_seq)
        return progress.sequence
