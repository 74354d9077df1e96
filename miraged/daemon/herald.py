"""The herald: an unprivileged process that serves the metrics and calls the webhook, so that root
reads no HTTP and nothing slow or dead out there can hold up enforcement."""

import contextlib
import os
import queue
import socket
import ssl
import sys
import threading
from collections.abc import Iterator
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from miraged.daemon import herald_messages as m
from miraged.daemon.posting import Endpoint
from miraged.kernel import privileges
from miraged.text import text
from miraged.wire import Channel, Message

TIMEOUT_SECONDS = 5


class _Herald(Collector):
    def __init__(self, channel: Channel, tls: ssl.SSLContext) -> None:
        self._channel, self._tls = channel, tls
        self._sending, self._scraping = threading.Lock(), threading.Lock()
        self._answers: queue.SimpleQueue[m.Metrics] = queue.SimpleQueue()

    def serve(self) -> None:
        while True:
            message, _ = self._channel.receive()
            if isinstance(message, m.Metrics):
                self._answers.put(message)
            else:
                threading.Thread(target=self._deliver, args=[message]).start()

    def collect(self) -> Iterator[Metric]:
        with self._scraping:
            self._send(m.Scrape())
            families = self._answers.get().families
        for family in families:
            kind = CounterMetricFamily if family.name.endswith("_total") else GaugeMetricFamily
            metric = kind(family.name, family.help, labels=family.labels)
            for labels, value in family.samples:
                metric.add_metric(labels, value)
            yield metric

    def _send(self, message: Message) -> None:
        with self._sending:
            self._channel.send(message)

    def _deliver(self, request: m.Deliver) -> None:
        headers = {"Content-Type": "application/json"}
        if request.token:
            headers["Authorization"] = f"Bearer {request.token}"
        with contextlib.closing(Endpoint(request.url, TIMEOUT_SECONDS, self._tls)) as endpoint:
            status, why = endpoint.post(request.body, headers, limit=0)
        error = f"it answered {status}" if status else text(why, 200)
        self._send(m.Delivered("" if status // 100 == 2 else error))


def _serve_metrics(listener: socket.socket, herald: _Herald) -> None:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(herald)
    handler = MetricsHandler.factory(registry)
    handler.timeout = TIMEOUT_SECONDS  # type: ignore[attr-defined]
    server = ThreadingHTTPServer(("", 0), handler, bind_and_activate=False)
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=[None], daemon=True).start()


def main() -> None:
    channel = Channel(socket.socket(fileno=int(sys.argv[1])), m.Setup | m.Deliver | m.Metrics)
    setup, fds = channel.receive()
    tls = ssl.create_default_context()
    if setup.extra_roots:
        tls.load_verify_locations(cadata=setup.extra_roots.decode("ascii", "ignore"))
    privileges.confine(setup.uid)
    herald = _Herald(channel, tls)
    for fd in fds:
        _serve_metrics(socket.socket(fileno=fd), herald)
    with contextlib.suppress(EOFError):
        herald.serve()
    os._exit(0)


if __name__ == "__main__":
    main()
