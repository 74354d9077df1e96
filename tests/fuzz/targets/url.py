"""A normal form is a fixed point, and no server that decodes its path leaves the folder."""

import re
from urllib.parse import unquote, urlsplit

from miraged.policy.normal import MalformedError, join, parse_url
from tests.gate.test_any_bytes import SPLINTERS

SEEDS = [
    b"http://A.example.test.:80/a/./b%2f%7e?x=1;y=%2F",
    b"https://[::ffff:192.0.2.1]:8443/caf\xc3\xa9/%2541/\n../b",
    b"https://[2001:DB8::1]?q\n//other.example.test/#top",
    b"http://0xc0.0.513/pool/g%2B%2B_1.deb\n?page=2",
]
WORDS = [*SPLINTERS, b"%ef%bc%85", b"%e2%80%a5", b"%ef%bc%8f", b"%cc%81", b"%u002e", b"%25", b"%20"]


def _check_normal(url):
    written = str(url)
    assert re.fullmatch("[!-~]+", written) and parse_url(written.encode()) == url
    theirs = urlsplit(written)
    assert (theirs.hostname, theirs.path, theirs.query) == (url.host, url.path, url.query)
    path = url.path
    for _ in range(5):
        assert ".." not in re.split(r"[/\\]", re.sub(";[^/]*", "", path))
        path = unquote(path)


def check(data):
    """The line after the URL is a redirect's location."""
    first, _, location = data.partition(b"\n")
    try:
        url = parse_url(first)
    except MalformedError:
        return False
    _check_normal(url)
    try:
        hop = join(url, location)
    except MalformedError:
        return True
    _check_normal(hop)
    return True
