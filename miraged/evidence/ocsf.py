"""A record as an OCSF 1.8 event. The whole record goes along, under `unmapped`."""

from ipaddress import ip_address
from typing import Any, NamedTuple

from miraged import __version__
from miraged.evidence import clock
from miraged.evidence import records as r
from miraged.evidence.decoding import Unknown, kind_of
from miraged.evidence.describe import describe

VERSION = "1.8.0"
BASE, PROCESS, FINDING, NETWORK, HTTP, DNS = 0, 1007, 2004, 4001, 4002, 4003

_Fields = dict[str, Any]
_OTHER = 99
_INFORMATIONAL, _LOW, _MEDIUM, _CRITICAL = 1, 2, 3, 5
_OPEN, _CLOSE, _FAIL, _REFUSE, _TRAFFIC = 1, 2, 4, 5, 6
_OUTBOUND = 2
_SEVERITIES = {"notice": _LOW, "warning": _MEDIUM, "critical": _CRITICAL}
_METHODS = ("CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH")
# Allowed; Denied and Blocked; Observed and Detected.
_VERDICTS = {"allow": (1, 1), "deny": (2, 2), "would_deny": (3, 15)}


class Source(NamedTuple):
    origin: str
    run: str
    sandbox: str


def event(record: r.Record, source: Source) -> _Fields:
    kind = kind_of(record)
    class_uid, activity, fields = _classify(record, source)
    common = {
        "class_uid": class_uid,
        "category_uid": class_uid // 1000,
        "activity_id": activity,
        "type_uid": class_uid * 100 + activity,
        "time": int(clock.seconds(record.time) * 1000),
        "severity_id": _INFORMATIONAL,
        "message": describe(record),
        "metadata": {
            "version": VERSION,
            "product": {"name": "miraged", "vendor_name": "miraged", "version": __version__},
            "profiles": ["container", "host", "security_control"],
            "uid": f"{source.run}/{record.seq}",
            "correlation_uid": source.run,
            "sequence": record.seq,
            "event_code": kind,
            "original_time": record.time,
        },
        "device": {
            "type_id": 1,  # Server
            "uid": source.origin,
            "container": {"uid": source.run, "name": source.sandbox, "runtime": "miraged"},
        },
        "unmapped": record.fields if isinstance(record, Unknown) else record,
    }
    if activity == _OTHER:
        common["activity_name"] = kind
    return common | (_decision(record, source) if isinstance(record, r.Decision) else {}) | fields


def _classify(record: r.Record, source: Source) -> tuple[int, int, _Fields]:
    match record:
        case r.Http():
            return _http(record)
        case r.Dns():
            return DNS, 1, {"query": {"hostname": record.name, "type": record.qtype}}
        case r.Socket():
            process = _process(record.pid, record.comm, record.command)
            fields = _connection(record.protocol, record.address, record.port)
            activity = _REFUSE if record.verdict == "deny" else _OPEN
            return NETWORK, activity, fields | {"actor": {"process": process}}
        case r.Packet():
            fields = _connection(record.protocol, record.address, record.port)
            return NETWORK, _TRAFFIC, fields | {"traffic": {"packets": 1, "bytes": record.size}}
        case r.Tunnel():
            activity = _OPEN if record.stage == "open" else _FAIL if record.error else _CLOSE
            fields = _connection("tcp", record.host, record.port) | _traffic(record)
            return NETWORK, _REFUSE if record.verdict == "deny" else activity, fields
        case r.Exec():
            process = _process(record.pid, record.path.rpartition("/")[2], record.command)
            fields = {"process": process | {"path": record.path}}
            return PROCESS, 1, fields | {"actor": {"app_name": source.sandbox}}
        case r.Exit():
            fields = {"process": {"pid": record.pid}, "actor": {"app_name": source.sandbox}}
            code = {} if record.exit_code is None else {"exit_code": record.exit_code}
            return PROCESS, 2, fields | code
        case r.Alert():
            analytic = {"name": record.rule, "type_id": 3 if record.statistical else 1}
            info = {"uid": record.id, "title": record.rule, "analytic": analytic}
            fields = {"severity_id": _SEVERITIES[record.severity], "is_alert": True}
            return FINDING, 2 if "repeats" in record.figures else 1, fields | {"finding_info": info}
        case r.Ack():
            return FINDING, 3, {"finding_info": {"uid": record.id}}
        case r.Proof(outcome="failed"):
            return BASE, _OTHER, {"severity_id": _CRITICAL}
        case r.Gap() | r.Lost():
            return BASE, _OTHER, {"severity_id": _MEDIUM}
    return BASE, _OTHER, {}


def _decision(record: r.Decision, source: Source) -> _Fields:
    action, disposition = _VERDICTS[record.verdict]
    fields: _Fields = {"action_id": action, "disposition_id": disposition}
    fields["src_endpoint"] = {"name": source.sandbox, "zone": record.zone}
    if record.verdict != "allow" and not (record.quiet or record.probe):
        fields["severity_id"] = _LOW
    if detail := record.reason or getattr(record, "error", ""):
        fields["status_detail"] = detail
    if rule := getattr(record, "rule", ""):
        fields["firewall_rule"] = {"name": rule}
    return fields


def _http(record: r.Http) -> tuple[int, int, _Fields]:
    request: _Fields = {"url": {"url_string": record.url}}
    fields, activity = {"http_request": request, **_traffic(record)}, _OTHER
    if record.method in _METHODS:
        request["http_method"], activity = record.method, _METHODS.index(record.method) + 1
    else:
        fields["activity_name"] = record.method
    if record.status:
        fields["http_response"] = {"code": record.status}
    return HTTP, activity, fields


def _connection(protocol: str, host: str, port: int) -> _Fields:
    fields: _Fields = {"connection_info": {"protocol_name": protocol, "direction_id": _OUTBOUND}}
    if host:
        try:
            endpoint: _Fields = {"ip": str(ip_address(host))}
        except ValueError:
            endpoint = {"hostname": host}
        fields["dst_endpoint"] = endpoint | ({"port": port} if port else {})
    return fields


def _traffic(record: r.Http | r.Tunnel) -> _Fields:
    """Left out of the first of a pair, or a sum would count the same bytes twice."""
    totals = {"bytes_out": record.sent, "bytes_in": record.received}
    return {} if record.stage == "open" else {"traffic": totals}


def _process(pid: int, name: str, command: str) -> _Fields:
    return {"pid": pid, "name": name} | ({"cmd_line": command} if command else {})
