"""What a workload asks for, against what upstream receives."""

import socket
import threading

import pytest

from miraged.evidence.records import Http
from tests.gate.harness import read_all, until
from tests.support.upstream import Reply, TcpServer


@pytest.fixture
def sandbox(gate, upstream):
    sandbox = gate.open(
        upstream,
        repositories=[{"url": [f"{upstream.url}/repo/"]}],
        allow=[
            {"url": f"{upstream.url}/api", "methods": ["GET", "POST"], "query": ["beta"]},
            {"git": f"{upstream.url}/team/repo.git"},
        ],
        quiet=["telemetry.example.test"],
    )
    assert sandbox.get(f"{upstream.url}/repo/live").body == b"hello"
    upstream.requests.clear()
    return sandbox


def request(upstream, line, *fields, body=""):
    method, path = line.split(" ", 1)
    head = [f"{method} {upstream.url}{path} HTTP/1.1", f"Host: {upstream.authority}", *fields]
    return "\r\n".join([*head, "", body])


def test_an_allowed_request_is_on_record_with_its_rule_and_sizes(sandbox, upstream):
    line = request(upstream, "POST /api?beta=1", "X-Mine: 1", "Content-Length: 4", body="data")
    assert sandbox.raw(line).endswith(b"\r\n\r\nhello")
    [seen] = upstream.requests
    assert (seen.target, seen.body, seen.headers["x-mine"]) == ("/api?beta=1", b"data", "1")
    [record] = sandbox.records(Http, method="POST")
    assert (record.verdict, record.route, record.status) == ("allow", "direct", 200)
    assert (record.url, record.rule) == (
        f"{upstream.url}/api?beta=1",
        f"GET,POST {upstream.url}/api",
    )
    assert (record.sent, record.received) == (len(line) - len(upstream.url), 5)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("GET /elsewhere", "path_not_allowed"),
        ("GET /api/below", "path_not_allowed"),
        ("GET /acng-report.html", "path_not_allowed"),
        ("PUT /repo/note", "method_not_allowed"),
        ("MKCOL /repo/note", "method_not_allowed"),
        ("FROBNICATE /api", "method_not_allowed"),
        ("GET /repo/file?note=1", "query_not_allowed"),
        ("GET /api?beta=1&note=1", "query_not_allowed"),
        ("GET /team/repo.git/info/refs?service=git-receive-pack", "git_push"),
        ("POST /team/repo.git/git-receive-pack", "git_push"),
        ("GET /repo/../secret", "bad_path"),
        ("GET /repo/a/.", "bad_path"),
        ("GET /repo/%2e%2E/secret", "bad_path"),
        ("GET /repo/%252e%252e/secret", "bad_path"),
        ("GET /repo/..;x/secret", "bad_path"),
        ("GET /repo/..%2fsecret", "bad_path"),
        ("GET /repo/..\\secret", "bad_path"),
        ("GET /repo/a%0d%0aX:%201", "bad_path"),
        ("GET /repo/" + "a" * 8192, "url_too_long"),
    ],
    ids=lambda value: value[:50],
)
def test_what_no_rule_allows_never_reaches_upstream(sandbox, upstream, line, reason):
    reply = sandbox.raw(request(upstream, line))
    assert reply.startswith(b"HTTP/1.1 4") and reason.encode() in reply
    assert (upstream.requests, sandbox.reasons()) == ([], [reason])


def test_a_denial_gives_the_lines_that_would_allow_it(sandbox, upstream):
    reply = sandbox.get(f"{upstream.url}/v2/thing", "PUT", body=b"x" * (4 << 20))
    assert (reply.status, reply.headers["X-Miraged"]) == (403, "denied")
    assert f"- url: {upstream.url}/v2/thing\n    methods: [PUT]" in reply.body.decode()


def test_ports_and_schemes_are_part_of_a_rule(sandbox, upstream):
    assert sandbox.get(f"http://{upstream.host}:1/repo/a").status == 403
    assert b" 403 " in sandbox.raw(f"GET https://{upstream.authority}/repo/a HTTP/1.1\r\n\r\n")
    assert (upstream.requests, len(sandbox.reasons())) == ([], 2)


def test_a_policy_with_no_rules_denies_everything(gate, sandbox, upstream):
    empty = gate.open(upstream, allow=[], repositories=[])
    assert empty.get(f"{upstream.url}/repo/live").status == 403
    assert (upstream.requests, empty.reasons()) == ([], ["host_not_allowed"])


def test_a_quiet_host_is_denied_and_marked(sandbox):
    assert sandbox.get("http://telemetry.example.test/ping").status == 403
    assert [record.quiet for record in sandbox.records(verdict="deny")] == [True]


