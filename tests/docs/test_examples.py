"""The examples in the README and in docs/, run as they stand after `capacity init`."""

import configparser
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from capacity import VolumeManager, config
from capacity.config import placement_rules, starter
from capacity.config.options import RESERVED_SECTIONS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, *kinds):
    return [text for kind, text in re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S) if kind in kinds]


def commands(page):
    """Those that use the product. The API's tests run the ones that need a service."""
    lines = [line.removeprefix("$ ") for block in blocks(page, "sh", "console") for line in block.splitlines()]
    return [line for line in lines if re.match(r"(\w+=\$\()?capacity (?!serve)", line)]


def pages_with(found):
    return pytest.mark.parametrize("page", [page for page in PAGES if found(page)], ids=lambda page: page.name)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    return tmp_path / ".capacity"


@pages_with(commands)
@pytest.mark.slow
def test_commands_work(page, home):
    lines = commands(page)
    if any("| jq" in line for line in lines) and not shutil.which("jq"):
        pytest.skip("needs jq")
    if not lines[0].startswith("capacity init"):
        lines = ["capacity init", "capacity volume create first --size 16M", *lines]
    for line in lines:
        result = subprocess.run(["bash", "-o", "pipefail", "-c", line], capture_output=True, text=True, timeout=300)
        refusal = re.search(r'# refused: "(.*?):', line)
        assert result.returncode == (3 if refusal else 0), (line, result.stderr)
        assert not refusal or refusal[1] in result.stderr


@pages_with(lambda page: blocks(page, "python"))
def test_python_runs(page, home, monkeypatch):
    path = starter.init(home)
    monkeypatch.chdir(home)
    if "SimulatedBackend" in page.read_text():
        sections = "[fast]\nvolume_driver = simulated\nsize_gb = 200\n[bulk]\nvolume_driver = simulated\n"
        path.write_text(f"[DEFAULT]\nenabled_backends = fast, bulk\n{sections}")
    with closing(VolumeManager.from_config(path)) as manager:
        names = {"manager": manager}
        for block in blocks(page, "python"):
            exec(compile(block, str(page), "exec"), names)
        assert manager.audit() == []


@pages_with(lambda page: blocks(page, "ini"))
def test_configurations_load(page, tmp_path):
    # A page's excerpts together, with what a whole file needs.
    excerpts, whole = (configparser.RawConfigParser(default_section="none") for _ in range(2))
    for block in blocks(page, "ini"):
        excerpts.read_string(block)
    backends = [name for name in excerpts.sections() if ":" not in name and name.lower() not in RESERVED_SECTIONS]
    whole.read_dict({"DEFAULT": {"enabled_backends": ", ".join(backends or ["disks"])}})
    whole.read_dict({name: {"volume_driver": "simulated"} for name in backends or ["disks"]})
    whole.read_dict(excerpts)
    with open(tmp_path / "capacity.conf", "w") as file:
        whole.write(file)
    loaded = config.load(tmp_path / "capacity.conf")
    placement_rules.check(loaded)
    assert {backend.load_error for backend in loaded.backends.values()} == {None}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
