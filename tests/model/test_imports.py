import sys

from capacity import imports


def test_a_deferred_module_is_imported_at_its_first_use_and_is_as_ever_for_later_imports(tmp_path, monkeypatch):
    (tmp_path / "heavy_part.py").write_text("WEIGHT = 3")
    (tmp_path / "light_part.py").write_text("import heavy_part\ndef weight(): return heavy_part.WEIGHT")
    monkeypatch.syspath_prepend(tmp_path)
    with imports.deferring("heavy_part", "sys"):
        import light_part
    assert "heavy_part" not in sys.modules
    assert sys.modules["sys"] is sys
    assert light_part.weight() == 3
    assert sys.modules.pop("heavy_part").__file__ == str(tmp_path / "heavy_part.py")
    del sys.modules["light_part"]