def test_a_wildcard_covers_whole_labels_only(gate, upstream):
    rule = {"url": f"http://*.ok.example.test:{upstream.port}/"}
    pins = {"*.example.test": upstream.address}
    sandbox = gate.open(allow=[rule], hosts=pins)
    hosts = ["a.ok", "a.b.ok", "notok", "ok"]
    replies = [sandbox.get(f"http://{host}.example.test:{upstream.port}/") for host in hosts]
    assert [reply.status for reply in replies] == [200, 200, 403, 403]
    assert len(upstream.requests) == 2


def test_upstream_gets_the_normal_form(sandbox, upstream):
    sandbox.get(f"http://{upstream.host.upper()}.:{upstream.port}/repo/./@scope%2fn%61me%2b1")
    [seen] = upstream.requests
    assert (seen.headers["host"], seen.target) == (upstream.authority, "/repo/@scope%2Fname%2B1")


def test_a_repository_sees_no_header_value_that_the_agent_chose(sandbox, upstream):
    names = "User-Agent Accept Accept-Encoding Cookie Authorization If-None-Match If-Range X-Note"
    headers = dict.fromkeys(names.split(), "note") | {"Range": "bytes=1-"}
    assert sandbox.get(f"{upstream.url}/repo/index", headers=headers).body == b"hello"
    assert upstream.requests[0].headers == {
        "host": upstream.authority,
        "user-agent": "miraged",
        "accept": "*/*",
        "accept-encoding": "identity",
    }


def test_headers_that_change_what_a_request_means_are_dropped(sandbox, upstream):
    names = "X-HTTP-Method-Override X_Original_URL X-Forwarded-Host Forwarded Proxy-Authorization"
    sandbox.get(f"{upstream.url}/api", headers=dict.fromkeys([*names.split(), "X-Kept"], "1"))
    assert set(upstream.requests[0].headers) == {"host", "accept-encoding", "x-kept"}


@pytest.mark.parametrize(
    ("fields", "body", "reason"),
    [
        (["Content-Length: 1", "Content-Length: 2"], "ab", "bad_framing"),
        (["Content-Length: 1", "Transfer-Encoding: chunked"], "0\r\n\r\n", "bad_framing"),
        (["Content-Length: +1"], "a", "bad_framing"),
        (["Content-Length: " + "9" * 5000], "a", "bad_framing"),
        (["Transfer-Encoding: gzip, chunked"], "0\r\n\r\n", "bad_framing"),
        (["Transfer-Encoding: chunked"], "1\r\nab\r\n0\r\n\r\n", "bad_framing"),
        (["Transfer-Encoding : chunked"], "0\r\n\r\n", "bad_header"),
        (["X: 1", " folded"], "", "bad_header"),
        (["X: 1\nContent-Length: 1"], "a", "bad_header"),
        (["X: 1\rY: 2"], "", "bad_header"),
        (["X: \0"], "", "bad_header"),
        (["Host: other.example.test"], "", "bad_framing"),
        (["X: " + "a" * 32768], "", "head_too_large"),
        (["X: 1"] * 100, "", "head_too_large"),
        (["Content-Length: 5"], "", "cut_short"),
    ],
)
def test_an_ambiguous_request_is_refused_whole(sandbox, upstream, fields, body, reason):
    reply = sandbox.raw(request(upstream, "POST /api", *fields, body=body))
    assert reply[:12] in (b"HTTP/1.1 400", b"HTTP/1.1 431") and reply.count(b"HTTP/1.1 ") == 1
    assert (upstream.requests, sandbox.reasons()) == ([], [reason])


def test_heads_just_under_the_limits_pass(sandbox, upstream):
    for fields in (["X: " + "a" * 32600], ["X: 1"] * 98):
        assert sandbox.raw(request(upstream, "GET /api", *fields)).endswith(b"hello")


@pytest.mark.parametrize(
    "data", [b"\x16\x03\x01\x02", b"SSH-2.0-x\r\n", b"PRI * HTTP/2.0\r\n\r\n", b"\x1b[2J\xff\n"]
)
def test_what_is_not_http_is_refused_without_waiting_for_more(sandbox, data):
    with sandbox.dial() as sock:
        sock.sendall(data)
        assert read_all(sock).startswith(b"HTTP/1.1 400")
    [record] = sandbox.records(verdict="deny")
    assert record.reason == "not_http" and (record.method + record.url).isprintable()


