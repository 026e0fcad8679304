"""A virtual environment for each peer, one for the last release, and one for the chart."""

import subprocess
import sys
import venv
from pathlib import Path
from urllib.parse import quote

ROOT = Path(__file__).parent.parent
PEERS = {
    "cinder": ["cinder==29.0.0"],
    "placement": ["openstack-placement==16.0.0", "psycopg2-binary"],
    "watcher": ["python-watcher==17.0.0"],
}
RELEASE = "de2ddb3"
_REQUIREMENTS = PEERS | {
    "release": [f"volume-capacity[service] @ git+file://localhost{quote(str(ROOT))}@{RELEASE}"],
    "chart": ["matplotlib"],
}


def python_of(name: str, home: Path) -> Path:
    """Installs it if that hasn't been done, or not to the end."""
    folder, wanted = home / "envs" / name, " ".join(_REQUIREMENTS[name])
    python, stamp = folder / "bin" / "python", folder / "installed"
    if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
        print(f"installing {wanted}, once", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *_REQUIREMENTS[name]], check=True)
        stamp.write_text(wanted)
    return python
