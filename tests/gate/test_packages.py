"""The path through a proxy zone, with a proxy that misbehaves in each way."""

import hashlib
import http.client
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from miraged.evidence.records import Http
from miraged.gate.limits import BLOCK, MAX_PROXY_REQUESTS, STRIDE
from tests.gate.harness import until
from tests.support.proxy import FAULTS, LIES, NOTE, QUIRKS
from tests.support.upstream import Reply, Upstream

PACKAGE = random.Random(1).randbytes(5 * BLOCK + 17)
HEADERS = {"Content-Type": "application/x-deb", "ETag": '"1"'}


@pytest.fixture
def url(upstream):
    upstream.default = Reply(PACKAGE, headers=HEADERS)
    return f"{upstream.url}/pool/a.deb"


@pytest.fixture
def behind(gate, upstream):
    def behind(manner, **policy):
        repositories = [{"url": [f"{upstream.url}/"]}]
        return gate.open(upstream, manner=manner, repositories=repositories, **policy)

    return behind


def faults(sandbox):
    return [record for record in sandbox.records(Http) if record.error.startswith("proxy fault")]


def test_a_package_shows_both_hops_and_then_comes_from_the_cache(behind, upstream, url):
    sandbox = behind("honest")
    for _ in range(2):
        reply = sandbox.get(url)
        assert (reply.body, reply.headers["ETag"]) == (PACKAGE, '"1"')
    assert upstream.targets == ["/pool/a.deb"]
    records = sandbox.records(Http, url=url, status=200, received=len(PACKAGE))
    hops = [("proxy", "direct"), ("workload", "proxy"), ("workload", "cache")]
    assert [(record.zone, record.route) for record in records] == hops
    assert {record.sha256 for record in records} == {hashlib.sha256(PACKAGE).hexdigest()}


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK])
def test_every_size_around_a_block_arrives_whole(behind, upstream, url, size, chunked):
    body = PACKAGE[:size]
    upstream.default = Reply([body] * bool(body) if chunked else body)
    sandbox = behind("honest")
    assert [sandbox.get(url).body for _ in range(2)] == [body] * 2
    assert (len(upstream.requests), sandbox.proxy.lies) == (1, [])


def test_indexes_and_head_requests_start_the_proxy_but_go_round_it(behind, upstream, url):
    sandbox = behind("honest")
    assert sandbox.get(f"{upstream.url}/dists/Release").body == PACKAGE
    assert sandbox.get(url, "HEAD").status == 200
    sandbox.records()
    assert (sandbox.proxy.generation, sandbox.proxy.server.asked) == (1, [])


def test_with_no_proxy_a_package_goes_straight_and_has_a_digest(behind, url):
    sandbox = behind(None)
    assert sandbox.get(url).body == PACKAGE
    [record] = sandbox.records()
    assert (record.route, record.sha256) == ("direct", hashlib.sha256(PACKAGE).hexdigest())


@pytest.mark.parametrize("manner", LIES)
def test_a_lie_is_reported_and_the_workload_gets_the_right_bytes(behind, upstream, url, manner):
    sandbox = behind(manner)
    assert sandbox.get(url).body == PACKAGE
    if manner == "corrupts_its_cache":
        assert sandbox.get(url).body == PACKAGE
    [lie] = until(lambda: sandbox.proxy.lies)
    assert (lie.rule, lie.generation) == (LIES[manner], 1)
    assert sandbox.get(url).body == PACKAGE
    assert (sandbox.proxy.generation, sandbox.records(Http)[-1].route) == (2, "proxy")
    assert {(seen.method, seen.target) for seen in upstream.requests} == {("GET", "/pool/a.deb")}
    if lie.rule == "proxy.unasked_fetch":
        assert len(sandbox.records(zone="proxy", verdict="deny")) == 1


@pytest.mark.parametrize("manner", [*FAULTS, "never_starts"])
def test_a_fault_is_on_record_and_is_no_lie(behind, url, manner):
    sandbox = behind(manner)
    reply = sandbox.get(url)
    assert reply.body == PACKAGE and NOTE not in str(reply.headers)
    assert (len(faults(sandbox)), sandbox.reasons(), sandbox.proxy.lies) == (1, [], [])


@pytest.mark.parametrize("manner", QUIRKS)
def test_an_honest_proxy_s_quirks_raise_nothing_and_carry_nothing(behind, upstream, url, manner):
    sandbox = behind(manner)
    for _ in range(3):
        reply = sandbox.get(url, headers={"X-Agent": "secret"})
        assert reply.body == PACKAGE and NOTE not in str(reply.headers)
    assert (faults(sandbox), sandbox.proxy.lies) == ([], [])
    assert len(upstream.requests) == (3 if manner == "forgets" else 1)
    assert NOTE not in str(upstream.requests) and "range" not in upstream.requests[0].headers
    told = str(sandbox.proxy.server.asked)
    assert "secret" not in told and "pool" not in told and upstream.host not in told


