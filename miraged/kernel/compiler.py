"""The compiler process: C on stdin; instructions and the shapes of maps, as JSON, on stdout.

It runs under the distribution's Python, the only one that has bcc, so it imports nothing of
miraged. LLVM's memory goes when it does.
"""

import base64
import ctypes
import json
import os
import sys
import sysconfig
from pathlib import Path

_HEADERS = ["/usr/include", f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}"]
_SHAPE = "map_type", "key_size", "value_size", "max_entries", "map_flags"


def _shape(fd: int) -> list[int]:
    lines = Path(f"/proc/self/fdinfo/{fd}").read_text().splitlines()
    fields = dict(line.split(":", 1) for line in lines)
    return [int(fields[name], 0) for name in _SHAPE]


def _libraries() -> set[str]:
    rows = map(str.split, Path("/proc/self/maps").read_text().splitlines())
    return {row[-1] for row in rows if row[-1].startswith("/") and "x" in row[1]}


def main() -> None:
    os.environ["BCC_KERNEL_SOURCE"] = sys.argv[1]
    try:
        import bcc
        from bcc.libbcc import lib
    except ImportError:
        sys.exit(f"{sys.executable} has no bcc: apt-get install python3-bpfcc")
    flags = ["-U__KERNEL__", "-Wno-macro-redefined", *(f"-idirafter{at}" for at in _HEADERS)]
    built = bcc.BPF(text=sys.stdin.read(), cflags=flags)
    # bcc has no wrapper class for every kind of map, so ask its library.
    module = ctypes.c_void_p(built.module)
    lib.bpf_table_name.restype = ctypes.c_char_p
    maps, programs = {}, {}
    for number in range(lib.bpf_num_tables(module)):
        name = lib.bpf_table_name(module, ctypes.c_size_t(number))
        fd = lib.bpf_table_fd(module, name)
        maps[fd] = [name.decode(), *_shape(fd)]
    for number in range(lib.bpf_num_functions(module)):
        name = lib.bpf_function_name(module, number)
        programs[name.decode()] = base64.b64encode(built.dump_func(name)).decode()
    # An upgrade of the headers renames files into their folder, which shows in its times.
    used = [*_libraries(), bcc.__file__, "/usr/include/linux"]
    print(json.dumps({"maps": maps, "programs": programs, "used": used}), flush=True)
    os._exit(0)  # Tearing LLVM down takes longer than the exit does.


if __name__ == "__main__":
    main()
