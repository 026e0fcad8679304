import pytest

from tests.cli.shell import Shell


@pytest.fixture
def shell(site, monkeypatch):
    """On a site that has yet to be written, with no other configuration in reach."""
    monkeypatch.chdir(site.folder)
    monkeypatch.setenv("HOME", str(site.folder))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("NO_COLOR", raising=False)
    return Shell(site)


@pytest.fixture
def cli(shell):
    """On the simulated pools a, of 100 GB, and b, of 50."""
    shell.site.write(a=100, b=50)
    return shell
