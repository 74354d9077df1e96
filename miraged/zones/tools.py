"""Finds the system's programs. `PACKAGES` has those that every zone is made with."""

import os
import shutil

from miraged.errors import MiragedError

PACKAGES = {"bwrap": "bubblewrap", "catatonit": "catatonit", "ip": "iproute2"}


def find(name: str) -> str:
    """Any other program is taken to be in a package of its own name."""
    if path := shutil.which(name, path=os.defpath):
        return path
    raise MiragedError(f"{name} is missing: apt-get install {PACKAGES.get(name, name)}")
