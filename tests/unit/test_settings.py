import pytest

from miraged.daemon import config
from miraged.errors import MiragedError
from miraged.schema import parse_listen_address


def load(folder, text):
    (folder / "c.yaml").write_text(text)
    return config.load(folder, str(folder / "c.yaml"))


@pytest.mark.parametrize("text", ["tpm: {pcrs: []}", "fleet: {servers: , user: a}"])
def test_a_list_that_must_hold_something_cannot_be_left_empty(tmp_path, text):
    with pytest.raises(MiragedError, match=r"c\.yaml:1: `\w+` needs at least 1 value"):
        load(tmp_path, text)


@pytest.mark.parametrize("token", [b"sec\nret", "secret".encode("utf-16")])
def test_a_token_that_no_header_can_hold_is_refused_and_not_quoted(tmp_path, token):
    (tmp_path / "token").write_bytes(token)
    with pytest.raises(MiragedError, match=r"token does not hold a token, in ASCII on one line$"):
        load(tmp_path, "webhook: {url: 'http://a.example.test/', token_file: token}")


@pytest.mark.parametrize(
    ("text", "address"),
    [("[::]:65535", ("::", 65535)), ("0.0.0.0:1", ("0.0.0.0", 1)), ("a.test:0", ("a.test", 0))],
)
def test_an_address_to_listen_on_is_read(text, address):
    assert parse_listen_address(text) == address


@pytest.mark.parametrize("text", ["80", ":80", "[::]", "[::]:65536", "[::]:8_0", "a:0", "[::]:0"])
def test_metrics_need_a_fixed_address_and_port(tmp_path, text):
    assert load(tmp_path, "metrics: localhost:80").metrics_address == ("127.0.0.1", 80)
    with pytest.raises(MiragedError, match="ADDR:PORT"):
        load(tmp_path, f"metrics: '{text}'")
