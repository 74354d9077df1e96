"""The programs for containers, once they are loaded."""

from miraged.kernel import libbpf, programs
from miraged.kernel.enforcer import Enforcer
from miraged.kernel.hooks import CgroupHooks
from miraged.kernel.tc import Filters

_SKB_INGRESS, _SKB_EGRESS = 0, 1


class Kit:
    def __init__(self, enforcer: Enforcer) -> None:
        """It may run the compiler, so it belongs in a thread."""
        self._compiled = compiled = programs.load_containers(enforcer.loaded)
        self.enforcer = enforcer
        self.maps = compiled.maps
        self.programs = compiled.programs
        self.ids = {name: libbpf.program_id(fd) for name, fd in compiled.programs.items()}
        self.hooks = {
            "enforce": CgroupHooks(programs.by_attach_type(compiled, programs.CONTAINER_HOOKS)),
            "audit": CgroupHooks(programs.by_attach_type(compiled, programs.AUDIT_HOOKS)),
            "observe": CgroupHooks(programs.by_attach_type(compiled, programs.OBSERVING_HOOKS)),
        }
        hold = compiled.programs[programs.HOLD]
        self.hold = CgroupHooks({_SKB_INGRESS: hold, _SKB_EGRESS: hold})
        self.host_filters = Filters()

    def close(self) -> None:
        self.host_filters.close()
        self._compiled.close()
