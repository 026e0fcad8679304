"""Agents: what fifty cost while idle, what one adds to a create, and a move between two beside `qemu-img`."""

import os
import random
import re
import secrets
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmarks.harness import Bench
from benchmarks.table import Goal, Result, Row
from capacity.units import MIB
from tests.support.broker import Agent, Broker
from tests.support.cluster import Cluster
from tests.support.databases import PostgreSQL
from tests.support.service import Service
from tests.support.site import Site, eventually, sql

_AGENTS_PER_PROCESS = 10
_NBD_PORT = 10809
_DEFAULT_TIMES = {"service_down_time": 15, "rpc_response_timeout": 60, "claim_lease": 60}


def with_agents(bench: Bench) -> Result:
    if os.geteuid() != 0 or not all(map(shutil.which, ("rabbitmq-server", "qemu-nbd", "ip"))):
        return [], {"skipped": "it needs root, RabbitMQ, qemu-utils and iproute2"}
    broker, database = bench.enter_context(Broker()), bench.enter_context(PostgreSQL())
    rows, raw = [], {}
    for measure in (_create, _move, _idle):
        with Bench(bench.home, bench.scale, bench.with_peers) as part:
            more, raw[measure.__name__[1:]] = measure(part, broker, database)
        rows += more
    return rows, raw


def _site(bench: Bench, url: str) -> Site:
    bench.callback((site := Site(bench.folder(), url)).close)
    return site


def _wait_for_pools(manager, count: int) -> None:
    eventually(lambda: [pool.state for pool in manager.list_pools()] == ["up"] * count, 300)


