"""What a valid policy says that its author may not mean, and why it decides as it does."""

from collections import Counter
from collections.abc import Iterator
from ipaddress import ip_network

from miraged.evidence.records import Http, Tunnel
from miraged.policy import addresses, normal
from miraged.policy.advice import advice
from miraged.policy.matching import Decision, Matcher
from miraged.policy.model import READ_METHODS, Policy
from miraged.policy.targets import rule_url

_RESOLVERS = (
    "1.0.0.1",
    "1.1.1.1",
    "8.8.4.4",
    "8.8.8.8",
    "9.9.9.9",
    "149.112.112.112",
    "208.67.222.222",
    "2001:4860:4860::8888",
    "2606:4700:4700::1111",
    "cloudflare-dns.com",
    "dns.adguard-dns.com",
    "dns.alidns.com",
    "dns.google",
    "dns.google.com",
    "dns.mullvad.net",
    "dns.nextdns.io",
    "dns.quad9.net",
    "doh.opendns.com",
    "doh.pub",
    "mozilla.cloudflare-dns.com",
    "one.one.one.one",
)
_DNS_PORTS = (53, 853)
_DNS_LEAK = "a DNS resolver carries data out in the names that it is asked for"


def warnings(policy: Policy) -> Iterator[str]:
    matcher = Matcher(policy)
    if policy.mode == "audit":
        yield "audit mode lets a request to any public host through"
    for resolver in _RESOLVERS:
        if matcher.dns(resolver).allowed:
            yield f"{resolver} is allowed: {_DNS_LEAK}"
    for host, port in policy.endpoints() + policy.direct:
        if port in _DNS_PORTS:
            yield f"{normal.endpoint(host, port)} is a DNS port: {_DNS_LEAK}"
    yield from _rule_warnings(policy, matcher)
    written = {host: host for host, _ in policy.endpoints() if normal.is_address(host)}
    written |= {network: network for network, _ in policy.direct}
    for name, pin in (written | policy.hosts).items():
        if ip_network(pin) in addresses.METADATA:
            yield f"{name} may reach a cloud's metadata service, which hands out the host's keys"


def _rule_warnings(policy: Policy, matcher: Matcher) -> Iterator[str]:
    for name, count in Counter(allow.name for allow in policy.allow).items():
        if count > 1:
            yield f"the rule {name} is written {count} times: the copies share one `upload` count"
    for allow in policy.allow:
        if allow.methods == []:
            yield f"{allow.url} has an empty list of methods, so it allows nothing"
        if allow.ports == []:
            yield f"{allow.cidr} has an empty list of ports, so it allows nothing"
        if allow.url.endswith("/dns-query"):
            yield f"{allow.url} looks like DNS over HTTPS: {_DNS_LEAK}"
        if allow.git:
            push = rule_url(f"{allow.git}/git-receive-pack")
            if rule := _allowing(matcher, "POST", push):
                yield f"the rule {rule} allows a push to {allow.git}"
    writes = {m for allow in policy.allow for m in allow.allowed_methods} - set(READ_METHODS)
    for repository in policy.repositories:
        if repository.url == []:
            yield "a repository has an empty list of URLs, so it allows nothing"
        for url in map(rule_url, repository.urls):
            for rule in sorted({_allowing(matcher, method, url) for method in writes} - {""}):
                yield f"the rule {rule} lets an agent write to the repository {url}"


def _allowing(matcher: Matcher, method: str, url: normal.Url) -> str:
    decision = matcher.http(method, url)
    return decision.rule.name if decision.allowed and decision.rule else ""


def summary(policy: Policy) -> str:
    rules = [r.name(url) for r in policy.repositories for url in r.url or ["(no address)"]]
    rules += [allow.name for allow in policy.allow]
    rules += [f"inbound {port}" for port in policy.inbound]
    lines = [f"valid, in {policy.mode} mode, and allows{':' if rules else ' nothing'}", *rules]
    return "\n  ".join(lines) + "\n"


def explain(policy: Policy, method: str, target: str) -> str:
    """For a URL or HOST:PORT. The first word is the verdict that a record would have."""
    matcher = Matcher(policy)
    raw = target.strip().encode(errors="surrogateescape").partition(b"#")[0]
    record: Http | Tunnel
    try:
        if b"/" in raw:
            url = normal.parse_url(raw)
            host, port, asked = url.host, url.port, f"{method} {url}"
            decision = matcher.connect(host, url.port)
            # Under a tcp or tunnel rule the gate never sees the request.
            if not decision.rule or (decision.rule.kind, url.scheme) == ("tunnel", "http"):
                decision = matcher.http(method, url)
            record = Http(zone="workload", verdict="deny", method=method, url=str(url))
        else:
            host, port = normal.parse_authority(raw)
            asked, decision = normal.endpoint(host, port), matcher.connect(host, port)
            record = Tunnel(zone="workload", verdict="deny", kind="tcp", host=host, port=port)
    except normal.MalformedError as error:
        if error.reason in ("bad_url", "bad_port"):
            raise
        return f"deny\nreason: {error.reason} ({error})\n"
    if not decision.allowed and (direct := _cidr_rule(policy, host, port)):
        return f"allow {asked}\nrule: {direct}\nroute: the container's own network, unread\n"
    if normal.is_address(host) and not matcher.may_use(host, host):
        return f"deny {asked}\nreason: private_address\n"
    if decision.allowed:
        return f"allow {asked}\n{_route(policy, decision)}"
    record.reason = decision.reason
    lines = [
        f"{'would_deny' if policy.mode == 'audit' else 'deny'} {asked}",
        f"reason: {decision.reason}{' (quiet)' * decision.quiet}",
        *([f"closest rule: {decision.rule.name}"] if decision.rule else []),
    ]
    needed = advice(record)
    return "\n".join(lines) + "\n" + (f"\nTo allow it, add:\n{needed}" if needed else "")


def _cidr_rule(policy: Policy, host: str, port: int) -> str:
    for allow in policy.allow if normal.is_address(host) else ():
        if port in (allow.ports or ()) and addresses.opens(ip_network(allow.cidr), host):
            return allow.name
    return ""


def _route(policy: Policy, decision: Decision) -> str:
    rule = decision.rule
    if not rule:
        return "route: HTTP only, and each request is judged by its URL\n"
    if rule.kind in ("tcp", "tunnel"):
        route = "relayed unread"
    elif decision.package and policy.proxy != "none" and not rule.credentials:
        route = "through the proxy zone"
    else:
        route = "straight from the gate"
    secret = f", with the secret in {rule.credentials.file}" if rule.credentials else ""
    return f"rule: {rule.name}\nroute: {route}{secret}\n"
