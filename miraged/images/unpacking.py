"""skopeo turns an image into one form and checks its digests; umoci unpacks that.

Both parse hostile bytes as root, so they see only /usr, the image and one scratch folder.
"""

import io
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from miraged.errors import MiragedError
from miraged.images import formats, layers
from miraged.text import text
from miraged.zones import tools

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP", "SYS_CHROOT"]
_STAGED = "/scratch/layout:image"
_LOG_PREFIX = re.compile(r'^(time=.*? msg="|\s*\u2a2f )')


class Unpacker:
    def __init__(self, source: Path, tag: str, scratch: Path) -> None:
        self._source, self._tag, self._scratch = source, tag, scratch

    def check(self) -> bytes:
        """Returns the image's configuration, byte for byte as it came."""
        transport = self._transport()
        name = f"{transport}:/source" + f":{self._tag}" * bool(self._tag)
        skopeo = ["skopeo", "--insecure-policy", "--tmpdir", "/scratch"]
        raw = self._run(*skopeo, "inspect", "--raw", "--config", name)
        config = formats.decode(raw, formats.Config)
        machine = os.uname().machine
        if (config.os, config.architecture) != ("linux", _ARCHITECTURES.get(machine, machine)):
            raise MiragedError(f"it is for {config.os}/{config.architecture}, not linux/{machine}")
        form = "--format=oci", "--dest-compress-format=gzip"  # umoci reads no zstd.
        self._run(*skopeo, "copy", "--quiet", *form, name, f"oci:{_STAGED}")
        layout = self._scratch / "layout"
        index = formats.decode((layout / "index.json").read_bytes(), formats.Index)
        manifest = formats.decode(index.manifests[0].path(layout).read_bytes(), formats.Manifest)
        staged = formats.decode(manifest.config.path(layout).read_bytes(), formats.Config)
        # umoci holds each layer to these digests, so the configuration's own names the whole root.
        if staged.rootfs != config.rootfs or len(manifest.layers) != len(config.rootfs.diff_ids):
            raise MiragedError("its layers are not those that its configuration lists")
        layers.check([layer.path(layout) for layer in manifest.layers])
        return raw

    def unpack(self) -> Path:
        self._run("umoci", "raw", "unpack", "--image", _STAGED, "/scratch/rootfs")
        return self._scratch / "rootfs"

    def _transport(self) -> str:
        if self._source.is_dir():
            if not (self._source / "index.json").is_file():
                raise MiragedError("it has no index.json, so it is no OCI layout; try --rootfs")
            return "oci"
        try:
            names = self._open_archive()
        except layers.DAMAGE:
            raise MiragedError("it is damaged, or not a tar file") from None
        if "manifest.json" in names:
            return "docker-archive"
        if "index.json" in names:
            return "oci-archive"
        raise MiragedError("it has no manifest.json or index.json; make it with `docker save`")

    def _open_archive(self) -> set[str]:
        """Returns which of the two tables of contents it has."""
        names: set[str] = set()
        free = shutil.disk_usage(self._scratch).free
        with tarfile.open(self._source) as archive:
            for entry in layers.members(archive):
                layers.require_room(entry.offset_data + entry.size, free)
                names |= {os.path.normpath(entry.name)} & {"manifest.json", "index.json"}
            # The skopeo of Debian 12 cannot read a compressed archive.
            if (stream := archive.fileobj) and not isinstance(stream, io.BufferedReader):
                self._source = self._scratch / "plain.tar"
                stream.seek(0)
                with self._source.open("wb") as plain:
                    while plain.tell() < archive.offset and (data := stream.read(1 << 20)):
                        plain.write(data)
        return names

    def _run(self, tool: str, *args: str) -> bytes:
        for needed in (tool, "bwrap"):
            tools.find(needed)
        argv = ["bwrap", "--unshare-net", "--unshare-pid", "--unshare-ipc", "--die-with-parent"]
        argv += ["--new-session", "--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev"]
        for folder in ("/usr", "/bin", "/lib", "/lib64"):
            argv += ["--ro-bind-try", folder, folder]
        argv += ["--ro-bind", str(self._source), "/source"]
        argv += ["--bind", str(self._scratch), "/scratch", "--cap-drop", "ALL"]
        for capability in _CAPABILITIES:
            argv += ["--cap-add", f"CAP_{capability}"]
        done = subprocess.run(
            [*argv, "--", tool, *args],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={"PATH": os.defpath, "HOME": "/scratch", "TMPDIR": "/scratch"},
            umask=0o022,
            check=False,
        )
        if done.returncode:
            said = text(done.stderr.strip().rpartition(b"\n")[2], 1000)
            said = _LOG_PREFIX.sub("", said).removesuffix('"').replace('\\"', '"')
            raise MiragedError(f"{tool} says: {said}")
        return done.stdout
