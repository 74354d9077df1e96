"""For the parsers that take a path."""

from pathlib import Path
from tempfile import TemporaryDirectory

_folder = TemporaryDirectory(prefix="miraged-fuzz-")
FOLDER = Path(_folder.name)


def saved(data, name="input"):
    (path := FOLDER / name).parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)  # ext4 would flush a file that is truncated and written again.
    path.write_bytes(data)
    return path
