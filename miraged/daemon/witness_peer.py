"""The host's side of the witness protocol, with one witness."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from miraged.daemon.children import Child
from miraged.daemon.witness_client import Post, Reply, Setup
from miraged.errors import MiragedError, describe
from miraged.evidence.ledger import Ledger
from miraged.evidence.note import (
    EvidenceError,
    Note,
    Signature,
    checkpoint_in,
    decimal,
    parse_signatures,
    utf8,
)
from miraged.evidence.settings import WitnessServer
from miraged.evidence.signatures import WITNESS, Key
from miraged.evidence.witness import Request
from miraged.policy.normal import MalformedError, parse_url
from miraged.text import text
from miraged.wire import WireError

BACK_OFF_SECONDS = 2


class AnchorError(MiragedError):
    """`rule` names the alert that it calls for. A witness that is just down calls for none."""

    def __init__(self, rule: str, why: str) -> None:
        super().__init__(why)
        self.rule = rule


class Courier:
    """The unprivileged child that speaks HTTP. It is started again whenever it is found dead."""

    def __init__(self, uid: int, urls: list[str]) -> None:
        self._setup = Setup(uid, urls)
        self._child: Child | None = None
        self._reading: set[asyncio.Task[None]] = set()
        self._replies: dict[int, asyncio.Future[Reply]] = {}

    def start(self) -> Child:
        if not self._child:
            self._child = Child("miraged.daemon.witness_client", Reply)
            self._child.channel.send(self._setup)
            self._reading.add(task := asyncio.create_task(self._read(self._child)))
            task.add_done_callback(self._reading.discard)
        return self._child

    async def post(self, witness: int, body: bytes) -> Reply:
        try:
            self.start().channel.send(Post(witness, body))
        except OSError as error:
            return Reply(witness, 0, describe(error).encode())
        self._replies[witness] = asyncio.get_running_loop().create_future()
        return await self._replies[witness]

    async def close(self) -> None:
        if self._child:
            self._child.channel.close()
        await asyncio.gather(*self._reading)

    async def _read(self, child: Child) -> None:
        try:
            while True:
                reply, _ = await child.channel.receive()
                self._deliver(reply)
        except (EOFError, WireError):
            self._child = None
            for witness in list(self._replies):
                self._deliver(Reply(witness, 0, b"miraged's witness client stopped"))
            await child.stop()

    def _deliver(self, reply: Reply) -> None:
        if (waiting := self._replies.pop(reply.witness, None)) and not waiting.done():
            waiting.set_result(reply)


def _check_url(url: str) -> None:
    with suppress(MalformedError):
        if "?" not in url and parse_url(url.encode()):
            return
    raise MiragedError(f"witnesses: {url!r} is not like https://witness.example.test/")


class Peer:
    def __init__(
        self, server: WitnessServer, ledger: Ledger, post: Callable[[bytes], Awaitable[Reply]]
    ) -> None:
        _check_url(server.url)
        try:
            self.key = Key.parse(server.key.strip(), WITNESS)
        except EvidenceError as error:
            raise MiragedError(f"witnesses: the key for {server.url}: {error}") from None
        self._ledger, self._post = ledger, post
        self._size = 0  # What the witness is thought to hold. It corrects a wrong guess.
        self._not_before = 0.0

    async def cosign(self, signed: str) -> Signature:
        if time.monotonic() < self._not_before:
            raise AnchorError("", "it is busy")
        note, size = Note.parse(signed), checkpoint_in(signed).size
        for _ in range(2):
            old = self._size
            proof = self._ledger.consistency_proof(old, size)
            reply = await self._post(bytes(Request(old, proof, note)))
            if reply.status != 409:
                signature = self._read(reply, note)
                self._size = size
                return signature
            self._size = self._correction(reply, old, size)
        raise AnchorError("witness.setup", "it refuses each old size that it asks for")

    def _correction(self, reply: Reply, old: int, size: int) -> int:
        try:
            theirs = decimal(utf8(reply.body).strip())
        except EvidenceError:
            return 0
        if theirs > size:
            raise AnchorError("witness.rollback", f"it saw {theirs} entries, and we have {size}")
        if theirs == old == size:
            raise AnchorError("witness.fork", f"it saw another root at {size} entries")
        return theirs

    def _read(self, reply: Reply, note: Note) -> Signature:
        said = text(reply.body.strip(), 200)
        match reply.status:
            case 200:
                try:
                    for signature in parse_signatures(utf8(reply.body)):
                        if signature.signer == self.key.signer:
                            if not self.key.check(note.text, signature.value):
                                raise EvidenceError("its cosignature bears no time")
                            return signature
                except EvidenceError as error:
                    raise AnchorError("witness.setup", str(error)) from None
                raise AnchorError("witness.setup", "it signs with another key than the one set")
            case 422:
                raise AnchorError("witness.fork", f"it saw another history: {said}")
            case 429:
                self._not_before = time.monotonic() + BACK_OFF_SECONDS
                raise AnchorError("", "it is busy")
            case 0:
                raise AnchorError("", said)
        rule = "witness.setup" if reply.status < 500 else ""
        raise AnchorError(rule, f"HTTP {reply.status}: {said}")
