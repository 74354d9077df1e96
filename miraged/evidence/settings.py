"""The `witnesses:`, `tpm:` and `retention:` parts of the daemon's configuration."""

from typing import Annotated

import msgspec

from miraged.schema import Size

Seconds = Annotated[float, msgspec.Meta(gt=0, le=86400)]
Register = Annotated[int, msgspec.Meta(ge=0, le=15)]  # Software can reset some of those above.

DENIALS_A_SECOND = 100  # That the kernel itemises for a zone.


class WitnessServer(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    key: str  # Its verifier key, as `miraged witness --print-key` gives it.


class WitnessSettings(msgspec.Struct, forbid_unknown_fields=True):
    servers: list[WitnessServer] = []
    quorum: Annotated[int, msgspec.Meta(ge=1)] | None = None  # By default, more than half.
    required: bool = True  # No agent starts without a quorum, and runs freeze when it is lost.
    freeze_after: Seconds = 30


class RetentionSettings(msgspec.Struct, forbid_unknown_fields=True):
    days: Annotated[float, msgspec.Meta(gt=0)] = 180  # From a run's end.
    size: Size = 20 << 30  # Of all runs' logs, the live ones included.


class TpmSettings(msgspec.Struct, forbid_unknown_fields=True):
    tcti: str = "device:/dev/tpmrm0"
    pcrs: Annotated[list[Register], msgspec.Meta(min_length=1)] = msgspec.field(
        default_factory=lambda: list(range(8))
    )
