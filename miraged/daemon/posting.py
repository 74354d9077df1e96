"""HTTP POST, for the unprivileged children that call witnesses and the webhook."""

import encodings.idna  # noqa: F401 (imported on first use, by when it may be unreadable)
import ssl
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from miraged.errors import describe
from miraged.policy.normal import parse_url


class Endpoint:
    """Keeps its connection open. Follows no redirect, which could carry a token elsewhere."""

    def __init__(self, url: str, timeout: float, tls: ssl.SSLContext | None = None) -> None:
        parsed = parse_url(url.encode())
        self._target = parsed.target
        self._connection = (
            HTTPSConnection(parsed.host, parsed.port, timeout=timeout, context=tls)
            if parsed.scheme == "https"
            else HTTPConnection(parsed.host, parsed.port, timeout=timeout)
        )

    def post(self, body: bytes, headers: dict[str, str], limit: int) -> tuple[int, bytes]:
        """The status and up to `limit` bytes of the reply. With no reply, 0 and the reason."""
        reused = self._connection.sock is not None
        try:
            self._connection.request("POST", self._target, body, headers)
            response = self._connection.getresponse()
            reply = response.status, response.read(limit)
            if not response.isclosed():
                self.close()
        except (OSError, HTTPException, ValueError) as error:
            self.close()
            if reused and not isinstance(error, TimeoutError):
                return self.post(body, headers, limit)  # The server may have closed it when idle.
            return 0, describe(error).encode(errors="replace")
        return reply

    def close(self) -> None:
        self._connection.close()