def _in_turns(turns: int, works: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    """The seconds that each gives. The first turn warms up."""
    taken = [{name: work() for name, work in works.items()} for _ in range(turns + 1)]
    return {name: [turn[name] for turn in taken[1:]] for name in works}


def _timed(work: Callable[[], object], times: int = 1) -> float:
    began_s = time.monotonic()
    for _ in range(times):
        work()
    return (time.monotonic() - began_s) / times


def _create(bench: Bench, broker: Broker, database: PostgreSQL) -> Result:
    local, remote = (_site(bench, database.new_database()) for _ in range(2))
    bus = {"transport_url": broker.url}
    bench.enter_context(Agent(remote.write(bus, file="agent.conf", a=10**6)))
    managers = {"agent": remote.start(bus), "local": local.start(a=10**6)}
    _wait_for_pools(managers["agent"], 1)
    works = {name: lambda it=it: _timed(lambda: it.create_volume(1), 20) for name, it in managers.items()}
    wall_s = _in_turns(bench.scale.turns, works)
    ours_ms, local_ms = (1000 * statistics.median(each) for each in wall_s.values())
    return [
        Row("A create through an agent (wall)", "ms", ours_ms, Goal.WITHIN_TIMES, 2, "a local one", local_ms)
    ], wall_s


def _move(bench: Bench, broker: Broker, database: PostgreSQL) -> Result:
    folder, written_mb, thin = bench.folder(), bench.scale.mirrored_mb // 2, {"thin_provisioning": True}
    cluster = bench.enter_context(Cluster(folder, broker, database, _DEFAULT_TIMES, h1=thin, h2=thin))
    volume, image = cluster.manager.create_volume(4 * written_mb / 1024), folder / "source.raw"
    image.touch()
    for path in (Path(volume.location), image):
        with path.open("r+b") as file:
            file.truncate(volume.size_bytes)
            for number in range(written_mb):
                os.pwrite(file.fileno(), random.Random(number).randbytes(MIB), (number + number // 64 * 192) * MIB)
    (folder / "keys.psk").write_text(f"vol:{secrets.token_hex(32)}\n")
    source, target = cluster.hosts.values()
    key = f"tls-creds-psk,id=t,dir={folder},endpoint="
    serve = ["qemu-nbd", "--object", f"{key}server", "--tls-creds", "t", "-f", "raw", "-r", "-t", "-b", source.address]
    server = bench.enter_context(subprocess.Popen([*source.through, *serve, "-p", str(_NBD_PORT), image]))
    bench.callback(server.kill)
    eventually(source.listening)
    export = f"driver=nbd,server.type=inet,server.host={source.address},server.port={_NBD_PORT},tls-creds=t"

    def qemu_img(command: str, *words: object) -> None:
        client = ["--object", f"{key}client,username=vol", "--image-opts"]
        subprocess.run([*target.through, "qemu-img", command, "-q", *client, *words], check=True)

    def by_hand() -> None:
        # This cache mode syncs the copy, as ours does.
        qemu_img("convert", "-t", "writeback", "-O", "raw", export, copy := folder / "copy.raw")
        qemu_img("compare", export, f"driver=raw,file.filename={copy}")

    def after_sync(work: Callable[[], object]) -> Callable[[], float]:
        def run() -> float:
            (folder / "copy.raw").unlink(missing_ok=True)
            os.sync()
            return _timed(work)

        return run

    works = {"ours": after_sync(lambda: cluster.manager.move_volume(volume)), "bare": after_sync(by_hand)}
    wall_s = _in_turns(-(-bench.scale.turns // 2), works)
    ours_s, bare_s = map(statistics.median, wall_s.values())
    work = f"A move of {volume.size_gb:g} GB between hosts, a quarter of it written (wall)"
    return [Row(work, "s", ours_s, Goal.WITHIN_TIMES, 1.3, "qemu-img convert and compare", bare_s)], wall_s


def _idle(bench: Bench, broker: Broker, database: PostgreSQL) -> Result:
    site, count, bus = _site(bench, database.new_database()), bench.scale.agents, {"transport_url": broker.url}
    manager, own_url = site.start(bus), site.url
    site.url += "?application_name=agent"
    paths = [str(site.write(bus | {"host": f"h{n}"}, file=f"h{n}.conf", **{f"disks{n}": 1000})) for n in range(count)]
    site.url = own_url
    for start in range(0, count, _AGENTS_PER_PROCESS):
        bench.start("agents:Agents", configs=paths[start : start + _AGENTS_PER_PROCESS])
    _wait_for_pools(manager, count)
    for number in range(count):
        manager.create_volume(1, host=f"h{number}")
    manager.close()
    bench.enter_context(Service(site.path))
    config = site.config()

    def totals() -> dict[str, float]:
        counters = broker.ask("eval", "rabbit_global_counters:overview().")
        return {
            "messages": sum(map(int, re.findall(r"\bmessages_received_total => (\d+)", counters))),
            "transactions": int(sql(config, "SELECT sum(xact_commit + xact_rollback) FROM pg_stat_database")[0][0]),
            "database_s": _cpu_s(database.process.pid),
            "broker_s": _cpu_s(broker.process.pid),
            "wall_s": time.monotonic(),
        }

    before, most = totals(), 0
    while time.monotonic() < before["wall_s"] + bench.scale.idle_s:
        query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'agent'"
        most = max(most, sql(config, query)[0][0])
        time.sleep(bench.scale.idle_s / 20)
    spent = {name: value - before[name] for name, value in totals().items()}
    rate = {name: value / spent["wall_s"] for name, value in spent.items()}
    links, queues = (
        len(broker.ask(f"list_{it}", "--no-table-headers", "name").splitlines()) for it in ("connections", "queues")
    )
    idle = f"{count} idle agents and a service"
    return [
        Row(f"{count} idle agents: the most connections to the database", "", most, Goal.AT_MOST, 2 * count),
        Row(f"{idle}: transactions a second", "", rate["transactions"]),
        Row(f"{idle}: the database's share of one core", "%", 100 * rate["database_s"]),
        Row(f"{idle}: connections to the broker", "", links),
        Row(f"{idle}: queues", "", queues),
        Row(f"{idle}: messages a second", "", rate["messages"]),
        Row(f"{idle}: the broker's share of one core", "%", 100 * rate["broker_s"]),
    ], spent


def _cpu_s(pid: int) -> float:
    """Of a process and all its descendants, ended or not."""
    try:
        ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
        children = [
            it for task in Path(f"/proc/{pid}/task").iterdir() for it in (task / "children").read_text().split()
        ]
    except OSError:
        return 0
    return ticks / os.sysconf("SC_CLK_TCK") + sum(_cpu_s(int(each)) for each in children)
