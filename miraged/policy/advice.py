"""The lines of policy that would allow what a record denies.

A record's text is the agent's choice. It gets here only by way of a valid rule, whose text is in
normal form, and is quoted where YAML would read anything into it.
"""

import json
import re
from typing import Any

import msgspec

from miraged.evidence.records import Dns, Http, Socket, Tunnel
from miraged.policy import normal
from miraged.policy.addresses import is_private
from miraged.policy.matching import Matcher
from miraged.policy.model import READ_METHODS, Allow, Policy, Repository
from miraged.policy.normal import Url
from miraged.policy.presets import PRESETS
from miraged.policy.targets import rule_url
from miraged.text import printable

# A denial for any other reason is of something that no rule can allow.
MISSING_RULE = {
    "host_not_allowed",
    "port_not_allowed",
    "path_not_allowed",
    "method_not_allowed",
    "query_not_allowed",
    "git_push",
}

MAX_TELLTALE = 400  # The patterns backtrack, and the gate asks for advice on each denial.

_BARE = re.compile(
    r"(?!(?i:null|true|false|yes|no|on|off)$)[A-Za-z/][\w./:@%+~=-]*(?<!:)"
    r"|\d+ MiB|(?:\d+\.){3}[\d/]+"
)


def _inline(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(k)}: {_inline(v)}" for k, v in value.items()) + "}"
    if isinstance(value, str) and _BARE.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=False)


def to_yaml(sections: dict[str, Any]) -> str:
    """Top-level keys of a policy, laid out as a person would."""
    lines = []
    for key, value in msgspec.to_builtins(sections).items():
        if key in ("repositories", "allow"):
            lines.append(f"{key}:")
            for rule in value:
                if "upload" in rule and rule["upload"] % (1 << 20) == 0:
                    rule["upload"] = f"{rule['upload'] >> 20} MiB"
                pairs = (f"{name}: {_inline(item)}" for name, item in rule.items())
                lines.append("  - " + "\n    ".join(pairs))
        elif isinstance(value, dict):
            lines += [f"{key}:", *(f"  {_inline(k)}: {_inline(v)}" for k, v in value.items())]
        else:
            lines.append(f"{key}: {_inline(value)}")
    return "\n".join(lines) + "\n"


def _public(host: str) -> str:
    """To name a private address is to open it, and that is never suggested."""
    host = normal.parse_host(host.encode())
    if normal.is_address(host) and is_private(host):
        raise ValueError(f"{host} is private")
    return host


def recorded_url(record: Http) -> Url:
    """Raises ValueError unless a rule could name it."""
    if "\\" in record.url:
        raise ValueError("the record's URL was cut short, or is not in normal form")
    scheme = "https://" if record.method == "CONNECT" else ""
    url = normal.parse_url(f"{scheme}{record.url}".encode())
    _public(url.host)
    return url


def repository_for(method: str, url: Url, packages: bool = True) -> Repository | None:
    """The repository that a request is plainly a download from, if any."""
    if "*" in url.path or len(url.path) > MAX_TELLTALE:
        return None
    for name, preset in PRESETS.items():
        if match := re.fullmatch(preset.telltale, url.path):
            repository = Repository(preset=name, url=[url.origin + match[1]])
            decision = Matcher(Policy(version=1, repositories=[repository])).http(method, url)
            if decision.allowed and (packages or not decision.package):
                return repository
    return None


def hop_for(record: Http) -> str:
    """The whole host, since the paths of signed URLs change from one download to the next."""
    return str(rule_url(recorded_url(record).origin))


def allow_for(method: str, url: Url) -> Allow:
    """The narrowest `allow` rule for a request, but that GET and HEAD go together."""
    folder = None
    if method in READ_METHODS and url.query == "service=git-upload-pack":
        folder = re.fullmatch("(.*)/info/refs", url.path)
    elif method == "POST" and not url.query:
        folder = re.fullmatch("(.*)/git-upload-pack", url.path)
    if folder and "*" not in url.path:
        return Allow(git=url.origin + folder[1])
    # A rule's path cannot hold a *, so the folder above has to do.
    path = url.path[: url.path.rfind("/", 0, url.path.index("*")) + 1] if "*" in url.path else None
    keys = sorted(normal.query_keys(url.query))
    methods = None if method in READ_METHODS else [method]
    return Allow(url=url.origin + (path or url.path), methods=methods, query=keys)


def stream_for(record: Tunnel | Socket) -> Allow:
    """Raises ValueError if no rule could allow it."""
    if isinstance(record, Socket):
        if (record.call, record.protocol) != ("connect", "tcp"):
            raise ValueError("only TCP leaves a sandbox")
        return Allow(tcp=normal.endpoint(_public(record.address), record.port))
    host = _public(record.host)
    if record.kind == "tls" and not normal.is_address(host):
        return Allow(tunnel=normal.endpoint(host, record.port))
    return Allow(tcp=normal.endpoint(host, record.port))


def _whole_host(url: str) -> str:
    """For a denial that came before any request did."""
    lines = to_yaml({"allow": [Allow(url=url)]})
    return f"{lines[:-1]}  # or a longer path, or a repository\n"


def _lines(record: Http | Dns | Tunnel | Socket) -> str:
    if isinstance(record, Socket):
        return to_yaml({"allow": [stream_for(record)]})
    if isinstance(record, Dns):
        if record.reason not in MISSING_RULE:
            return ""
        return _whole_host(f"https://{_public(record.name)}/")
    if record.reason == "private_address":
        host = recorded_url(record).host if isinstance(record, Http) else _public(record.host)
        return f"hosts:\n  {_inline(host)}: ADDRESS  # or the range that it may resolve into\n"
    if record.reason == "upload_spent":
        return f"# raise `upload` in the rule {printable(record.rule)}\n"
    if record.reason == "budget_spent":
        return f"# raise `budget` in the rule {printable(record.rule)}\n"
    if isinstance(record, Http) and record.reason == "redirect_not_allowed":
        hop = to_yaml({"redirects": [hop_for(record)]})
        return f"# in the rule {printable(record.rule)}\n{hop}"
    if record.reason not in MISSING_RULE:
        return ""
    if isinstance(record, Tunnel):
        return to_yaml({"allow": [stream_for(record)]})
    url = recorded_url(record)
    if record.method == "CONNECT":
        return _whole_host(str(url))
    if repository := repository_for(record.method, url):
        return to_yaml({"repositories": [repository]})
    return to_yaml({"allow": [allow_for(record.method, url)]})


def advice(record: Http | Dns | Tunnel | Socket) -> str:
    """YAML that ends in a newline, or "" if no rule could allow it."""
    if record.zone != "workload" or record.verdict == "allow":
        return ""
    try:
        return _lines(record)
    except ValueError:
        return ""
