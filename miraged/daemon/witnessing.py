"""Gets the ledger's checkpoints cosigned by witnesses, and quoted by a TPM.

It works in rounds, each on the newest checkpoint, because a quorum counts only if its members
signed the same one.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import structlog

from miraged.daemon.tpm import Tpm
from miraged.daemon.witness_peer import AnchorError, Courier, Peer
from miraged.errors import MiragedError, describe
from miraged.evidence.entries import Quote
from miraged.evidence.keyring import MAX_KEYS
from miraged.evidence.note import MAX_SIGNATURES, Note, Signature, checkpoint_in
from miraged.evidence.records import Figures, Severity
from miraged.evidence.settings import TpmSettings, WitnessSettings
from miraged.evidence.store import Store

ROUND_SECONDS = 4
WAIT_SECONDS = 5
OUTAGE_WAIT_SECONDS = 1  # Once a wait has failed, and until a round succeeds.
PATIENCE_SECONDS = 0.5  # For a witness that the quorum can do without.
RETRY_SECONDS = 0.5

MAX_WITNESSES = MAX_SIGNATURES - MAX_KEYS  # With more, no verifier could read a checkpoint.

OnAlert = Callable[[str, Severity, Figures], object]
_Answer = Signature | Quote
_CRITICAL = ("witness.fork", "witness.rollback")

log = structlog.get_logger()


class _Anchor:
    """A witness or the TPM, which is asked one thing at a time."""

    def __init__(self, name: str, ask: Callable[[str], Awaitable[_Answer]], alert: OnAlert) -> None:
        self.name = name
        self.fault = ""
        self.lagging = False
        self.task: asyncio.Task[_Answer | None] | None = None
        self._ask, self._alert = ask, alert
        self.alerted: set[str] = set()

    async def ask(self, note: str) -> _Answer | None:
        try:
            answer = await self._ask(note)
        except AnchorError as error:
            if not self.fault:
                log.warning("no anchor", anchor=self.name, why=str(error))
            self.fault = str(error)
            if error.rule and error.rule not in self.alerted:
                self.alerted.add(error.rule)
                severity: Severity = "critical" if error.rule in _CRITICAL else "warning"
                self._alert(error.rule, severity, {"anchor": self.name, "why": self.fault})
            return None
        self.fault = ""
        self.alerted.clear()
        return answer


class Witnessing:
    def __init__(
        self,
        store: Store,
        witnesses: WitnessSettings,
        tpm: TpmSettings | None,
        uid: int,
        on_alert: OnAlert,
    ) -> None:
        servers = witnesses.servers
        if len(servers) > MAX_WITNESSES:
            raise MiragedError(f"witnesses: list at most {MAX_WITNESSES} servers")
        self._store, self._freeze_after = store, witnesses.freeze_after
        self._courier = Courier(uid, [server.url for server in servers])
        self._peers = [
            Peer(server, store.ledger, partial(self._courier.post, number))
            for number, server in enumerate(servers)
        ]
        self._quorum = witnesses.quorum or (len(servers) // 2 + 1 if servers else 0)
        if len({peer.key.public for peer in self._peers}) < len(servers):
            raise MiragedError("witnesses: two servers have the same key")
        if self._quorum > len(servers):
            raise MiragedError(f"witnesses: a quorum of {self._quorum} needs that many servers")
        self.required = witnesses.required and bool(servers)
        self._anchors = [_Anchor(peer.key.name, peer.cosign, on_alert) for peer in self._peers]
        self._tpm = Tpm(tpm, store.state_dir) if tpm else None
        if self._tpm:
            self._anchors.append(_Anchor("the TPM", partial(_quote, self._tpm), on_alert))
        store.ledger.witnessed = bool(self._anchors)
        self._anchored = ""  # The newest checkpoint that has all that it needs.
        self._logged: tuple[str, int] = "", 0
        self._outage = False
        self._waiting_since: float | None = None
        self._news, self._progress = asyncio.Event(), asyncio.Condition()
        self._rounds: asyncio.Task[None] | None = None

    async def start(self) -> None:
        if self._tpm:
            await asyncio.to_thread(self._tpm.prepare)
        if self._peers:
            self._courier.start()
        if self._anchors:
            self._rounds = asyncio.create_task(self._run())
            self.notify()

    async def close(self) -> None:
        tasks = [task for task in [self._rounds, *(a.task for a in self._anchors)] if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._courier.close()

    def alert_again(self) -> None:
        """For sandboxes that were adopted after the first answers came."""
        for anchor in self._anchors:
            anchor.alerted.clear()

    def notify(self) -> None:
        if self._anchors and self._store.ledger.note != self._anchored:
            self._waiting_since = self._waiting_since or time.monotonic()
            self._news.set()

    @property
    def overdue(self) -> bool:
        since = self._waiting_since
        return self.required and since is not None and time.monotonic() - since > self._freeze_after

    async def cosigned(self) -> None:
        """Waits until the newest checkpoint, or a later one, has its quorum and its quote."""
        if not self._anchors:
            return
        size = _size(self._store.ledger.note)
        self.notify()
        seconds = OUTAGE_WAIT_SECONDS if self._outage else WAIT_SECONDS
        try:
            async with asyncio.timeout(seconds), self._progress:
                await self._progress.wait_for(lambda: _size(self._anchored) >= size)
        except TimeoutError:
            self._outage = True
            faults = "; ".join(f"{a.name}: {a.fault}" for a in self._anchors if a.fault)
            raise MiragedError(f"the ledger was not cosigned ({faults or 'no answer'})") from None

    async def _run(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            note, began = self._store.ledger.note, time.monotonic()
            if note == self._anchored:
                continue
            if await self._record(note, await self._round(note)):
                self._anchored, self._outage = note, False
                self._waiting_since = None if self._store.ledger.note == note else began
                async with self._progress:
                    self._progress.notify_all()
            else:
                await asyncio.sleep(RETRY_SECONDS)
            self.notify()

    async def _round(self, note: str) -> list[_Answer]:
        """One that failed or was late last time is asked again, but waited for only if needed."""
        asked = {}
        for anchor in self._anchors:
            if not anchor.task or anchor.task.done():
                anchor.task = asyncio.create_task(anchor.ask(note))
                asked[anchor.task] = anchor

        def answers() -> list[_Answer]:
            return [answer for task in asked if task.done() and (answer := task.result())]

        with suppress(TimeoutError):
            async with asyncio.timeout(ROUND_SECONDS):
                while not self._enough(answers()) and (left := [t for t in asked if not t.done()]):
                    await asyncio.wait(left, return_when=asyncio.FIRST_COMPLETED)
        if sound := [task for task, a in asked.items() if not task.done() and not a.lagging]:
            await asyncio.wait(sound, timeout=PATIENCE_SECONDS)
        for task, anchor in asked.items():
            anchor.lagging = not (task.done() and task.result())
        return answers()

    def _enough(self, answers: list[_Answer]) -> bool:
        quotes = sum(isinstance(answer, Quote) for answer in answers)
        return len(answers) - quotes >= self._quorum and quotes == (self._tpm is not None)

    async def _record(self, signed: str, answers: list[_Answer]) -> bool:
        enough = self._enough(answers)
        if not enough and len(answers) <= (self._logged[1] if self._logged[0] == signed else 0):
            return False  # A retry that got no further must not grow the ledger.
        note = Note.parse(signed)
        note.signatures.extend(answer for answer in answers if isinstance(answer, Signature))
        quote = next((answer for answer in answers if isinstance(answer, Quote)), None)
        try:
            await asyncio.to_thread(self._store.add_witnessed, str(note), quote, enough)
        except OSError as error:
            log.warning("cannot record cosignatures", error=describe(error))
            return False
        self._logged = signed, len(answers)
        return enough


def _size(note: str) -> int:
    return checkpoint_in(note).size if note else 0


async def _quote(tpm: Tpm, note: str) -> Quote:
    try:
        return await asyncio.to_thread(tpm.quote, Note.parse(note).text)
    except (MiragedError, OSError) as error:
        raise AnchorError("tpm.fault", describe(error)) from None
