"""A policy that loads can be enforced and reviewed, and its encoding is itself that policy."""

import re

from miraged import yamlfile
from miraged.errors import MiragedError
from miraged.paths import shipped
from miraged.policy import review
from miraged.policy.matching import Matcher
from miraged.policy.model import Policy, encode
from tests.fuzz.scratch import saved
from tests.unit.policy.test_loading import FULL

SEEDS = [
    FULL.encode(),
    b"version: 1\nlimits: {memory: 8 GiB, cpus: 1.5, pids: 9}\ninbound: [9, 8]\n",
    b"version: 1\nallow:\n- {cidr: 192.0.2.7, ports: [2]}\n- {cidr: '2001:DB8::/32', ports: 3}\n",
    b"version: 1\nallow: {url: 'http://*.a.test:81/%7e/', budget: 0}\nhosts: {a.test: 10.0.0.0/8}",
    b'version: 1\nproxy: {command: ["\\u00e9", "a\\tb"], port: 1}\n',
    *(path.read_bytes() for path in sorted(shipped("policies").glob("*.yaml"))),
]
WORDS = [
    *rb"\ud800 \0 \x7f \x85 \n \u2028 \ufffe \U0001f600 &a *a ~ ? | >- --- %YAML !! [] {}".split(),
    *b"::ffff: %eth0 *. /0 .. null cidr: ports: budget: env: header:".split(),
]


def check(data):
    try:
        policy = yamlfile.load(saved(data), Policy)
    except MiragedError as error:
        assert re.match(r".*input:\d+: ", str(error)) and str(error).encode()
        return False
    assert yamlfile.load(saved(encode(policy)), Policy) == policy
    Matcher(policy)
    assert "".join([review.summary(policy), *review.warnings(policy)]).encode()
    return True
