import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capacity.model import Decision
from capacity.trace import records
from capacity.trace.replay import replay
from capacity.trace.streams import Streams
from capacity.trace.writer import TraceWriter
from tests.scheduler.pools import SPREAD, ask, pool
from tests.scheduler.test_purity import NAMES, POLICIES, POOLS, REQUESTS, seeded
from tests.trace.recorder import Recorder, lines

TWO = [pool("a", 10_000), pool("b", 10_000)]


@contextmanager
def full_disk(taking_bytes=None):
    write = os.write

    def short(fd, data):
        if taking_bytes is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(fd, data[:taking_bytes])

    with mock.patch("capacity.trace.files.os.write", short):
        yield


def test_nothing_is_made_before_the_first_record_and_then_it_is_private(tmp_path):
    recorder = Recorder(tmp_path / "trace", TWO)
    recorder.writer.close()
    assert not list(tmp_path.iterdir())
    recorder.create(1)
    assert [path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*"))] == [0o700, 0o600]


@seeded(100)
@given(
    st.lists(
        st.tuples(st.lists(POOLS | st.tuples(POOLS) | st.sampled_from(NAMES), max_size=5), REQUESTS, POLICIES),
        max_size=6,
    )
)
def test_a_reader_gets_back_exactly_the_inputs(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("trace")
    writer, pools, expected = TraceWriter(folder, 3000, 100), {}, []
    for changes, request, policy in steps:
        for change in changes:
            if isinstance(change, str):
                pools.pop(change, None)
                writer.update([], [change])
            elif len(change) == 1:
                (charged,) = change
                mates = (each for each in pools.values() if each.store == charged.store)
                pools |= {each.name: each.with_budgets(charged.store_budgets) for each in mates}
                pools[charged.name] = charged
                writer.update(with_mates=change)
            else:
                pools[change.name] = change
                writer.update([change])
        writer.decision(request, policy, Decision(None, (), {}), "refused")
        expected.append((dict(pools), request, policy))
    writer.close()
    streams = Streams()
    followed = ((streams.follow(record), record.made) for record in records.recorded([folder]))
    assert [(dict(known.scheduler.pools), made.request, made.policy) for known, made in followed if made] == expected


@pytest.mark.parametrize("store", [None, 1])
def test_a_decision_among_many_pools_takes_little_space(tmp_path, store):
    recorder = Recorder(tmp_path, [pool(f"array#p{number}", store=store) for number in range(1000)])
    for _ in range(4):
        recorder.create(1)
    _, *decisions = next(tmp_path.iterdir()).read_bytes().splitlines()
    assert max(map(len, decisions)) < 1000
    assert replay([tmp_path]).same == 4


def test_rotation_bounds_the_size_and_each_file_stands_alone(tmp_path):
    recorders = [Recorder(tmp_path, TWO, max_file_bytes=8000, max_files=3) for _ in range(3)]
    for turn in range(200):
        recorders[turn % 3].create(1)
    assert len(list(tmp_path.iterdir())) == 3
    assert all(path.stat().st_size < 10_000 for path in tmp_path.iterdir())
    result = replay([tmp_path])
    assert result.same == result.decisions > 20


def test_short_lived_writers_share_a_file_and_push_no_history_out(tmp_path):
    for _ in range(20):
        recorder = Recorder(tmp_path, TWO, max_files=2)
        recorder.create(1)
        recorder.writer.close()
    assert replay([tmp_path]).same == 20


@pytest.mark.parametrize("taking_bytes", [None, 40])
def test_a_full_disk_leaves_a_gap_is_logged_once_and_spoils_nothing_after(tmp_path, caplog, taking_bytes):
    recorder = Recorder(tmp_path, TWO)
    ids = [recorder.create(1)]
    with full_disk(taking_bytes):
        ids += [recorder.create(1) for _ in range(3)]
    ids += [recorder.create(1) for _ in range(2)]
    result = replay([tmp_path])
    assert (result.decisions, result.same, result.missing_records) == (3, 3, 3)
    assert len(set(ids)) == 6
    assert len(caplog.records) == 1


def test_one_writers_torn_line_costs_another_nothing(tmp_path):
    unlucky, other = Recorder(tmp_path, TWO), Recorder(tmp_path, TWO)
    other.create(1)
    with full_disk(40):
        unlucky.create(1)
    other.create(1)
    result = replay([tmp_path])
    assert (result.same, result.damaged_lines) == (2, 1)


def test_a_folder_that_cannot_be_made_fails_nothing(tmp_path, caplog):
    (tmp_path / "file").touch()
    recorder = Recorder(tmp_path / "file" / "trace", TWO)
    recorder.fail(recorder.create(1, "v"), "v")
    recorder.writer.close()
    assert ["can't be written" in each.message for each in caplog.records] == [True]


@pytest.mark.parametrize("clear", [shutil.rmtree, lambda folder: os.truncate(next(folder.iterdir()), 0)])
def test_a_trace_that_an_operator_clears_starts_again(tmp_path, clear):
    recorder = Recorder(tmp_path / "trace", TWO)
    recorder.create(1)
    clear(tmp_path / "trace")
    recorder.create(1)
    assert replay([tmp_path / "trace"]).same == 1


def test_threads_share_a_writer(tmp_path):
    recorder = Recorder(tmp_path, TWO)
    made = ask(1), SPREAD, recorder.scheduler.decide(ask(1), SPREAD), "placed"
    with ThreadPoolExecutor(4) as threads:
        ids = set(threads.map(lambda _: recorder.writer.decision(*made), range(400)))
    assert len(ids) == replay([tmp_path]).same == 400


def test_a_forked_child_has_a_stream_of_its_own(tmp_path):
    recorder = Recorder(tmp_path, TWO)
    recorder.create(1)
    with mock.patch("capacity.trace.writer.os.getpid", return_value=-1):
        recorder.create(1)
    assert len({record["stream"] for record in lines(tmp_path)}) == replay([tmp_path]).same == 2
