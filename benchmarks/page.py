"""Puts a run's figures into the docs."""

import os
import platform
import re
import sqlite3
import subprocess
from collections.abc import Mapping
from datetime import date
from importlib.metadata import version
from pathlib import Path

from benchmarks import environments


def machine(home: Path) -> str:
    """The hardware and software, and how busy it is now."""
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    disk = subprocess.check_output(["df", "--output=fstype", home], text=True).split()[-1]
    libraries = ", ".join(f"{name} {version(name)}" for name in ("SQLAlchemy", "taskflow", "NumPy"))
    peers = ", ".join(wanted[0].replace("==", " ") for wanted in environments.PEERS.values())
    return (
        f"- Hardware: {os.cpu_count()} cores of {models[0]}, {memory_gb:.0f} GB of memory, {disk}.\n"
        f"- Software: Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, {libraries}.\n"
        f"- Peers: {peers}.\n"
        f"- Measured on {date.today()}, from a load average of {os.getloadavg()[0]:.1f}."
    )


def filled(text: str, parts: Mapping[str, str]) -> str:
    """Each part replaces what stands between `<!-- NAME -->` and `<!-- /NAME -->`."""
    for name, part in parts.items():
        before, opening, rest = text.partition(f"<!-- {name} -->")
        _, closing, after = rest.partition(f"<!-- /{name} -->")
        if not closing:
            raise ValueError(f"the page has no pair of markers for {name}")
        text = f"{before}{opening}\n\n{part}\n\n{closing}{after}"
    return text
