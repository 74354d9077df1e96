"""All that the gate keeps for one sandbox. Nothing here is shared with another."""

import socket
from functools import cache, lru_cache, partial
from hashlib import sha256

import msgspec

from miraged.addresses import DNS_PORT, GATE_PORT, GATE_V4
from miraged.evidence.records import Tunnel
from miraged.gate import dns, notices, tls
from miraged.gate.client import Link, Pool
from miraged.gate.connection import Connection, Listener
from miraged.gate.dial import Dialer, Outside
from miraged.gate.flow import Receiver, revoked
from miraged.gate.limits import MAX_CERTIFICATES, MAX_CONNECTIONS
from miraged.gate.messages import OpenSandbox
from miraged.gate.names import Names
from miraged.gate.opening import Opening
from miraged.gate.proxy import Proxy
from miraged.gate.rebuild import Order
from miraged.gate.relay import ESTABLISHED, Relay
from miraged.gate.reporter import Reporter
from miraged.gate.secret import Secret
from miraged.gate.trip import Trip
from miraged.gate.turns import Turns
from miraged.gate.watch import Watch
from miraged.gate.workload import Workload
from miraged.policy.matching import Decision, Matcher, Rule
from miraged.policy.model import Policy, decode
from miraged.policy.normal import parse_host
from miraged.wire_async import AsyncChannel

_MAPPED = f"::ffff:{GATE_V4}"  # Nearly every connection is to it, and IPv6 is slow to parse.


def _secret(files: dict[str, bytes], rule: Rule | None) -> Secret | None:
    credentials = rule.credentials if rule else None
    return Secret(credentials, files[credentials.file]) if credentials else None


class Sandbox:
    def __init__(self, channel: AsyncChannel, message: OpenSandbox, outside: Outside) -> None:
        self.names = Names()
        self._adopt(decode(message.policy), message.secrets)
        self.proxy: Proxy | None = None
        self.reporter = Reporter(channel, message)
        self.watch = Watch(self.reporter)
        self.turns = Turns(channel)
        self.dialer = Dialer(outside, self.matcher)
        self.pool = Pool(self._dial)
        self.server_context = lru_cache(MAX_CERTIFICATES)(
            partial(tls.server_context, message.authority)
        )
        self._listener = Listener(self.turns, self._greet)

    def _adopt(self, policy: Policy, secrets: dict[str, bytes]) -> None:
        self.policy = policy
        self.pins = sha256(msgspec.json.encode(policy.hosts)).digest()
        self.audit = policy.mode == "audit"
        self.matcher = Matcher(policy)
        self.secret = cache(partial(_secret, secrets))
        self.names.adopt(policy)

    def reload(self, policy: Policy, secrets: dict[str, bytes]) -> None:
        self._adopt(policy, secrets)
        self.dialer.matcher = self.matcher
        for connection in list(self._listener.connections):
            connection.stage.review()
        self.pool.review(self._permits)
        self.reporter.flush()

    async def open(self, listener: socket.socket, datagrams: socket.socket) -> None:
        self._datagrams = dns.Datagrams(self, datagrams)
        await self._listener.start(listener)

    def flush(self) -> None:
        for connection in self._listener.connections:
            connection.stage.announce(at_once=True)
        self.reporter.flush()

    def close(self) -> None:
        self._datagrams.close()
        self._listener.close()
        self.pool.close()
        self.reporter.flush()

    def trip(self, order: Order, receiver: Receiver) -> Trip:
        return Trip(self.pool, order.method, receiver, sandbox=self, order=order)

    def connect(self, connection: Connection, host: str, port: int, decision: Decision) -> None:
        """Takes over after a CONNECT that may go ahead."""
        if decision.rule and decision.rule.kind == "tcp":
            Relay(connection, self, "tcp", host, port, decision, owes_reply=True)
        else:
            Opening(connection, self, host, port, binding=True)
            connection.write(ESTABLISHED)

    def _greet(self, connection: Connection) -> None:
        spelling, port, *_ = connection.transport.get_extra_info("sockname")
        address = GATE_V4 if spelling == _MAPPED else parse_host(spelling.split("%")[0].encode())
        if len(self._listener.connections) > MAX_CONNECTIONS:
            self._turn_away(connection, address, port)
        elif (address, port) == (GATE_V4, GATE_PORT):
            Workload(connection, self)
        elif (address, port) == (GATE_V4, DNS_PORT):
            dns.Queries(connection, self)
        else:
            host = self.names.host(address)
            decision = self.matcher.connect(host, port)
            if decision.rule and decision.rule.kind == "tcp":
                Relay(connection, self, "tcp", host, port, decision)
            else:
                Opening(connection, self, host, port, binding=False)

    def _turn_away(self, connection: Connection, address: str, port: int) -> None:
        record = Tunnel(
            zone="workload",
            verdict="deny",
            reason="too_many_connections",
            kind="tcp",
            host=address,
            port=port,
        )
        self.reporter.deny(record, connection.source_port)
        if port == GATE_PORT:
            connection.write(notices.parting(429, "refused", notices.denial(record)))
        connection.transport.close()  # No lingering, which would hold the descriptor.

    async def _dial(self, link: Link) -> None:
        scheme, host, port, _ = link.place
        await self.dialer.connect(link, scheme, host, port)
        if not self._permits(link):  # The policy was reloaded meanwhile.
            link.close()
            raise revoked()

    def _permits(self, link: Link) -> bool:
        return self.dialer.permits(link.place[1], link.address)
