"""The programs that zones are made with."""

import os
import shutil

from miraged.errors import MiragedError

PACKAGES = {"bwrap": "bubblewrap", "catatonit": "catatonit", "ip": "iproute2"}


def find(name: str) -> str:
    if path := shutil.which(name, path=os.defpath):
        return path
    raise MiragedError(f"{name} is missing: apt-get install {PACKAGES[name]}")
