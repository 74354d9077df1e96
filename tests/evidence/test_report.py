import json
import re
from html.parser import HTMLParser

import pytest

from miraged.evidence import records as r
from miraged.evidence.verify import Bundle
from miraged.report.page import render
from miraged.report.timeline import BUCKETS, Timeline
from tests.support.evidence import POLICY, alert, denial, miraged, proof, reload

HOSTILE = "\"'></code></pre></title><script>alert(1)</script><img src=x>\u202e\x1b[2J{{7*7}}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._text = set(), set(), []
        self.feed(html)
        self.text = re.sub(r"\s+", " ", " ".join(self._text))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(attrs)

    def handle_data(self, data):
        self._text.append(data)


def page(host, *records, **start):
    return Page(render(Bundle(host.bundle(*records, **start), host.trust)))


def fetch(zone, route, **changes):
    fields = {"url": "http://m.example.test/a.deb", "sha256": "ab" * 32, "received": 1000}
    return r.Http(zone=zone, verdict="allow", method="GET", route=route, **fields | changes)


def test_the_verdict_and_its_limits_come_first(host, tmp_path):
    output = tmp_path / "report.html"
    done = miraged("report", host.bundle(alert()), "--trust", host.trust_file, "-o", output)
    text = Page(output.read_text()).text
    order = ["Critical alert: proxy.altered", "cannot show", "The zones", "Timeline", "SC-39"]
    assert done.returncode == 0
    assert sorted(order, key=text.index) == order
    assert "not a claim of compliance" in text


def test_each_policy_of_a_reloaded_run_is_shown_up_to_the_last_ten(host):
    texts = [POLICY, *(b'{"group":"group%d."}' % number for number in range(13))]
    text = page(host, *map(reload, texts, texts[1:])).text
    assert re.findall(r"group(\d+)\.", text) == [str(number) for number in range(3, 13)]
    assert 'The policy at the start { "version": 1 }' in text
    assert "the next 3 policies" in text
    assert text.count("the policy changed from") == 13


def test_a_reloaded_policy_stays_text(host):
    shown = page(host, reload(POLICY, json.dumps({"group": HOSTILE}).encode()))
    assert "alert(1)" in shown.text
    assert not shown.tags & {"script", "img"}


def test_controls_are_marked_by_the_policy_of_the_moment(host):
    lax = b'{"respond":{"critical":"record"}}'
    assert "only records critical" in page(host, reload(POLICY, lax), alert()).text
    assert "No freeze or kill" in page(host, reload(lax, POLICY), alert(), policy=lax).text
    audited = page(host, proof(layer="gate"), reload(POLICY, lax, mode="audit"))
    assert "Audit mode lets through" in audited.text


def test_a_channels_series_is_plotted_and_thin_coverage_is_shown(host):
    series = r.Series("probe ns", 1, [100, None, 400, 400])
    found = alert(rule="cache.channel")
    found.figures, found.series = {"symbol_ms": 2}, series
    shown = page(host, r.Coverage(state="under_sampled", cause="crowded"), found)
    [bars] = [value for name, value in shown.attributes if name == "d" and value.endswith("z")]
    assert re.findall(r"M([\d.]+) 0v-(\d+)", bars) == [
        ("0.00", "19"),
        ("435.00", "70"),
        ("652.50", "70"),
    ]
    assert "under-sampled by the channel detectors: crowded" in shown.text


def test_a_package_is_counted_once_on_each_link(host):
    hops = [fetch("proxy", ""), fetch("workload", "proxy"), fetch("workload", "cache")]
    text = page(host, *hops, denial(probe=True)).text
    assert "2 requests 0 B out 2.0 kB back Gateway" in text
    assert "1 request 0 B out 1.0 kB back Upstream" in text
    assert "1 fetch under a grant, 1.0 kB 1 answered from its cache" in text
    assert text.count("ab" * 32) == 1
    assert "other.example.test" not in text


def test_what_opens_and_then_closes_is_one_request(host):
    stages = [fetch("workload", "direct", sha256="", stage=stage) for stage in ("open", "close")]
    assert "1 request 0 B out 1.0 kB back Gateway" in page(host, *stages).text


