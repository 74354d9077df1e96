"""The book of alerts, as the state folder keeps it, and what to do about each kind."""

from pathlib import Path

import msgspec

from miraged.errors import MiragedError
from miraged.evidence.records import Figures, Severity

FILE = "alerts.json"


# By how a rule's name begins; the longest match holds. docs/alerts.md says more.
_ADVICE = {
    "layer.": "A frame reached the link that the socket hooks should have stopped. The link "
    "dropped it. Treat it as an attempt to escape: read the run's commands, then kill it.",
    "hook.": "Something on the host removed one of miraged's BPF programs, and it has been put "
    "back. Find what did, then thaw. Traffic in between passed one layer fewer.",
    "mount.": "The host replaced a guarded file in a writable mount, and the sandbox could write "
    "to the new one for a moment. Read that file before git next does, once the run has ended.",
    "mount.disarmed": "The sandbox left git settings or hooks in a writable mount that the host's "
    "git would have run. They have been renamed. Read each before you put it back.",
    "mount.unchecked": "A writable mount could not be searched for git settings and hooks that the "
    "sandbox left. Look for new repositories in it before you run git there.",
    "probing": "The sandbox was denied many different destinations in a short time. Nothing got "
    "through. Read its denials: a scan calls for a kill, an honest tool for a rule or `quiet`.",
    "proxy.": "The package proxy lied or fetched unasked, and has been replaced, with an empty "
    "cache. No workload got its bytes. Check the proxy's version, and what it had served.",
    "fleet.": "This host cannot publish to the broker. Its evidence waits on disk, and goes when "
    "the broker answers. Check the broker, and the `fleet` settings.",
    "witness.setup": "A witness refuses this host. Give it this host's `miraged trust` output, "
    "and check the URL and key in the configuration.",
    "witness.": "A witness remembers a ledger that this host's does not extend. Unless the state "
    "folder was restored or copied, treat the host as compromised.",
    "tpm.": "The TPM did not quote. Check the device and the `tpm` settings.",
    "disk.": "The state folder's disk is nearly full. Make room, or kill the culprit. Runs that "
    "were frozen for it go on by themselves.",
    "log.": "The run has used its share of log. Raise `log_size`, reload and thaw; or kill it.",
    "sink.": "The webhook does not answer. Alerts are kept, and are sent when it does.",
    "cache.": "The sandbox's use of a cache or core looks like signalling. Look at the plot in its "
    "report; to be safe, give it `limits: {cores: N}` or move it to another host.",
    "cache.miss_rate": "The sandbox makes heavy use of memory, as much honest work does. Alone, "
    "this calls for nothing.",
    "proxy.signalling": "The sandbox fetched many versions of a package, some of which another "
    "member of its group had fetched first. If neither had cause to, take them out of the group.",
    "dns.tunnel": "The sandbox's DNS queries look like a tunnel's. The gate forwards none, so "
    "nothing left. Read the run's commands.",
    "information.": "The sandbox has spent a rule's `budget` on requests that upstream did not "
    "confirm. Read them: if they are honest, raise the budget, reload and thaw; if not, kill it.",
    "": "Read the run's records around this time, with `miraged events --sandbox`.",
}


class Entry(msgspec.Struct, kw_only=True):
    id: str
    rule: str
    severity: Severity
    culprit: str
    peers: list[str]
    runs: list[str]  # Whose logs hold it.
    figures: Figures
    first: str
    last: str
    count: int = 1
    response: str = "record"
    acknowledged: str = ""  # When.
    delivered: bool = False  # To the webhook.

    @property
    def wants_attention(self) -> bool:
        return not self.acknowledged and self.severity != "notice"

    @property
    def advice(self) -> str:
        return _ADVICE[max(filter(self.rule.startswith, _ADVICE), key=len)]


class Book(msgspec.Struct):
    version: int = 1
    entries: list[Entry] = []

    @classmethod
    def read(cls, state_dir: Path) -> "Book":
        try:
            return msgspec.json.decode((state_dir / FILE).read_bytes(), type=cls)
        except FileNotFoundError:
            return cls()
        except msgspec.DecodeError as error:
            raise MiragedError(f"{state_dir / FILE} is damaged ({error}): move it away") from None

    def find(self, alert_id: str) -> Entry:
        for entry in self.entries:
            if entry.id == alert_id:
                return entry
        raise MiragedError(f"there is no alert {alert_id!r}; `miraged alerts --all` lists them")
