"""Each of import-linter's contracts can fail."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WRONG = {
    "Each tier": ("ledger/claims.py", "capacity.flows.create"),
    "No two parts": ("recovery/remedies.py", "capacity.flows.cleanup"),
    "Drivers know": ("drivers/file/qcow2.py", "capacity.state_files"),
    "Only the ledger": ("manager/front.py", "sqlalchemy"),
    "The commands": ("api/pools.py", "capacity.ledger.volumes"),
}


@pytest.mark.parametrize("contract", WRONG)
def test_a_wrong_import_breaks_its_contract(tmp_path, contract):
    pytest.importorskip("importlinter")
    shutil.copytree(ROOT / "capacity", tmp_path / "capacity", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "setup.cfg", tmp_path)
    file, module = WRONG[contract]
    with open(tmp_path / "capacity" / file, "a") as source:
        source.write(f"import {module}\n")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"COLUMNS": "200"}, capture_output=True, text=True)
    verdicts = dict(re.findall(r"^(.*) (KEPT|BROKEN)", done.stdout, re.MULTILINE))
    assert len(verdicts) == len(WRONG), done.stdout
    assert [verdict for name, verdict in verdicts.items() if name.startswith(contract)] == ["BROKEN"]
