"""The Python API beside podman, then Inspect and attached containers, each beside its own peer.

Both run the demo's Debian root as an image, with no network. podman is driven by its command line,
which is how Inspect drives Docker.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import miraged
from benchmarks import attached, evals
from benchmarks.common import milliseconds, row, workplace
from miraged.api import lingering
from tests.support.containers import Site
from tests.support.images import Image
from tests.support.machine import DEMO_DATA

NAME = "example.test/bench:1"
ROUNDS = 7
FILES = {"1 kB": 1000, "50 MiB": 50 << 20}

Times = dict[str, list[float]]


def use(
    times: Times,
    execute: Callable[[], object],
    write: Callable[[bytes], object],
    read: Callable[[], bytes],
) -> None:
    times["exec"] += [milliseconds(execute) for _ in range(3)]
    for size, count in FILES.items():
        data = os.urandom(count)
        times[f"write {size}"].append(milliseconds(partial(write, data)))
        back = keep(times[f"read {size}"], read)
        assert back == data


def keep(times: list[float], work: Callable):
    """Times the work, and returns its result."""
    results = []
    times.append(milliseconds(lambda: results.append(work())))
    return results.pop()


def with_miraged(times: Times, folder: Path) -> None:
    create = partial(miraged.Sandbox, state_dir=folder / "state", image=folder / "image.tar")
    with keep(times["create"], create) as box:
        write, read = partial(box.write_file, "/file"), partial(box.read_file, "/file")
        use(times, partial(box.exec, ["true"]), write, read)
        keep(times["end"], box.close)


def podman(folder: Path, *args: str, data: bytes = b"") -> bytes:
    argv = ["podman", "--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none"]
    argv += [f"--{name}={folder}/podman-{name}" for name in ("root", "runroot", "tmpdir")]
    argv += ["--storage-driver=overlay", *args]
    return subprocess.run(argv, input=data, stdout=subprocess.PIPE, check=True).stdout


def with_podman(times: Times, folder: Path) -> None:
    flags = ["--detach", "--name=box", "--network=none", "--pids-limit=0"]
    flags += ["--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"]
    keep(times["create"], partial(podman, folder, "run", *flags, NAME, "sleep", "600"))
    try:
        use(
            times,
            lambda: podman(folder, "exec", "box", "true"),
            lambda data: podman(folder, "exec", "-i", "box", "sh", "-c", "cat > /file", data=data),
            lambda: podman(folder, "exec", "box", "cat", "/file"),
        )
    finally:
        keep(times["end"], partial(podman, folder, "rm", "--force", "--time=0", "box"))


def measure(once: Callable[[Times, Path], None], folder: Path) -> Times:
    once(defaultdict(list), folder)  # The image is unpacked, and caches are warm.
    times: Times = defaultdict(list)
    for _ in range(ROUNDS):
        once(times, folder)
    return times


def print_podmans(folder: Path) -> None:
    podman(folder, "load", "--quiet", f"--input={folder}/image.tar")
    print(json.dumps(measure(with_podman, folder)))


def calls(folder: Path, site: Site) -> None:
    layer = subprocess.check_output(["tar", "-C", DEMO_DATA / "root", "-c", "."])
    Image(layer).saved(folder / "image.tar", NAME)
    ours = measure(with_miraged, folder)
    lingering.release(folder / "state")
    # In the site's cgroup and namespaces, so that podman leaves nothing on the host.
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    argv = sys.executable, "-m", "benchmarks.api", "podman", folder
    theirs = json.loads(site.run(*argv, env=env, timeout=None).stdout)
    for work, times in ours.items():
        goal = 0.2 if work == "create" else 1
        row(f"Python API: {work}", "ms", times, "podman", theirs[work], at_most=goal)


def main() -> None:
    """With arguments, only the parts that they name."""
    if sys.argv[1:2] == ["podman"]:
        print_podmans(Path(sys.argv[2]))
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(workplace())  # Its folder is in /var/tmp, which a site hides.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=DEMO_DATA.parent)))
        site = stack.enter_context(contextlib.closing(Site(folder)))
        parts = {
            "calls": partial(calls, folder, site),
            "inspect": partial(evals.main, folder),
            "attached": partial(attached.main, folder, site),
        }
        for name in sys.argv[1:] or parts:
            parts[name]()


if __name__ == "__main__":
    main()
