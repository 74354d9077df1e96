"""The channel detectors cover cgroups that miraged did not build."""

import subprocess
import time

from benchmarks.channels import link
from benchmarks.channels.scenes import Channel
from tests.support.containers import mount
from tests.support.instance import select, until


def test_a_sender_is_flagged_in_an_attached_container_and_in_an_observed_cgroup(instance, site):
    (tenant := site.cgroup / "observed/web").mkdir(parents=True)
    instance.configure(observe=[f"{site.name}/observed/*"])
    [observed] = instance.start().ps()
    fixtures = link.build(instance.folder / "fixtures")
    inside, outside = (
        link.Link(Channel("cpu", ms), 60, ms, time.time_ns()).sender.split() for ms in (20, 30)
    )
    box = site.start(command=inside, mounts=[mount(fixtures, "/fixtures", "ro")])
    box.attach(instance)
    with subprocess.Popen([*site.joining(tenant), fixtures / "channel", *outside[1:]]) as sender:
        try:
            for name in (box.name, observed):
                alerts = until(lambda name=name: select(instance.events(name), "alert"), 50)
                assert (alerts[0]["culprit"], alerts[0]["figures"]["carrier"]) == (name, "cpu")
        finally:
            sender.kill()
