"""The trace that real managers write."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import pytest

from capacity import VolumeManager, config, errors
from capacity.testing.simulated import SimulatedBackend
from capacity.trace.reader import OUTCOMES, list_decisions, show_decision
from capacity.trace.replay import replay
from capacity.trace.simulate import simulate

CONF = """
[DEFAULT]
enabled_backends = array, thick, thin
{default}
[database]
timeout = 60
[trace]
max_file_mb = 1
max_files = 100
[policy:tight]
base = pack
tenants = blue
[policy:lucky]
weighers = ChanceWeigher, VolumeNumberWeigher:-0.5
tenants = red
[backend_defaults]
volume_driver = simulated
state_file = storage.sqlite
[array]
pool_count = 4
size_gb = 60
filter_function = volume.size + stats.allocated_capacity_gb <= 50
[thick]
store = disk
reserved_percentage = 10
goodness_function = volume.size > 15 ? 80 : 0
[thin]
store = disk
thin_provisioning = true
max_over_subscription_ratio = 1.5
"""
EXPECTED = (errors.NoValidPool, errors.CreateFailed, errors.BackendError, errors.OutcomeUnknown, errors.Conflict)


def write_conf(folder, name, default=""):
    (folder / name).write_text(CONF.format(default=default))
    return folder / name


def work(path, seed, claims_to_make, faults):
    """Mostly claims, which are cheap, among every other kind of work."""
    chance, held, volumes = random.Random(seed), [], []
    with VolumeManager.from_config(path) as manager:
        for _ in range(10 * claims_to_make):
            with suppress(*EXPECTED):
                size_gb, tenant = chance.randint(1, 20), chance.choice(["blue", "red", "green"])
                if chance.random() < 0.08:
                    if faults and chance.random() < 0.3:
                        inject(path.parent, chance)
                    change_volumes(manager, chance, volumes, size_gb, tenant)
                    continue
                claims = manager.claim(
                    size_gb * chance.choice([1] * 99 + [50]), chance.choice([1, 1, 3]), tenant=tenant
                )
                held += claims
                claims_to_make -= len(claims)
            while len(held) > 2:
                manager.release(held.pop(0))
            if claims_to_make <= 0:
                return
    raise AssertionError("too many claims were refused")


def inject(folder, chance):
    backend = SimulatedBackend(folder / "storage.sqlite", chance.choice(["array", "thick", "thin"]))
    call = chance.choice(["create_volume", "create_volume", "extend_volume", "get_capacity_info"])
    backend.fail(call, error=chance.choice(["error", "crash"]), when=chance.choice(["before", "after"]))


def change_volumes(manager, chance, volumes, size_gb, tenant):
    action = chance.choice(["create", "apart", "from claim", "extend", "move"]) if volumes else "create"
    if len(volumes) > 2:
        manager.delete_volume(volumes.pop(0))
    elif action == "extend":
        volumes[-1] = manager.extend_volume(volumes[-1], volumes[-1].size_gb + 2)
    elif action == "move":
        manager.move_volume(volumes[-1])
    elif action == "from claim":
        (claim,) = manager.claim(size_gb)
        volumes.append(manager.create_volume(size_gb, claim=claim))
    elif action == "apart":
        volumes.append(manager.create_volume(size_gb, tenant=volumes[0].tenant, different_pool_from=[volumes[0].id]))
    else:
        volumes.append(manager.create_volume(size_gb, tenant=tenant))


@pytest.mark.slow
def test_ten_thousand_decisions_by_four_processes_with_faults_replay_alike(tmp_path):
    paths = [write_conf(tmp_path, f"{n}.conf", f"shard = {n}/2" if n < 3 else "") for n in (1, 2, 3, 4)]
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as processes:
        list(processes.map(work, paths, range(4), [2500] * 4, [True] * 4))
    folders = [tmp_path / "state" / "trace"]

    result = replay(folders)
    assert result.same == result.decisions >= 10_000
    assert (result.damaged_lines, result.missing_records) == (0, 0)
    assert len(list(folders[0].iterdir())) > 2
    for outcome in set(OUTCOMES) - {"quota"}:
        (found,) = list_decisions(folders, outcome=outcome, limit=1)
        shown = show_decision(folders, found.id)
        assert (shown.outcome, shown.problem, len(shown.verdicts)) == (outcome, None, 6)

    simulation = simulate(folders, config.load(paths[-1]))
    assert (simulation.changed, simulation.skipped, simulation.simulated) == (0, {}, simulation.recorded)


@pytest.mark.slow
def test_a_simulation_keeps_the_same_books_as_the_ledger(tmp_path):
    path = write_conf(tmp_path, "capacity.conf")
    work(path, 7, 400, faults=False)
    with VolumeManager.from_config(path) as manager:
        claimed = {pool.name: pool.claimed_gb for pool in manager.list_pools()}
    folders = [tmp_path / "state" / "trace"]

    same = simulate(folders, config.load(path))
    assert {pool.name: pool.simulated_claimed_gb for pool in same.pools} == claimed

    packed = simulate(folders, config.load(write_conf(tmp_path, "pack.conf", "default_policy = pack")))
    assert packed.changed > 0
    assert all(0 <= pool.simulated_fill <= 100 for pool in packed.pools)
