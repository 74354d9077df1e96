from contextlib import closing

from miraged.daemon.posting import Endpoint
from tests.support.upstream import CA, Reply, TcpServer, Upstream, trusting


def post(url, tls=None):
    with closing(Endpoint(url, 5, tls)) as endpoint:
        return endpoint.post(b"body", {"Authorization": "token"}, limit=4)


def test_a_post_goes_only_to_a_trusted_server_and_follows_no_redirect():
    with Upstream("127.0.0.1", https=True) as server:
        server.default = Reply(b"moved away", 307, {"Location": "/elsewhere"})
        assert post(f"{server.url}/hook?a=b", trusting(CA.certificate)) == (307, b"move")
        status, why = post(f"{server.url}/hook")
    assert status == 0 and b"certificate verify failed" in why
    assert [(seen.target, seen.body) for seen in server.requests] == [("/hook?a=b", b"body")]


def test_a_connection_that_the_server_closed_is_opened_again():
    def serve_one(sock):
        sock.recv(999)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    with TcpServer(serve_one) as server:
        endpoint = Endpoint(f"http://127.0.0.1:{server.port}", 5)
        assert [endpoint.post(b"", {}, 9) for _ in range(2)] == [(200, b"ok")] * 2
        endpoint.close()
    assert server.connections == 2