@pytest.mark.parametrize("status", [404, 500, 302])
def test_errors_and_redirects_go_round_the_proxy(behind, upstream, url, status):
    upstream.default = Reply(b"upstream's words", status, {"Location": "/pool/b.deb"})
    sandbox = behind("honest")
    reply = sandbox.get(url)
    assert (reply.status, reply.body) == (status, b"upstream's words")
    assert (len(upstream.requests), faults(sandbox), sandbox.proxy.lies) == (1, [], [])


def test_a_broken_upstream_is_not_blamed_on_the_proxy(behind, upstream, url):
    def broken():
        yield PACKAGE
        raise ConnectionError

    sandbox = behind("honest")
    upstream.default = Reply(broken())
    reply = sandbox.get(url)
    assert (reply.status, reply.headers["X-Miraged"]) == (502, "upstream error")
    assert (faults(sandbox), sandbox.proxy.lies) == ([], [])


def test_a_file_that_changes_upstream_is_no_lie(behind, upstream, url):
    sandbox = behind("forgets")
    assert sandbox.get(url).body == PACKAGE
    upstream.default = PACKAGE[::-1]
    assert (sandbox.get(url).body, sandbox.proxy.lies) == (PACKAGE[::-1], [])


@pytest.mark.parametrize("second", [PACKAGE[::-1], PACKAGE[:-1], PACKAGE * 2], ids=len)
def test_two_versions_are_never_spliced_after_a_fault(behind, upstream, url, second):
    versions = iter([PACKAGE, second])
    upstream.default = lambda _: next(versions)
    with pytest.raises(http.client.IncompleteRead) as cut:
        behind("dies_midway").get(url)
    assert cut.value.partial and PACKAGE.startswith(cut.value.partial)


def test_a_cancelled_download_is_no_lie(behind, upstream, url):
    sandbox, go_on = behind("honest"), threading.Event()
    upstream.default = lambda _: go_on.wait(20) and PACKAGE
    other = behind("honest")
    with other.dial() as sock:
        sock.sendall(f"GET {url} HTTP/1.1\r\n\r\n".encode())
        until(lambda: upstream.requests)
        other.close()
    go_on.set()
    assert [record.zone for record in other.records(Http) if record.error] == ["proxy", "workload"]
    for _ in range(20):
        sandbox.begin(url).client.close()
    assert (sandbox.get(url).body, sandbox.proxy.lies, other.proxy.lies) == (PACKAGE, [], [])


def test_25_downloads_at_once_succeed(behind, upstream, url):
    sandbox = behind("honest")
    urls = [f"{upstream.url}/pool/{n % 7}.deb" for n in range(25)]
    with ThreadPoolExecutor(25) as pool:
        assert [reply.body for reply in pool.map(sandbox.get, urls)] == [PACKAGE] * 25
    assert (faults(sandbox), sandbox.proxy.lies) == ([], [])


def test_downloads_past_what_a_proxy_takes_at_once_go_straight(behind, upstream):
    count = MAX_PROXY_REQUESTS + 1
    all_asked = threading.Barrier(count, timeout=20)
    upstream.default = lambda _: str(all_asked.wait()).encode()
    sandbox = behind("honest")
    with ThreadPoolExecutor(count) as pool:
        replies = pool.map(sandbox.get, [f"{upstream.url}/{n}.deb" for n in range(count)])
    assert {int(reply.body) for reply in replies} == set(range(count))
    routes = sorted(record.route for record in sandbox.records(zone="workload"))
    assert (routes, faults(sandbox)) == (["direct"] + ["proxy"] * MAX_PROXY_REQUESTS, [])


def test_only_a_group_shares_a_cache_and_it_outlasts_its_members(behind, upstream, url):
    first = behind("honest", group="team")
    first.get(url)
    first.close()
    assert behind("honest", group="team").get(url).body == PACKAGE
    assert len(upstream.requests) == 1
    behind("honest").get(url)
    assert len(upstream.requests) == 2


def test_a_member_that_pins_a_name_elsewhere_cannot_poison_its_group(behind, upstream, url):
    with Upstream(address="127.0.0.2", port=upstream.port) as elsewhere:
        elsewhere.default = b"poison"
        assert behind("honest", group="team", hosts=elsewhere.hosts).get(url).body == b"poison"
    assert behind("honest", group="team").get(url).body == PACKAGE