@pytest.mark.parametrize(
    ("records", "start", "mark"),
    [
        ([proof()], {}, "held Socket hooks"),
        ([proof(), proof("failed")], {}, "failed Socket hooks"),
        ([proof("not_live")], {}, "missing Socket hooks"),
        ([], {}, "missing Socket hooks"),
        ([proof(), alert(rule="layer.bypassed")], {}, "got around Socket hooks"),
        ([proof()], {"not_enforced": ["socket"]}, "missing Socket hooks"),
        ([proof(layer="gate")], {"mode": "audit"}, "missing Gate"),
        ([alert()], {}, "failed Automatic stop"),
        (
            [alert(), r.State(zone="proxy", state="frozen", cause="proxy.altered")],
            {},
            "held Automatic stop",
        ),
        (
            [r.State(zone="workload", state="frozen", cause="operator"), alert()],
            {},
            "held Automatic stop",
        ),
        ([alert()], {"policy": b'{"respond":{"critical":"record"}}'}, "missing Automatic stop"),
        ([], {}, "missing Witnessed log"),
    ],
)
def test_a_control_is_marked_by_what_the_run_shows(host, records, start, mark):
    assert mark in page(host, *records, **start).text


def test_an_agents_text_stays_text_and_the_page_loads_nothing(host):
    records = [
        denial(url=HOSTILE, reason=HOSTILE),
        fetch("workload", "direct", url=HOSTILE),
        r.Exec(zone="workload", pid=1, path=HOSTILE, command=HOSTILE),
        r.Alert(
            id="1",
            rule=HOSTILE,
            severity="critical",
            culprit=HOSTILE,
            peers=[HOSTILE],
            figures={HOSTILE: HOSTILE},
        ),
        proof(name=HOSTILE, layer=HOSTILE),
    ]
    start = {"name": HOSTILE, "command": [HOSTILE], "labels": {HOSTILE: HOSTILE}}
    shown = page(host, *records, policy=b'{"group":"</pre><script>\\u202e"}', **start)
    assert shown.text.count("<script>alert(1)</script><img src=x>\\u202e\\x1b[2J{{7*7}}") >= 12
    assert shown.text.isprintable()
    assert not shown.tags & {"script", "img", "link"}
    assert all(value[0] == "#" for name, value in shown.attributes if name in ("href", "src"))


def test_a_flood_keeps_the_page_small_and_its_totals_exact(host):
    flood = [denial(number) for number in range(20011)]
    warnings = [alert("warning", f"rule{number}") for number in range(300)]
    counted = r.Suppressed(zone="workload", layer="kernel", count=7)
    html = render(Bundle(host.bundle(*flood, *warnings, counted, alert()), host.trust))
    text = Page(html).text
    assert len(html) < 400_000
    assert "20,018 denials" in text
    assert "19,511 more records" in text
    assert "critical proxy.altered" in text


def test_the_timeline_keeps_every_event_over_a_long_run_and_a_clock_step():
    timeline = Timeline()
    for year in (2027, 2027, 2026, 2031):
        timeline.add("denied", f"{year}-01-01T00:00:00.000000Z")
    assert timeline.lanes["denied"] == {0: 3, timeline.buckets - 1: 1}
    assert BUCKETS // 2 <= timeline.buckets <= BUCKETS


@pytest.mark.parametrize("edit", [(b"test/0", b"test/1"), (b'Z","zone', b'?","zone')])
def test_a_tampered_bundle_gets_no_page(host, tmp_path, edit):
    events = host.bundle(denial()) / "events.jsonl"
    events.write_bytes(events.read_bytes().replace(*edit))
    done = miraged("report", events.parent, "-o", tmp_path / "report.html")
    assert (done.returncode, (tmp_path / "report.html").exists()) == (1, False)


def test_a_report_is_not_written_into_its_bundle(host):
    bundle = host.bundle()
    assert miraged("report", bundle, "-o", bundle / "events.jsonl").returncode == 2
    assert miraged("verify", bundle, "--trust", host.trust_file).returncode == 0
