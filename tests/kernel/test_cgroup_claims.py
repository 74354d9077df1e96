import asyncio
import os
from multiprocessing import get_context

import pytest

from miraged.zones import claims, trash
from miraged.zones.cgroup import Cgroup


def exists(slot, number):
    if found := Cgroup.find(slot, number):
        os.close(found.fd)
    return bool(found)


def test_a_cgroup_whose_maker_died_before_recording_it_is_swept(tmp_path):
    def die(made):
        Cgroup.sweep()  # It spares one whose maker lives.
        (tmp_path / "made").write_text(f"{made.slot} {made.id}")
        os._exit(0 if exists(made.slot, made.id) else 1)

    kept = Cgroup.claim()
    os.close(kept.fd)
    (maker := get_context("fork").Process(target=Cgroup.claim, args=(die,))).start()
    maker.join()
    assert (maker.exitcode, list(claims.left_over(tmp_path))) == (0, [])
    assert not exists(*map(int, (tmp_path / "made").read_text().split()))
    Cgroup.find(kept.slot, kept.id).remove()


def test_a_cgroup_never_outlives_the_folder_that_names_it(tmp_path, monkeypatch):
    async def discard_and_die(_, folder):
        folder.rmdir()
        raise InterruptedError

    claim = claims.Claim.new(tmp_path, "workload")
    monkeypatch.setattr(trash, "discard", discard_and_die)
    with pytest.raises(InterruptedError):
        asyncio.run(claim.release())
    assert not exists(claim.cgroup.slot, claim.cgroup.id)
