"""A burst in any thread leaves the process no bigger."""

import subprocess
import sys

BURST = """
import sys, threading
from miraged import heap

def size():
    return int(open("/proc/self/status").read().partition("RssAnon:")[2].split()[0]) >> 10

def burst():
    bytes(20 << 20)  # From now on, glibc keeps twice as much when it is freed.
    return [b"x" * 100_000 for _ in range(300)]

if sys.argv[1:]:
    heap.share()
before = size()
(thread := threading.Thread(target=burst)).start()
thread.join()
heap.give_back()
print(size() - before)
"""


def growth(*argv):
    return int(subprocess.check_output([sys.executable, "-c", BURST, *argv]))


def test_what_another_thread_freed_is_given_back():
    assert growth() > 10
    assert growth("shared") < 2