def test_a_damaged_table_never_accuses_the_proxy(behind, upstream, url):
    sandbox = behind("honest")
    sandbox.get(url)
    sandbox.proxy.table.seek(-1, 2)
    last = sandbox.proxy.table.read(1)[0]
    sandbox.proxy.table.seek(-1, 2)
    sandbox.proxy.table.write(bytes([last ^ 1]))
    sandbox.proxy.table.flush()
    assert (sandbox.get(url).body, sandbox.proxy.lies) == (PACKAGE, [])
    assert len(upstream.requests) == 2


DATE, LATER = "Sat, 01 Jan 2000 00:00:00 GMT", "Sun, 02 Jan 2000 00:00:00 GMT"
SIZE = len(PACKAGE)


@pytest.mark.parametrize("path", ["a.deb", "index"])
def test_the_gate_answers_ranges_and_conditions_itself(behind, upstream, path):
    upstream.default = Reply(PACKAGE, headers=HEADERS | {"Last-Modified": DATE})
    sandbox = behind("honest")
    for headers, status, part in [
        ({"Range": "bytes=200000-"}, 206, slice(200_000, None)),
        ({"Range": "bytes=5-9"}, 206, slice(5, 10)),
        ({"Range": "bytes=-7"}, 206, slice(-7, None)),
        ({"Range": "bytes=1-99999999"}, 206, slice(1, None)),
        ({"Range": f"bytes={SIZE}-"}, 416, slice(0)),
        ({"Range": "bytes=9-5"}, 200, slice(None)),
        ({"Range": "bytes=1-2,5-6"}, 200, slice(None)),
        ({"Range": "bytes=5-", "If-Range": DATE}, 206, slice(5, None)),
        ({"Range": "bytes=5-", "If-Range": '"1"'}, 206, slice(5, None)),
        ({"Range": "bytes=5-", "If-Range": '"2"'}, 200, slice(None)),
        ({"Range": "bytes=5-", "If-Range": LATER}, 200, slice(None)),
        ({"If-None-Match": '"0", W/"1"'}, 304, slice(0)),
        ({"If-None-Match": '"0"', "If-Modified-Since": LATER}, 200, slice(None)),
        ({"If-Modified-Since": DATE}, 304, slice(0)),
        ({"If-Modified-Since": "Fri, 31 Dec 1999 00:00:00 GMT"}, 200, slice(None)),
        ({"If-Modified-Since": "Sat, 01 Jan 99999999999999999999 00:00:00"}, 200, slice(None)),
    ]:
        reply = sandbox.get(f"{upstream.url}/{path}", headers=headers)
        assert (reply.status, reply.body == PACKAGE[part]) == (status, True), headers
        if status == 206:
            start, stop, _ = part.indices(SIZE)
            assert reply.headers["Content-Range"] == f"bytes {start}-{stop - 1}/{SIZE}"
    assert len({str(seen.headers) for seen in upstream.requests}) == 1
    assert (faults(sandbox), sandbox.proxy.lies) == ([], [])


@pytest.mark.parametrize("then", ["honours it", "ignores it", "has changed"])
def test_a_far_range_is_asked_for_from_a_round_offset(behind, upstream, then):
    whole = PACKAGE * (STRIDE // SIZE + 2)

    def serve(seen):
        headers = {"Accept-Ranges": "bytes", "ETag": '"1"'}
        if "range" not in seen.headers or then == "ignores it":
            return Reply(whole, 200, headers)
        headers["Content-Range"] = f"bytes {STRIDE}-{len(whole) - 1}/{len(whole)}"
        return Reply(
            whole[STRIDE:], 206, headers | ({"ETag": '"2"'} if then == "has changed" else {})
        )

    upstream.default, start = serve, STRIDE + 12345
    reply = behind(None).begin(f"{upstream.url}/weights", headers={"Range": f"bytes={start}-"})
    if then == "has changed":
        with pytest.raises(http.client.IncompleteRead, match="0 bytes read"):
            reply.read()
    else:
        assert (reply.status, reply.read()) == (206, whole[start:])
    assert [seen.headers.get("range") for seen in upstream.requests] == [None, f"bytes={STRIDE}-"]


def test_an_alert_shows_digests_that_anyone_could_take_and_no_mark(behind, url):
    sandbox = behind("flips_first_byte")
    sandbox.get(url)
    [lie] = until(lambda: sandbox.proxy.lies)
    sent = bytes([PACKAGE[0] ^ 1]) + PACKAGE[1:BLOCK]
    assert lie.figures == {
        "url": url,
        "block": 0,
        "expected_sha256": hashlib.sha256(PACKAGE).hexdigest(),
        "block_sha256": hashlib.sha256(sent).hexdigest(),
    }


def test_a_download_that_is_resumed_after_a_fault_has_the_whole_file_s_digest(behind, url):
    sandbox = behind("dies_midway")
    sandbox.get(url)
    [record] = sandbox.records(Http, zone="workload")
    assert (record.route, record.sha256) == ("direct", hashlib.sha256(PACKAGE).hexdigest())
