import subprocess
from pathlib import Path

import pytest

from miraged.errors import MiragedError
from miraged.kernel import mountinfo
from miraged.zones import network


def test_addresses_are_listed_whatever_an_interface_is_called():
    with network.inside(None):
        network.ip("link set lo up", "address add 192.0.2.1 peer 192.0.2.2 dev lo")
        subprocess.run(["ip", "link", "set", "lo", "alias", b'\xff"'], check=True)
        assert set(network.addresses()) - {"::1"} == {"127.0.0.1", "192.0.2.1"}


def test_a_link_that_cannot_be_made_is_explained():
    with network.inside(None), pytest.raises(MiragedError, match="Unknown device type"):
        network.ip("link add zone type none")


def test_a_mount_point_with_odd_bytes_is_read_back():
    path = Path("/a b\\040\t\n\udcff")
    line = b"1 2 0:3 / %b ro,nosuid shared:4 - tmpfs none rw\n" % mountinfo.escape(path)
    assert mountinfo.parse(line) == [("0:3", Path("/"), path, False, "tmpfs")]
