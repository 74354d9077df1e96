"""dnspython reads the same question from a DNS query that the gate accepts."""

import dns.message
import dns.name

from miraged.gate.dns import question
from miraged.policy.normal import MalformedError

SEEDS = [
    dns.message.make_query(name, kind, use_edns=0, id=1).to_wire()
    for name, kind in [("a.example.test", "A"), (".", "NS"), (("a" * 62 + ".") * 4 + "b", "TXT")]
]


def check(data):
    try:
        labels, kind, family, end = question(data)
    except MalformedError:
        return False
    (asked,) = dns.message.from_wire(data[:end], question_only=True).question
    assert (asked.name.labels, asked.rdtype, asked.rdclass) == ((*labels, b""), kind, family)
    return True
