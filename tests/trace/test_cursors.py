import random
from unittest import mock

import pytest

from capacity.trace import codec, cursors
from capacity.trace.reader import new_cursors, show_decision
from tests.scheduler.pools import down, pool
from tests.trace.recorder import Recorder, rewrite


def busy_trace(folder, **options):
    """More writers than are kept, whose pools share stores, fail, come and go. Returns the decisions' ids."""
    chance, made = random.Random(1), []
    recorders = [Recorder(folder, [pool(f"p{n}", 50, store=n // 2) for n in range(6)], **options) for _ in range(5)]
    for turn in range(120):
        recorder, name = chance.choice(recorders), f"p{chance.randrange(4, 9)}"
        if turn % 7 == 0:
            recorder.put([chance.choice([down(name), pool(name, 30, store=chance.randrange(3))])])
        elif turn % 11 == 0:
            recorder.scheduler.remove(name)
            recorder.writer.update([], [name])
        elif turn % 3 == 0 and (old := [key for key, (its, _) in recorder.volumes.items() if its < "p4"]):
            recorder.delete(old[0])
        made.append(recorder.create(chance.choice([1, 3, 90]), f"v{turn}"))
    return made


def assert_any_order_gives_the_same(folder, made):
    afresh, kept = {each: show_decision([folder], each) for each in made}, new_cursors()
    for each in [*made, *made[::-1], *random.Random(2).sample(made, len(made))]:
        assert show_decision([folder], each, cursors=kept) == afresh[each]
    return afresh.values()


@pytest.mark.parametrize(("max_file_bytes", "bound"), [(1 << 24, 2000), (1 << 24, 12), (15_000, 2000)])
def test_decisions_are_shown_alike_in_any_order(tmp_path, max_file_bytes, bound):
    made = busy_trace(tmp_path, max_file_bytes=max_file_bytes, max_files=99)
    with mock.patch.multiple(cursors, _MAX_STEPS=bound, _MAX_UNDO=bound):
        assert not any(each.problem for each in assert_any_order_gives_the_same(tmp_path, made))


def test_a_gap_is_not_bridged_by_what_was_shown_before(tmp_path):
    made = busy_trace(tmp_path)
    stream, _, seq = made.pop(60).partition("-")
    rewrite(tmp_path, lambda all_: all_.remove(next(r for r in all_ if (r["stream"], r["seq"]) == (stream, int(seq)))))
    doubted = [each.id for each in assert_any_order_gives_the_same(tmp_path, made) if each.problem]
    assert doubted == [each for each in made[60:] if each.startswith(stream)]


def test_a_nearby_decision_decodes_only_the_pools_that_changed(tmp_path):
    recorder, kept = Recorder(tmp_path, [pool(f"p{n}", 50) for n in range(300)]), new_cursors()
    made = [recorder.create(1) for _ in range(10)]
    show_decision([tmp_path], made[5], cursors=kept)
    with mock.patch.object(codec, "changed_pool", wraps=codec.changed_pool) as decode:
        shown = [show_decision([tmp_path], each, slice(2), kept) for each in (made[1], made[4])]
    assert decode.call_count == 3
    assert [each.verdicts[0].pool for each in shown] == [each.pool for each in shown]


def test_another_writers_decision_decodes_only_the_pools_that_differ(tmp_path):
    kept, alike = new_cursors(), [pool(f"p{n}", 50) for n in range(300)]
    made = [Recorder(tmp_path, [pool("z", capabilities={"n": n}), *alike]).create(1) for n in (1, 1, 1, True, 1.0)]
    for each in made[:3]:
        show_decision([tmp_path], each, cursors=kept)
    with mock.patch.object(codec, "changed_pool", wraps=codec.changed_pool) as decode:
        assert not any(show_decision([tmp_path], each, cursors=kept).problem for each in made[3:])
    assert [call.args[1] for call in decode.call_args_list] == ["z", "z"]
