"""Rows from Cinder's database that can't be taken over."""

import json
import uuid

import pytest

from capacity.drivers.cinder import export
from capacity.drivers.cinder.names import Names
from capacity.errors import ConfigError

ROW = {"id": str(uuid.uuid4()), "host": "old@array#pool", "size": 1, "provider_auth": "CHAP user sesame"}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (json.dumps(ROW)[:-1], "line 2: it is no row"),
        (json.dumps({**ROW, "id": "../other"}), "line 2: it is no row"),
        (json.dumps({**ROW, "size": None}), "line 2: it is no row"),
        (json.dumps({key: value for key, value in ROW.items() if key != "size"}), "line 2: it lacks 'size'"),
        (json.dumps({**ROW, "encryption_key_id": "k"}), "is encrypted"),
    ],
    ids=["cut short", "bad id", "null size", "no size", "encrypted"],
)
def test_a_bad_row_is_named_but_not_quoted(tmp_path, line, reason):
    (path := tmp_path / "rows.json").write_text(f"\n{line}\n")
    with pytest.raises(ConfigError, match=reason) as caught:
        export.read(str(path), "array", Names({"volume": "volume-%s"}), ["pool"])
    assert "sesame" not in str(caught.value)


def test_a_file_from_a_windows_editor_gives_the_same_rows(tmp_path):
    (path := tmp_path / "rows.json").write_text(f"\ufeff{json.dumps(ROW)}\r\n")
    (record,) = export.read(str(path), "array", Names({"volume": "volume-%s"}), ["pool"])
    assert record.location == f"volume-{ROW['id']}"
