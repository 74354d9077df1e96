"""The variables that a zone's programs start with."""

from miraged.addresses import GATE_URL
from miraged.paths import SEARCH_PATH
from miraged.policy import loading
from miraged.policy.model import Policy
from miraged.zones.furnish import CA_BUNDLE, HOSTNAME

_PLACEHOLDER = "added-by-the-miraged-gate"
_CA_VARIABLES = """
    SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO PIP_CERT
    CARGO_HTTP_CAINFO CONDA_SSL_VERIFY AWS_CA_BUNDLE
"""


def for_any_zone() -> dict[str, str]:
    """Nothing of the host's environment goes in."""
    lower = {
        "http_proxy": GATE_URL,
        "https_proxy": GATE_URL,
        "no_proxy": f"localhost,127.0.0.1,::1,{HOSTNAME}",
    }
    upper = {name.upper(): value for name, value in lower.items()}
    return {"PATH": SEARCH_PATH, "LANG": "C.UTF-8", **lower, **upper}


def for_workload(policy: Policy, image: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """An image may set anything but the way to the gate."""
    variables = (
        for_any_zone()
        | dict.fromkeys(_CA_VARIABLES.split(), CA_BUNDLE)
        | loading.environment(policy)
        | {credentials.env: _PLACEHOLDER for credentials in policy.credentials if credentials.env}
    )
    ours = {name.encode(): value.encode() for name, value in variables.items()}
    return ours | {k: v for k, v in image.items() if k not in ours or k in (b"PATH", b"LANG")}
