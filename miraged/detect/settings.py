"""The `detection` section of the daemon's settings. It needs no numpy."""

from typing import Annotated, Literal

import msgspec

_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]


class DetectionSettings(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    sensor: Literal["auto", "probe", "none"] = "auto"
    # A notice: last-level misses a second, or with the probe, its mean time in nanoseconds.
    miss_rate: _Positive = 20e6
    probe_time: _Positive = 900
    # A clocked sender meets all of these.
    clock_score: _Positive = 20
    contrast: Annotated[float, msgspec.Meta(gt=1)] = 1.4
    cache_blur: _Share = 0.3
    cpu_blur: _Share = 0.15
    repetition: _Share = 0.55
    # A peer has either of these.
    listener_share: _Share = 0.15
    lock_score: _Positive = 5
    # A busy cgroup is under-sampled when less than this share of its time is sampled.
    coverage: _Share = 0.25
