from datetime import timedelta
from unittest import mock

import pytest

from capacity.errors import CapacityError, InvalidRequest, NotFound
from capacity.trace import records
from capacity.trace.reader import list_decisions, show_decision
from capacity.trace.replay import replay
from tests.scheduler.pools import down, pool
from tests.trace.recorder import Recorder, rewrite

POOLS = [pool("a", 100), pool("b", 60), down("c")]


def ids(folders, **filters):
    return [each.id for each in list_decisions(folders, **filters)]


def test_pages_run_newest_first_over_files_and_hosts(tmp_path):
    folders = [tmp_path / "h1", tmp_path / "h2"]
    recorders = [Recorder(folder, POOLS, max_file_bytes=4000, max_files=99) for folder in folders]
    made = [recorders[turn % 2].create(1) for turn in range(45)]
    pages = [ids(folders * 2, limit=20)]
    recorders[0].create(1)
    while pages[-1]:
        pages.append(ids(folders, limit=20, marker=pages[-1][-1]))
    assert [len(page) for page in pages] == [20, 20, 5, 0]
    assert [each for page in pages for each in page] == made[::-1]


def test_lines_longer_than_a_block_are_read_backward(tmp_path):
    recorder = Recorder(tmp_path, POOLS)
    made = [recorder.create(1, extra_specs={"x:y": "z" * size}) for size in (10, 800_000, 262_000, 10)]
    assert ids([tmp_path]) == made[::-1]


def test_the_newest_page_reads_only_the_newest_file(tmp_path):
    recorder = Recorder(tmp_path, POOLS, max_file_bytes=4000)
    made = [recorder.create(1) for _ in range(30)]
    min(tmp_path.iterdir()).write_text('{"v": 99}\n')
    assert ids([tmp_path], limit=3) == made[:-4:-1]


def test_decisions_are_found_by_volume_tenant_outcome_and_time(tmp_path):
    recorder = Recorder(tmp_path, POOLS, max_file_bytes=1000)
    failed = recorder.create(1, "v1", tenant="blue")
    recorder.fail(failed, "v1", "cable pulled")
    second = recorder.create(1, "v1", tenant="blue", excluded=("a",), record={"attempt": 2})
    refused = recorder.create(500, "v2")
    assert ids([tmp_path], volume_id="v1") == ids([tmp_path], tenant="blue") == [second, failed]
    assert [ids([tmp_path], outcome=each) for each in ("failed", "placed", "refused")] == [
        [failed],
        [second],
        [refused],
    ]
    assert list_decisions([tmp_path], outcome="failed")[0].cause == "cable pulled"
    shown = show_decision([tmp_path], failed)
    assert (shown.outcome, shown.cause) == ("failed", "cable pulled")
    middle = show_decision([tmp_path], second).time
    assert (ids([tmp_path], since=middle), ids([tmp_path], until=middle)) == ([refused, second], [second, failed])
    assert ids([tmp_path], since=middle + timedelta(hours=1)) == []


@pytest.mark.parametrize("tenant", ["blue", 'é "\\\t\x01\x7f\u2028🙂', "placed"])
def test_a_filtered_list_parses_little_but_what_it_finds(tmp_path, tenant):
    recorder = Recorder(tmp_path, POOLS)
    older = recorder.create(500, "v1", tenant=tenant)
    others = [recorder.create(900) for _ in range(50)]
    newer = recorder.create(1, "v2", tenant=tenant)
    with mock.patch.object(records, "_parse", wraps=records._parse) as parse:
        assert ids([tmp_path], tenant=tenant) == [newer, older]
        assert ids([tmp_path], tenant=tenant, marker=others[9]) == ids([tmp_path], volume_id="v1") == [older]
        assert ids([tmp_path], outcome="failed") == ids([tmp_path], tenant="\udc80") == []
    assert parse.call_count == 6


def test_a_volume_made_from_a_claim_finds_the_claims_decision(tmp_path):
    recorder = Recorder(tmp_path, POOLS)
    made = recorder.create(1, record={"operation": "claim", "claim_id": "c1"})
    recorder.writer.event("use", claim_id="c1", volume_id="v1")
    assert ids([tmp_path], volume_id="v1") == [made]
    assert show_decision([tmp_path], made).volume_id == "v1"


def test_show_gives_each_pools_verdict_as_it_was_then(tmp_path):
    recorder = Recorder(tmp_path, POOLS)
    recorder.create(70, "v1")
    Recorder(tmp_path, [pool("other")]).create(1)
    refused = recorder.create(61)
    recorder.delete("v1")
    recorder.create(61)
    shown = show_decision([tmp_path], refused)
    assert [(each.pool, each.reason) for each in shown.verdicts] == [
        ("b", "needs 61 GB, has room for 60 (60 total, 0 claimed)"),
        ("a", "needs 61 GB, has room for 30 (100 total, 70 claimed)"),
        ("c", "it is unplugged"),
    ]
    assert (shown.filtered, shown.largest_gb, shown.problem) == ({"StatusFilter": 1, "CapacityFilter": 2}, 60, None)


def test_show_still_gives_the_record_when_its_inputs_are_lost(tmp_path):
    made = Recorder(tmp_path, POOLS).create(1)
    rewrite(tmp_path, lambda records: records.pop(0))
    shown = show_decision([tmp_path], made)
    assert (shown.pool, shown.verdicts) == ("a", ())
    assert "missing or damaged" in shown.problem


def test_bad_questions_get_clear_errors(tmp_path):
    Recorder(tmp_path, POOLS).create(1)
    for unknown in ("nope", "", "../x"):
        with pytest.raises(NotFound):
            show_decision([tmp_path], unknown)
    with pytest.raises(NotFound):
        ids([tmp_path], marker="nope")
    for filters in ({"outcome": "won"}, {"limit": 0}):
        with pytest.raises(InvalidRequest):
            ids([tmp_path], **filters)
    with pytest.raises(CapacityError, match="Not a directory"):
        ids(tmp_path.iterdir())
    assert ids([tmp_path / "unused"]) == []


@pytest.mark.parametrize("read", [list_decisions, replay])
def test_an_unknown_format_is_refused(tmp_path, read):
    Recorder(tmp_path, POOLS).create(1)
    rewrite(tmp_path, lambda records: records[1].update(v=2))
    with pytest.raises(InvalidRequest, match=r"trace-00000001\.jsonl is in trace format 2"):
        read([tmp_path])