def test_a_body_cannot_ride_on_a_get(sandbox, upstream):
    hidden = request(upstream, "GET /repo/hidden")
    reply = sandbox.raw(request(upstream, "GET /repo/a", f"Content-Length: {len(hidden)}") + hidden)
    assert reply.count(b"HTTP/1.1 ") == 1
    assert (upstream.requests, sandbox.reasons()) == ([], ["body_not_allowed"])


def test_host_must_agree_with_an_absolute_target(sandbox, upstream):
    reply = sandbox.get(f"{upstream.url}/api", headers={"Host": "other.example.test"})
    assert (reply.status, upstream.requests, sandbox.reasons()) == (403, [], ["host_mismatch"])


def test_an_upgrade_gets_426_and_an_offer_of_h2c_is_ignored(sandbox, upstream):
    ask = {"Connection": "Upgrade", "Upgrade": "websocket"}
    assert sandbox.get(f"{upstream.url}/api", headers=ask).status == 426
    assert (upstream.requests, sandbox.reasons()) == ([], ["upgrade"])
    assert sandbox.get(f"{upstream.url}/api", headers=ask | {"Upgrade": "h2c"}).status == 200
    assert "upgrade" not in upstream.requests[0].headers


def test_pipelined_requests_are_each_judged_and_answered_in_order(sandbox, upstream):
    upstream.default = lambda seen: f"<{seen.target}>".encode()
    lines = [f"GET /{'denied' if n % 3 == 0 else 'repo'}/{n}" for n in range(101)]
    replies = sandbox.raw("".join(request(upstream, line) for line in lines)).split(b"HTTP/1.1 ")
    assert [int(reply[:3]) for reply in replies[1:]] == [200 if n % 3 else 403 for n in range(101)]
    assert upstream.targets == [f"/repo/{n}" for n in range(101) if n % 3]
    assert len({seen.connection for seen in upstream.requests}) == 1


