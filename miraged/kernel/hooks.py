"""miraged's programs on a cgroup, beside whatever else is there."""

from collections.abc import Mapping

from miraged.kernel import libbpf

_OURS = "miraged_"


def _ours(cgroup: int, attach_type: int) -> list[int]:
    present = libbpf.attached(cgroup, attach_type)
    return [found for found in present if libbpf.program_name(found).startswith(_OURS)]


class CgroupHooks:
    """`programs` has a descriptor for each attach type."""

    def __init__(self, programs: Mapping[int, int]) -> None:
        self._programs = {kind: (fd, libbpf.program_id(fd)) for kind, fd in programs.items()}

    def place(self, cgroup: int) -> None:
        """In place of an earlier daemon's, if any, with no moment between."""
        for kind, (program, program_id) in self._programs.items():
            present = _ours(cgroup, kind)
            if program_id not in present:
                libbpf.attach(program, cgroup, kind, next(iter(present), None))

    def would_displace(self, cgroup: int) -> bool:
        return any(libbpf.runs_alone(cgroup, kind) for kind in self._programs)

    def remove(self, cgroup: int) -> None:
        for kind in self._programs:
            for program_id in _ours(cgroup, kind):
                libbpf.detach(program_id, cgroup, kind)

    def missing(self, cgroup: int) -> list[str]:
        return [
            f"cgroup hook {libbpf.program_name(program_id)}"
            for kind, (_, program_id) in self._programs.items()
            if program_id not in libbpf.attached(cgroup, kind)
        ]
