"""Looks into another mount namespace or root from a process that has threads.

The work runs on a thread that is then thrown away, and must import nothing.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from miraged.kernel import linux

T = TypeVar("T")

_CLONE_FS = 0x200


def among_mounts(namespace: int, work: Callable[[], T]) -> T:
    """`work` runs at that namespace's root."""
    return _apart(lambda: linux.setns(namespace, linux.CLONE_NEWNS), work)


def below(folder: int, work: Callable[[], T]) -> T:
    """`work` runs with that folder as its root."""

    def enter() -> None:
        os.fchdir(folder)
        os.chroot(".")

    return _apart(enter, work)


def _apart(enter: Callable[[], None], work: Callable[[], T]) -> T:
    def visit() -> T:
        linux.unshare(_CLONE_FS)
        enter()
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(visit).result()
