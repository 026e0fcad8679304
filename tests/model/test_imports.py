"""Each case has a process of its own, since other tests leave threads behind."""

import subprocess
import sys

import pytest

from tests.support.site import Site


@pytest.fixture
def output_of(tmp_path):
    (tmp_path / "heavy").mkdir()
    (tmp_path / "heavy" / "part.py").write_text("WEIGHT = 3")
    (tmp_path / "light.py").write_text("from heavy import part\ndef weight(): return part.WEIGHT")

    def run(code):
        command = [sys.executable, "-c", "import sys\nfrom capacity import imports\n" + code]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout

    return run


def test_a_deferred_module_is_imported_at_its_first_use_and_is_as_ever_for_later_imports(output_of):
    code = """
with imports.deferring("heavy.part", "sys"):
    import light
print("heavy.part" in sys.modules, sys.modules["sys"] is sys, light.weight(), sys.modules["heavy.part"].__spec__.name)
"""
    assert output_of(code) == "False True 3 heavy.part\n"


def test_another_thread_can_import_the_module_meanwhile(output_of):
    code = """
from concurrent.futures import ThreadPoolExecutor
def weight():
    import heavy.part
    return heavy.part.WEIGHT
with ThreadPoolExecutor(1) as other:
    other.submit(int).result()
    with imports.deferring("heavy.part"):
        print(other.submit(weight).result())
"""
    assert output_of(code) == "3\n"


def test_a_commands_flow_is_spared_what_taskflow_needs_only_to_store_flows(output_of, tmp_path):
    site = Site(tmp_path)
    config = site.write(a=site.files("a"))
    code = f"""
import threading
import capacity
with capacity.VolumeManager.from_config({str(config)!r}) as manager:
    manager.list_pools()
    for thread in set(threading.enumerate()) - {{threading.current_thread()}}:
        thread.join(10)
    manager.create_volume(0.001)
print("taskflow" in sys.modules, "oslo_serialization.jsonutils" in sys.modules)
"""
    assert output_of(code) == "True False\n"
