"""One `capacity serve` under many clients, in turns with the last release's."""

import math
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence

from benchmarks import sites
from benchmarks.clients import Answer, Clients
from benchmarks.groups.footprint import FLAT
from benchmarks.harness import RELEASE, Bench
from benchmarks.subjects.base import memory_mb
from benchmarks.table import Goal, Result, Row
from tests.support.service import Service

_TURNS = 6
# Each version makes its own ledger and tokens. The command would take a process for each token.
_PRINT_TOKENS = """
import sys
from capacity import config
from {module} import Tokens
tokens = Tokens(config.load(sys.argv[1]))
for number in range(int(sys.argv[2])):
    print(tokens.create(f"tenant-{{number}}").token)
"""


def under_load(bench: Bench) -> Result:
    service, ours = _start(bench, [sys.executable], "capacity.auth.tokens")
    # With -I, neither the working folder nor PYTHONPATH can put the checkout's package before the release's.
    theirs = _start(bench, [str(bench.release()), "-I"], "capacity.admin")[1] if bench.with_peers else None
    peaks_mb = []
    for _ in range(_TURNS):
        for clients in filter(None, (ours, theirs)):
            clients.work(math.ceil(bench.scale.turns / 2))
        peaks_mb.append(memory_mb("VmHWM", service.process.pid))
    if theirs and _failures(theirs):
        raise RuntimeError(f"{RELEASE} failed some requests, and so did other work: {_statuses(theirs)}")
    figures = {
        "Requests a second (wall)": ("", _rate, Goal.AT_LEAST_TIMES, 2),
        "99th percentile of a read (wall)": ("ms", _slow_read_ms, Goal.WITHIN_TIMES, 0.2),
        "99th percentile of a create or delete (wall)": ("ms", _slow_change_ms, None, 0),
        "The clients' own share of one core": ("%", lambda each: 100 * each.cpu_s / each.wall_s, None, 0),
    }
    failed, early_mb = _failures(ours), peaks_mb[_TURNS // 3 - 1]
    return [
        Row(f"{len(ours.tokens)} clients: requests that got a 5xx, a 4xx or no answer", "", failed, Goal.EXACTLY, 0),
        *(
            Row(work, unit, of(ours), goal, bound, RELEASE, theirs and of(theirs))
            for work, (unit, of, goal, bound) in figures.items()
        ),
        Row("Peak memory", "MB", peaks_mb[-1], Goal.UNDER, 200),
        Row("Peak memory", "MB", peaks_mb[-1], Goal.WITHIN_TIMES, FLAT, "after a third of the requests", early_mb),
    ], {"statuses": _statuses(ours), "peaks_mb": peaks_mb}


def _start(bench: Bench, python: Sequence[str], tokens_module: str) -> tuple[Service, Clients]:
    path = sites.uneven(bench.folder(), bench.scale.few_pools)
    service = bench.enter_context(Service(path, python=python))
    command = [*python, "-c", _PRINT_TOKENS.format(module=tokens_module), path, str(bench.scale.clients)]
    tokens = subprocess.check_output(command, text=True).split()
    # A service's first requests import and compile what they need, which is not counted.
    Clients(service.port, tokens).work(1)
    return service, Clients(service.port, tokens)


def _statuses(clients: Clients) -> Counter[int]:
    return Counter(each.status for each in clients.answers)


def _failures(clients: Clients) -> int:
    return sum(not 200 <= each.status < 300 for each in clients.answers)


def _rate(clients: Clients) -> float:
    return len(clients.answers) / clients.wall_s


def _slow_read_ms(clients: Clients) -> float:
    return _99th_percentile_ms([each for each in clients.answers if each.method == "GET"])


def _slow_change_ms(clients: Clients) -> float:
    return _99th_percentile_ms([each for each in clients.answers if each.method != "GET"])


def _99th_percentile_ms(answers: Sequence[Answer]) -> float:
    return 1000 * statistics.quantiles((each.wall_s for each in answers), n=100, method="inclusive")[-1]
