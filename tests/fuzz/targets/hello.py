"""A hello has one meaning however it arrives, and OpenSSL reads no other server name in it."""

import ssl
from contextlib import suppress

from miraged.gate.hello import parse
from miraged.policy.normal import MalformedError, parse_host
from tests.gate.test_hello import message, named, records


def _real_hello():
    context, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.set_alpn_protocols(["h2", "http/1.1"])
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, False, "A.example.test").do_handshake()
    return outgoing.read()


SEEDS = [_real_hello(), records(_real_hello()[5:], 90), records(message(named(b"a.test")), 7)]

_SERVER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


def _names_openssl_reads(data):
    names, incoming = [], ssl.MemoryBIO()
    _SERVER.sni_callback = lambda _, name, __: names.append(name)
    incoming.write(data)
    with suppress(ssl.SSLError):
        _SERVER.wrap_bio(incoming, ssl.MemoryBIO(), True).do_handshake()
    return {parse_host(name.encode()) if name else "" for name in names}


def check(data):
    try:
        hello = parse(data)
    except MalformedError:
        return False
    if hello is None:
        return False
    assert parse(data[: len(data) // 2]) in (None, hello) and parse(data + b"more") == hello
    assert _names_openssl_reads(data) <= {hello.server_name}
    return True
