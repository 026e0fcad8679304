"""The table of claim states, and that the ledger and the docs follow it."""

import itertools
import re
from contextlib import closing
from pathlib import Path

import pytest

from capacity import errors
from capacity.backends import calls
from capacity.ledger import claims
from capacity.ledger.database import Database
from capacity.manager.wiring import Services
from capacity.model.states import LEASED, REMOVING, RULES, ClaimState, Operation
from capacity.model.volume import PARTICIPLES, STATUS_DURING
from tests.support.site import sql

ROOT = Path(__file__).parents[2]


def test_every_state_has_a_whole_rule():
    assert set(RULES) == set(ClaimState)
    for state, rule in RULES.items():
        assert set(rule.calls) <= calls.BY_NAME.keys(), state
        assert bool(rule.repair) == rule.leased, state
        assert bool(rule.resumed_by) == (rule.leased and state is not ClaimState.HELD), state
        assert not rule.blocks_volume or rule.resumed_by in STATUS_DURING.keys() & PARTICIPLES.keys(), state
        assert rule.counted >= rule.leased and not (rule.counted and rule.pruned), state
        # Only a claim that is taken anew passes the budgets' check.
        assert rule.counted or not any(after.rule.counted for after in rule.next), state


def test_every_operation_resumes_some_state_and_has_a_module():
    assert {rule.resumed_by for rule in RULES.values()} == {None, *Operation}
    assert {f"{operation}.py" for operation in Operation} <= {path.name for path in (ROOT / "flows").iterdir()}


def test_an_alert_covers_all_overdue_work():
    (states,) = re.findall(r'capacity_work_overdue\{state=~"([^"]*)"', (ROOT / "etc/alerts.yml").read_text())
    # Removals have an alert of their own, and an unused claim may expire.
    assert {*states.split("|"), *REMOVING, "held"} == set(LEASED)


def test_the_swap_takes_exactly_the_transitions_that_the_manual_lists(site):
    text = (ROOT / "docs/architecture.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (yes|no) \| (yes|no) \| ([^|]*)\|", text, re.MULTILINE)
    listed = {(was, state) for was, _, _, following in rows for state in re.findall(r"`(\w+)`", following)}
    listed |= {(was, was) for was, _, leased, _ in rows if leased == "yes"}
    assert {was: counts == "yes" for was, counts, *_ in rows} == {state: rule.counted for state, rule in RULES.items()}

    manager, taken = site.start(a=10), set()
    (held,) = manager.claim(1)
    with closing(Database(manager.config)) as db:
        for was, state in itertools.product(ClaimState, repeat=2):
            db.write(lambda tx, was=was: tx.exec_driver_sql(f"UPDATE claims SET state = '{was}'"))
            try:
                db.write(claims.swap, db.read(claims.get, held.id), state)
                taken.add((was, state))
            except errors.LedgerError:
                assert db.read(claims.get, held.id).state is was
    assert taken == listed


def test_a_driver_gets_no_call_that_the_state_does_not_allow(site):
    manager = site.start(a=10)
    manager.create_volume(1)
    with closing(Services(manager.config)) as services:
        claim = services.db.read(claims.get, sql(manager, "SELECT id FROM claims")[0][0])
        for call in (calls.DELETE, calls.CREATE, calls.EXTEND):
            with pytest.raises(errors.LedgerError, match=f"active allows no {call.name}"):
                services.storage.call(call, claim)
    assert len(site.storage("a").volumes()) == 1
