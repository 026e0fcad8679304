"""One `capacity serve` under many clients."""

import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks import sites
from benchmarks.groups.footprint import FLAT
from benchmarks.harness import Bench
from benchmarks.subjects.base import memory_mb
from benchmarks.table import Goal, Result, Row
from benchmarks.workloads import VOLUME_GB
from tests.support.service import Client, Reply, Service

_NO_ANSWER = 0
_PARTS = 3


def under_load(bench: Bench) -> Result:
    scale = bench.scale
    service = bench.enter_context(Service(sites.uneven(bench.folder(), scale.few_pools)))
    clients = [service.client(f"tenant-{number}") for number in range(scale.clients)]
    answers, peaks_mb, began_s = [], [], time.monotonic()
    with ThreadPoolExecutor(scale.clients) as threads:
        for _ in range(_PARTS):
            for each in threads.map(_work, clients, [scale.turns] * scale.clients):
                answers += each
            peaks_mb.append(memory_mb("VmHWM", service.process.pid))
    rate = len(answers) / (time.monotonic() - began_s)
    statuses = Counter(status for status, _ in answers)
    failed = sum(count for status, count in statuses.items() if not 200 <= status < 300)
    slow_s = statistics.quantiles((wall_s for _, wall_s in answers), n=100, method="inclusive")[-1]
    return [
        Row(f"{scale.clients} clients: requests that got a 5xx, a 4xx or no answer", "", failed, Goal.EXACTLY, 0),
        Row("Peak memory", "MB", peaks_mb[-1], Goal.UNDER, 200),
        Row("Peak memory", "MB", peaks_mb[-1], Goal.WITHIN_TIMES, FLAT, "after a third of the requests", peaks_mb[0]),
        Row("Requests a second (wall)", "", rate),
        Row("99th percentile of a request (wall)", "s", slow_s),
    ], {"statuses": statuses, "peaks_mb": peaks_mb}


def _work(client: Client, rounds: int) -> list[tuple[int, float]]:
    """Each request's status and duration."""
    answers = []

    def ask(method: str, path: str, body: object = None) -> Reply | None:
        began_s = time.monotonic()
        try:
            reply = client.request(method, f"/v3/volumes{path}", body)
        except Client.UNREACHABLE:
            reply = None
        answers.append((reply.status if reply else _NO_ANSWER, time.monotonic() - began_s))
        return reply if reply and reply.status < 300 else None

    for _ in range(rounds):
        if made := ask("POST", "", {"volume": {"size": VOLUME_GB}}):
            path = f"/{made.json['volume']['id']}"
            ask("GET", path)
            ask("GET", "/detail")
            ask("DELETE", path)
    return answers
