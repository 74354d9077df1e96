"""Makes a zone's namespaces with bubblewrap, and leaves an idle init in them."""

import os
import select
from pathlib import Path

import msgspec

from miraged.errors import MiragedError
from miraged.kernel import linux, seccomp
from miraged.kernel.privileges import become
from miraged.text import text
from miraged.wire import Channel
from miraged.zones import tools, untrusted, users
from miraged.zones.forking import close_all_but, fork
from miraged.zones.furnish import HOSTNAME
from miraged.zones.messages import Build, Built, Holding
from miraged.zones.stage import Stage

# catatonit is static, so it runs in any root. All it does here is reap orphans.
_INIT = "/dev/.init"


def _in_memory(data: bytes) -> int:
    fd = linux.memfd_create("miraged")
    os.pwrite(fd, data, 0)
    return fd


def build(request: Build, caller: Channel, cgroup: int, netns: int) -> None:
    userns = users.new_namespace(request.first_id, tasks=request.tasks)
    stage = Stage(request, userns, lambda path, lock: caller.send(Holding(path), [lock]))
    init = os.open(tools.find("catatonit"), os.O_RDONLY)
    # The agent may take the init over, so it is filtered at least as tightly as any command.
    filters = [_in_memory(seccomp.set_id_filter(brokered=False)), _in_memory(seccomp.base_filter())]
    info, info_end = os.pipe()
    errors, errors_end = os.pipe()
    argv = [
        tools.find("bwrap"),
        *("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup"),
        *("--hostname", HOSTNAME, "--new-session", "--as-pid-1", "--cap-drop", "ALL"),
        *("--bind", stage.root, "/", "--proc", "/proc", "--dev", "/dev"),
        *("--perms", "1777", "--tmpfs", "/dev/shm"),
        *("--perms", "0111", "--ro-bind-data", str(init), _INIT, "--info-fd", str(info_end)),
    ]
    for source, target in stage.binds:
        argv += ["--dev-bind" if target.startswith("/dev/") else "--bind", source, target]
    for fd in filters:
        argv += ["--add-seccomp-fd", str(fd)]

    def start() -> None:
        linux.setns(netns, linux.CLONE_NEWNET)
        linux.setns(userns, linux.CLONE_NEWUSER)
        become(0, 0)
        linux.unshare(linux.CLONE_NEWTIME)  # A shared namespace's file could be locked.
        Path("/proc/sys/user/max_user_namespaces").write_text("0")
        for stdio in range(3):
            os.dup2(errors_end, stdio)
        for fd in (passed := [init, info_end, *filters]):
            os.set_inheritable(fd, True)
        close_all_but([*passed, caller.fileno()])
        os.execve(argv[0], [*argv, "--", _INIT, "-P"], {})

    fork(start, caller, cgroup=cgroup)
    os.close(info_end)
    os.close(errors_end)
    caller.send(Built(_await_init(info, errors), stage.writable))


def _await_init(info: int, errors: int) -> int:
    """Until it has become the init, bubblewrap's child still holds pieces of the host."""
    with open(info, "rb") as file:
        said = file.read()
    pid: int = msgspec.json.decode(said)["child-pid"] if said else 0
    while not select.select([errors], [], [], 0.0002)[0]:
        if untrusted.read(f"/proc/{pid}/cmdline").startswith(_INIT.encode()):
            return pid
    with open(errors, "rb") as file:
        raise MiragedError(f"cannot make the sandbox: {text(file.readline(1000).strip())}")
