"""What the RBD driver does when one of Ceph's programs dies."""

import os

import pytest

from capacity.drivers.command import Runner
from capacity.drivers.rbd.client import Client
from capacity.errors import OutcomeUnknown

CLIENT = Client(Runner({}, 60), (), "pool", "")
QUERIES = ["ceph", "rbd_json", "image_id", "watchers_of", "keys_of", "has_object"]


@pytest.fixture
def dying(tmp_path, monkeypatch):
    """Stands in for the programs, whose first runs end by a signal. Returns a function that counts the runs."""

    def install(signal, times):
        (runs := tmp_path / "runs").touch()
        for program in (tmp_path / name for name in ("ceph", "rbd", "rados")):
            program.write_text(
                f"#!/bin/sh\nulimit -c 0; echo >> '{runs}'\n"
                f"[ $(wc -l < '{runs}') -gt {times} ] || kill -{signal} $$\necho '[1, 2]'\n"
            )
            program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        return lambda: len(runs.read_text())

    return install


@pytest.mark.parametrize("signal", ["ABRT", "SEGV"])
@pytest.mark.parametrize("query", QUERIES)
def test_a_query_that_crashes_is_made_once_more(dying, query, signal):
    runs = dying(signal, times=1)
    first = getattr(CLIENT, query)("x")
    assert (runs(), first) == (2, getattr(CLIENT, query)("x"))


@pytest.mark.parametrize(
    ("call", "signal", "expected_runs"),
    [("rbd_json", "ABRT", 2), ("rbd_json", "KILL", 1), ("rbd", "ABRT", 1), ("clear_flag", "ABRT", 1)],
    ids=["a second crash", "a kill", "a change of an image", "a change of an object"],
)
def test_any_other_death_has_an_unknown_outcome(dying, call, signal, expected_runs):
    runs = dying(signal, times=5)
    with pytest.raises(OutcomeUnknown, match="was ended by signal"):
        getattr(CLIENT, call)("x")
    assert runs() == expected_runs
