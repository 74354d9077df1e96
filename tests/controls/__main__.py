"""`python -m tests.controls [WORD...]`: takes out each control in turn, and sees its test fail.

Words choose the rows whose claims hold one. The checkout is never changed.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.controls import CONTROLS, ROOT

_COPIED = ("miraged", "bpf", "tests")
# miraged's children ignore PYTHONPATH, so the copy is mounted where the checkout is installed.
_AMONG_COPIES = f'for name in {" ".join(_COPIED)}; do mount --bind "$0/$name" $name; done; "$@"'


def outcome(copy, test):
    """The first word of pytest's summary: PASSED, FAILED, or ERROR if the test never ran."""
    pytest = [sys.executable, "-B", "-m", "pytest", "-xq", "-rfE", "-p", "no:cacheprovider"]
    argv = ["unshare", "-m", "sh", "-ec", _AMONG_COPIES, copy, *pytest, f"tests/{test}"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=False)
    if not done.returncode:
        return "PASSED"
    return "FAILED" if f"\nFAILED tests/{test}" in done.stdout else "ERROR"


def fault(copy, control):
    source = (file := copy / control.file).read_text()
    if source.count(control.old) != 1:
        return f"`old` is not in {control.file} exactly once"
    if outcome(copy, control.test) != "PASSED":
        return "its test fails even with the control"
    file.write_text(source.replace(control.old, control.new))
    return {
        "FAILED": "",
        "PASSED": "its test passes without the control",
        "ERROR": "the replacement stops its test from running",
    }[outcome(copy, control.test)]


def main(words):
    chosen = [c for c in CONTROLS if not words or any(word in c.claim for word in words)]
    if not chosen:
        sys.exit("no claim holds any of those words")
    faults = 0
    for control in chosen:
        with tempfile.TemporaryDirectory(prefix="controls-") as copy:
            for name in _COPIED:
                shutil.copytree(ROOT / name, Path(copy, name))
            found = fault(Path(copy), control)
        print(f"FAULT {control.claim}: {found}" if found else f"ok    {control.claim}", flush=True)
        faults += bool(found)
    return int(bool(faults))


sys.exit(main(sys.argv[1:]))