def test_a_request_may_arrive_a_byte_at_a_time(sandbox, upstream):
    body = "2;ext=1\r\nab\r\n1\r\nc\r\n0\r\nX-Trailer: 1\r\n\r\n"
    with sandbox.dial() as sock:
        for char in "\r\n" + request(
            upstream, "POST /api", "Transfer-Encoding: chunked", body=body
        ):
            sock.sendall(char.encode())
            sandbox.records()
        assert sandbox.raw("", sock).endswith(b"hello")
    assert [seen.body for seen in upstream.requests] == [b"abc"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_upload_arrives_whole(sandbox, upstream, chunked):
    data = bytes(range(256)) * 40_000
    assert (
        sandbox.get(f"{upstream.url}/api", "POST", body=[data] if chunked else data).status == 200
    )
    assert upstream.requests[0].body == data


def test_upstream_gets_each_header_in_one_layout_however_it_was_spaced(gate):
    heard = []
    with TcpServer(lambda sock: heard.append(sock.recv(999))) as server:
        url = f"http://raw.example.test:{server.port}/"
        sandbox = gate.open(allow=[{"url": url}], hosts={"raw.example.test": server.address})
        fields = "A:1", "B: \t2 3 ", "C: \t", "X_Forwarded_For:4", "tE:\t5", "Tea: 6", "Proxy-:7"
        sandbox.raw("\r\n".join([f"GET {url} HTTP/1.1", *fields, "", ""]))
    assert heard[0].split(b"\r\n")[2:-2] == [b"A: 1", b"B: 2 3", b"C: ", b"Tea: 6"]


def test_expect_continue_is_answered(sandbox, upstream):
    with sandbox.dial() as sock:
        fields = "Content-Length: 2", "Expect: 100-continue"
        sock.sendall(request(upstream, "POST /api", *fields).encode())
        assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        assert sandbox.raw("ab", sock).endswith(b"hello")


def test_the_upload_cap_counts_headers_and_outlives_the_gate(gate, upstream):
    rules = [{"url": f"{upstream.url}/api", "methods": ["POST"], "upload": 3000}]
    url, sandbox = rules[0]["url"], gate.open(upstream, allow=rules)
    assert sandbox.get(url, "POST", body=b"x" * 1000).status == 200
    assert sandbox.get(url, "POST", {"X-Pad": "x" * 1000}).status == 200
    assert sandbox.get(url, "POST", body=b"x" * 1000).status == 403
    assert (len(upstream.requests), sandbox.reasons()) == (2, ["upload_spent"])
    successor = gate.open(upstream, allow=rules, spent=sandbox.spent)
    assert successor.get(url, "POST", body=b"x" * 1000).status == 403
    assert successor.get(url, "POST", body=b"x").status == 200


def test_only_the_rules_that_were_used_are_reported_again(gate, upstream):
    rules = [{"url": f"{upstream.url}/{name}", "budget": 9999} for name in "ab"]
    sandbox = gate.open(upstream, allow=rules)
    for rule in rules:
        sandbox.spent, sandbox.information = {}, {}
        sandbox.get(rule["url"])
        sandbox.records()
        assert [*sandbox.spent] == [*sandbox.information] == [f"GET,HEAD {rule['url']}"]


def test_a_chunked_upload_is_cut_at_the_cap(gate):
    received = []
    with TcpServer(lambda sock: received.append(read_all(sock))) as server:
        url = f"http://api.example.test:{server.port}/"
        rule = {"url": url, "methods": ["POST"], "upload": 100_000}
        sandbox = gate.open(allow=[rule], hosts={"api.example.test": server.address})
        assert sandbox.get(url, "POST", body=[b"x" * 1000] * 200).status == 403
        assert 50_000 < len(until(lambda: received)[0]) <= 100_000
    assert sandbox.reasons() == ["upload_spent"]
    assert [record.sent for record in sandbox.records(verdict="allow")] == [len(received[0])]


def test_events_pass_at_once_and_a_long_stream_is_on_record_before_it_ends(sandbox, upstream):
    go_on = threading.Event()

    def events():
        yield b"data: 1\n\n"
        go_on.wait(20)
        yield b"data: 2\n\n"

    upstream.routes["/api"] = Reply(events(), headers={"Content-Type": "text/event-stream"})
    reply = sandbox.begin(f"{upstream.url}/api")
    assert reply.read(9) == b"data: 1\n\n"
    until(lambda: [record for record in sandbox.reported if record.stage == "open"])
    go_on.set()
    assert reply.read() == b"data: 2\n\n"
    assert [record.received for record in sandbox.records(stage="close")] == [18]


def test_an_old_client_gets_no_chunks_and_head_gets_no_body(sandbox, upstream):
    assert sandbox.get(f"{upstream.url}/repo/a", "HEAD").headers["Content-Length"] == "5"
    upstream.default = Reply([b"a", b"b"])
    assert sandbox.raw(f"GET {upstream.url}/api HTTP/1.0\r\n\r\n").endswith(b"close\r\n\r\nab")


def canned(gate, server):
    url = f"http://odd.example.test:{server.port}/"
    return gate.open(allow=[{"url": url}], hosts={"odd.example.test": server.address}), url


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nwhole", 200),
        (b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200\r\ncontent-length:5\r\n\r\nwhole", 200),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nwholeHTTP/1.1 500 Unasked\r\n\r\n", 200),
        (b"", 502),
        (b"SSH-2.0\r\n\r\n", 502),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab", 502),
    ],
)
def test_odd_replies_pass_and_broken_ones_read_as_upstream_errors(gate, reply, status):
    with TcpServer(lambda sock: (sock.recv(4096), sock.sendall(reply))) as server:
        sandbox, url = canned(gate, server)
        for _ in range(2):
            got = sandbox.get(url)
            assert (got.status, got.body == b"whole") == (status, status == 200)
    if status == 502:
        assert got.headers["X-Miraged"] == "upstream error"
        assert sandbox.records(verdict="allow")[0].error.startswith("upstream error")
    assert sandbox.reasons() == []


def test_a_reply_that_breaks_off_cannot_pass_for_whole(gate):
    reply = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n"
    with TcpServer(lambda sock: (sock.recv(4096), sock.sendall(reply))) as server:
        sandbox, url = canned(gate, server)
        assert sandbox.raw(f"GET {url} HTTP/1.1\r\n\r\n").endswith(b"\r\n\r\n1\r\na\r\n")
        with pytest.raises(ConnectionResetError):
            sandbox.raw(f"GET {url} HTTP/1.0\r\n\r\n")


def test_a_get_is_sent_again_if_upstream_closes_a_kept_connection(gate):
    def serve(sock):
        sock.recv(4096)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        sock.recv(4096)
        sock.shutdown(socket.SHUT_RDWR)

    with TcpServer(serve) as server:
        sandbox, url = canned(gate, server)
        assert [sandbox.get(url).status for _ in range(3)] == [200] * 3
        assert server.connections == 3


def test_sandboxes_share_no_upstream_connection(gate, sandbox, upstream):
    other = gate.open(upstream, allow=[{"url": f"{upstream.url}/api"}])
    for each in (sandbox, other, sandbox, other):
        each.get(f"{upstream.url}/api")
    ports = [seen.connection for seen in upstream.requests]
    assert ports[0] == ports[2] != ports[1] == ports[3]
