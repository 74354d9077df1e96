"""Connects to NATS, always over TLS and with credentials."""

import itertools
import logging
import ssl
from pathlib import Path

from nats.aio.client import Client
from nats.errors import Error as NatsError
from nats.js.errors import NoStreamResponseError

from miraged.errors import MiragedError, describe
from miraged.fleet.settings import BrokerSettings

TIMEOUT_SECONDS = 5
# The library lets these out when a peer is not quite a NATS server.
FAULTS = (NatsError, OSError, EOFError, ValueError, KeyError, TypeError, AttributeError)


class _Client(Client):
    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        """The broker stores a host's headers unchecked, and a bad one would stop all reading."""
        try:
            return await super()._process_headers(headers)
        except (IndexError, ValueError):
            return None


class Broker:
    """Reads its files at once, so that a process may give up root before it connects."""

    def __init__(self, settings: BrokerSettings, name: str) -> None:
        self._name, self._user, self._password = name, settings.user or None, None
        self._servers = itertools.cycle(settings.servers)
        logging.getLogger("asyncio").setLevel(logging.ERROR)  # It warns as each connection ends.
        reading = settings.ca
        try:
            self._tls = ssl.create_default_context(cafile=settings.ca or None)
            if settings.certificate:
                reading = f"{settings.certificate} and {settings.key}"
                self._tls.load_cert_chain(settings.certificate, settings.key, password="")
            if reading := settings.password_file:
                self._password = Path(reading).read_text("utf-8-sig").strip()
        except OSError as error:
            raise MiragedError(f"cannot use {reading}: {error.strerror or error}") from None
        except UnicodeDecodeError:
            raise MiragedError(f"{reading} is not UTF-8 text") from None
        if self._password == "":
            raise MiragedError(f"{reading} is empty; put the broker's password in it")

    async def connect(self) -> Client:
        """To the next server in turn. If the library reconnected, it would send things twice."""
        client, server = _Client(), next(self._servers)
        try:
            await client.connect(
                server,
                name=self._name,
                tls=self._tls,
                user=self._user,
                password=self._password,
                inbox_prefix=f"_INBOX_{self._name}",
                allow_reconnect=False,
                max_reconnect_attempts=1,  # The least it takes: it retries a refusal regardless.
                reconnect_time_wait=0,
                connect_timeout=TIMEOUT_SECONDS,
                error_cb=_ignore,
            )
        except FAULTS as error:
            await close(client)
            raise ConnectionError(f"{server}: {why(client, error)}") from None
        return client


async def close(client: Client) -> None:
    try:
        await client.close()
    except (*FAULTS, AssertionError):
        return


def why(client: Client | None, error: Exception) -> str:
    """A refused subject shows only as a timeout, with the reason kept aside."""
    if isinstance(error, NoStreamResponseError):
        return "the broker has no stream for this yet; `miraged collect` makes it"
    return describe((client and client.last_error) or error)[:300]


async def _ignore(_: Exception) -> None:
    """Each fault also fails the call that it affects."""
