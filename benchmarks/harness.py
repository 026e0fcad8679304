"""Starts subjects in fresh processes, and has them take turns."""

import json
import select
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import environments
from benchmarks.environments import ROOT

#: How a table names the last release.
RELEASE = f"the last release ({environments.RELEASE})"
_PATIENCE_S = 900
_MANY = 10**9


@dataclass(frozen=True)
class Scale:
    """The targets are set for the defaults."""

    few_pools: int = 100
    pools: int = 1000
    many_pools: int = 10_000
    #: In the large ledger. The small one has one volume a pool.
    volumes_each: int = 100
    clusters: int = 3
    operations: int = 100_000
    files: int = 10_000
    written_mb: int = 10240
    mirrored_mb: int = 2048
    moved_mb: int = 4096
    images: int = 1000
    sparse_gb: float = 100
    sparse_data_mb: int = 256
    clients: int = 64
    agents: int = 50
    idle_s: float = 120
    series: int = 2000
    history_days: int = 365
    rivals: tuple[int, ...] = (1, 2, 4)
    turns: int = 10
    turn_s: float = 0.4


QUICK = Scale(
    few_pools=20,
    pools=100,
    many_pools=300,
    volumes_each=10,
    operations=2000,
    files=1000,
    written_mb=256,
    mirrored_mb=256,
    moved_mb=512,
    images=100,
    sparse_gb=10,
    sparse_data_mb=32,
    agents=10,
    idle_s=10,
    series=200,
    history_days=30,
    turns=2,
    turn_s=0.2,
)


class Worker:
    """A subject in its process."""

    def __init__(
        self, python: Path, subject: str, is_peer: bool, arguments: Mapping[str, Any], cwd: Path = ROOT
    ) -> None:
        self._subject = subject
        command = [python, "-m", "benchmarks.subjects"]
        self._process = subprocess.Popen(command, cwd=cwd, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._write([subject, is_peer, arguments])

    def send(self, method: str, *values: object) -> None:
        self._write([method, values])

    def receive(self) -> Any:
        if not select.select([self._process.stdout], [], [], _PATIENCE_S)[0]:
            raise TimeoutError(f"{self._subject} gave no answer in {_PATIENCE_S} s")
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self._subject} ended with status {self._process.wait()}")
        return json.loads(line)

    def call(self, method: str, *values: object) -> Any:
        self.send(method, *values)
        return self.receive()

    def repeat(self, step: str, seconds: float = _PATIENCE_S, most: int = _MANY) -> dict[str, float]:
        """For work that must succeed: a refusal would be timed as something that it is not."""
        done = self.call("repeat", step, seconds, most)
        if done["accepted"] != done["count"]:
            raise RuntimeError(f"{self._subject} refused to {step}")
        return done

    def warm_up(self, *steps: str) -> None:
        for step in steps:
            self.repeat(step, most=2)
        self.call("forget")

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _write(self, value: object) -> None:
        print(json.dumps(value), file=self._process.stdin, flush=True)


#: By name: a worker, and its step.
Steps = dict[str, tuple[Worker, str]]


class Bench(ExitStack):
    """What one group of measurements has made. Leaving it ends the processes and removes the folders."""

    def __init__(self, home: Path, scale: Scale, with_peers: bool) -> None:
        super().__init__()
        self.home = home
        self.ledgers = home / "ledgers"
        self.scale = scale
        self.with_peers = with_peers

    def folder(self) -> Path:
        """Not in the system's temporary folder, which may be in memory."""
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="scratch-", dir=self.home)))

    def start(self, subject: str, **arguments: Any) -> Worker:
        """`subject` is MODULE:CLASS. Returns when it is ready."""
        module = subject.partition(":")[0]
        is_peer = module in environments.PEERS
        python = environments.python_of(module, self.home) if is_peer else Path(sys.executable)
        return self._ready(Worker(python, subject, is_peer, arguments))

    def release(self) -> Path:
        """The Python that has the last release. Run it outside the checkout, whose package would come first."""
        return environments.python_of("release", self.home)

    def start_released(self, subject: str, **arguments: Any) -> Worker:
        """One of our subjects, on the last release."""
        folder = self.folder()
        (folder / "benchmarks").symlink_to(ROOT / "benchmarks")
        return self._ready(Worker(self.release(), subject, False, arguments, cwd=folder))

    def _ready(self, worker: Worker) -> Worker:
        self.callback(worker.close)
        worker.receive()
        return worker

    def compare(self, steps: Steps, finer: int = 1, unbroken: str | None = None) -> dict[str, dict[str, float]]:
        """Each named step's `count` and mean `cpu_ms`. They take turns, so a drift in speed touches all alike.

        The `unbroken` one has a single long turn in the middle of the others'.
        """
        turns, turn_s = self.scale.turns * finer, self.scale.turn_s / finer
        workers = dict.fromkeys(worker for worker, _ in steps.values())
        for worker in workers:
            worker.warm_up(*(step for owner, step in steps.values() if owner is worker))
        for turn in range(turns):
            for name, (worker, step) in steps.items():
                if name != unbroken:
                    worker.repeat(step, turn_s)
                elif turn == turns // 2:
                    worker.repeat(step, 2 * turns * turn_s)
        costs = {worker: worker.call("finish") for worker in workers}
        return {name: costs[worker][step] for name, (worker, step) in steps.items()}


def at_once(workers: Sequence[Worker], step: str, seconds: float = _PATIENCE_S, most: int = _MANY) -> tuple[int, float]:
    """How many were accepted, and in how many seconds on the wall."""
    for worker in workers:
        worker.send("repeat", step, seconds, most)
    done = [worker.receive() for worker in workers]
    wall_s = max(each["ended_s"] for each in done) - min(each["began_s"] for each in done)
    return sum(each["accepted"] for each in done), wall_s
