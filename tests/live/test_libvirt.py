"""A real guest under a real libvirtd: no write that it was told is on disk is ever lost."""

import base64
import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from capacity import VolumeManager, errors, hooks
from capacity.hooks import Point
from capacity.units import MIB
from tests.cli.shell import Shell
from tests.live.test_live_moves import STEPS, follow
from tests.support.drivers import CoarseFiles, section
from tests.support.faults import at
from tests.support.processes import running
from tests.support.site import claimed, let_leases_run_out

pytest_plugins = ["tests.support.libvirtd", "tests.support.ceph"]
pytestmark = [pytest.mark.servers, pytest.mark.slow]
own_worker = pytest.mark.xdist_group("libvirt")

SIZE_GB = 32 / 1024
#: How many steps a live move has, so that a change to the core can't thin them out unseen.
STEP_COUNT = 21


def attached(manager, pool="a", size_gb=SIZE_GB, holder="vm"):
    volume = manager.attach_volume(manager.create_volume(size_gb, "root", pools=pool), holder, exclusive=True)
    return manager.connection_info(volume)


def read(manager):
    return lambda: Path(manager.get_volume("root").location).read_bytes()


def allocated_mb(manager):
    return os.stat(manager.get_volume("root").location).st_blocks * 512 / MIB


@own_worker
def test_a_guest_writes_all_through_a_drain_an_extend_and_a_rebalance(libvirtd, vm_site):
    thin = vm_site.files("b", thin_provisioning=True, total_capacity_gb=0.07)
    manager = vm_site.start(a=vm_site.files("a", total_capacity_gb=1), b=thin)
    with libvirtd.vm("vm", attached(manager)) as vm:
        with open(manager.get_volume("root").location, "r+b") as file:
            os.pwrite(file.fileno(), b"x" * 4 * MIB, 20 * MIB)
        during = []
        results = manager.drain_pool("a", rate_limit_mb=2, progress=lambda *_: during.append(len(vm.acknowledged())))
        assert [each.outcome for each in results] == ["moved"] and during[-1] > during[0]
        assert 4 <= allocated_mb(manager) < 24

        manager.extend_volume("root", 2 * SIZE_GB)
        vm.writes_on()
        assert list(vm.acknowledged().values())[-1] == 64 * MIB

        manager.detach_volume("root", "vm")
        manager.attach_volume("root", vm.domain.UUIDString().upper())
        manager.enable_pool("a")
        assert "Moved 1 of 1" in Shell(vm_site).text(f"--config-file {vm_site.path} rebalance apply")
        assert allocated_mb(manager) >= 64
        vm.writes_on()
        vm.stop()
        assert vm.lost_from(read(manager)) == [] and read(manager)()[20 * MIB : 24 * MIB] == b"x" * 4 * MIB
        assert manager.get_volume("root").location in vm.domain.XMLDesc()
    assert (claimed(manager), manager.audit()) == ({"a": 2 * SIZE_GB, "b": 0}, [])


@pytest.mark.storage
@pytest.mark.xdist_group("ceph")
def test_a_guest_writes_all_through_moves_into_ceph_and_out(libvirtd, vm_site, cluster, scratch):
    user = cluster.add_user("guest", "profile rbd")
    secret = libvirtd.connection.secretDefineXML("<secret><usage type='ceph'><name>guest</name></usage></secret>")
    secret.setValue(base64.b64decode(cluster.run("ceph", "auth", "get-key", "client.guest")))
    options = cluster.options(scratch, rbd_secret_uuid=secret.UUIDString(), **user)
    manager = vm_site.start(a=vm_site.files("a"), ceph={"volume_driver": "rbd", **options})
    with libvirtd.vm("vm", attached(manager)) as vm:
        image = manager.move_volume("root", "ceph").location
        manager.extend_volume("root", 2 * SIZE_GB)
        vm.writes_on()
        assert list(vm.acknowledged().values())[-1] == 64 * MIB
        assert vm.lost_from(lambda: cluster.run("rbd", "export", "--no-progress", image, "-")) == []
        manager.move_volume("root", "a")
        vm.writes_on()
        assert vm.lost_from(read(manager)) == []
    assert (cluster.json("rbd", "list", scratch), manager.audit()) == ([], [])


@own_worker
def test_a_target_that_is_rounded_up_keeps_the_disks_size_until_the_next_start(libvirtd, vm_site):
    coarse = vm_site.files("it's <b> & co") | section(CoarseFiles)
    manager = vm_site.start(a=vm_site.files("a"), b=coarse)
    with libvirtd.vm("vm", attached(manager, size_gb=17 / 1024), writes=False) as vm:
        assert (manager.move_volume("root", "b").size_bytes, vm.domain.blockInfo("vda")[0]) == (20 * MIB, 17 * MIB)
        with pytest.raises(errors.HypervisorError, match="until the VM has been stopped and started"):
            manager.extend_volume("root", SIZE_GB)
        vm.stop()
        vm.start()
        assert vm.domain.blockInfo("vda")[0] == 32 * MIB
        assert manager.move_volume("root", "a").pool == "a"


@own_worker
def test_a_vm_that_cant_be_mirrored_gives_a_clear_error_and_loses_nothing(libvirtd, vm_site):
    manager = vm_site.start(a=vm_site.files("a"), b=vm_site.files("b"))
    info = attached(manager)
    subprocess.run(["qemu-img", "create", "-qf", "qcow2", vm_site.folder / "image", "16M"], check=True)
    with open(info["path"], "r+b") as file:
        file.write(data := (vm_site.folder / "image").read_bytes())

    def refused(error, words):
        with pytest.raises(error, match=words):
            manager.move_volume("root", "b")
        assert (claimed(manager), manager.audit()) == ({"a": SIZE_GB, "b": 0}, []) and read(manager)().startswith(data)

    refused(errors.VmNotRunning, "has no domain of that name or UUID")
    with libvirtd.vm("vm", info, writes=False, driver="type='qcow2'") as vm:
        refused(errors.InvalidRequest, "qcow2")
        vm.stop()
        refused(errors.VmNotRunning, "it is not running")
        vm.define(info)
        vm.start()
        with at(Point.HYPERVISOR_ANSWERED, lambda: vm.domain.blockJobAbort("vda", 0), "start_mirror"):
            refused(errors.HypervisorError, "failed or was cancelled")
        with at(Point.HYPERVISOR_ANSWERED, vm.kill, "start_mirror"):
            refused(errors.VmNotRunning, "stays on a")


@contextlib.contextmanager
def at_step(number, act):
    """However often the mirror is polled, that is one step. Yields a list that has an entry if it got that far."""
    me, passed, reached = threading.current_thread(), [], []

    def observe(point, detail):
        if point in STEPS and threading.current_thread() is me and not reached and passed[-1:] != [detail or None]:
            passed.append(detail)
            if len(passed) > number:
                reached.append(detail)
                act()

    with hooks.observing(observe):
        yield reached


def move_until_killed(path, pool, step):
    with VolumeManager.from_config(path) as manager:
        manager.refresh()
        with at_step(step, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            manager.move_volume("root", pool)


def recover(site, manager, vm):
    """Returns whether `audit` asked."""
    let_leases_run_out(manager)
    repairs, findings = manager.reconcile(), manager.audit()
    if findings:
        assert [each.code for each in findings] == ["undecided_move"] and not vm.domain.isActive()
        assert len(list(site.folder.glob("[ab]/vol-*"))) == 2 and all(claimed(manager).values())
        follow(site, findings[0].remedies[0])
    else:
        assert [each.error for each in repairs if each.error] == []
    volume = manager.get_volume("root")
    if vm.domain.isActive():
        vm.writes_on()
    assert vm.lost_from(read(manager)) == []
    for definition in (vm.domain.XMLDesc(), vm.domain.XMLDesc(site.libvirt.VIR_DOMAIN_XML_INACTIVE)):
        assert volume.location in definition and "<mirror" not in definition
    assert [str(path) for path in site.folder.glob("[ab]/vol-*")] == [volume.location]
    assert (volume.status, sum(claimed(manager).values()), manager.audit()) == ("in-use", SIZE_GB, [])
    return bool(findings)


@own_worker
@pytest.mark.parametrize("victim", ["us", "libvirtd", pytest.param("qemu", marks=pytest.mark.exhaustive)])
def test_a_kill_at_any_step_loses_no_write(libvirtd, vm_site, victim):
    manager, asked = vm_site.start(a=vm_site.files("a"), b=vm_site.files("b", thin_provisioning=True)), 0
    with libvirtd.vm("vm", attached(manager)) as vm:
        for step in range(60):
            if victim == "us":
                with running(move_until_killed, vm_site.path, "b", step) as (process,):
                    process.join(120)
                    reached = process.exitcode == -signal.SIGKILL
                    assert reached or process.exitcode == 0
            else:
                with at_step(step, vm.kill if victim == "qemu" else libvirtd.kill) as reached:
                    with contextlib.suppress(errors.Conflict, errors.BackendError, errors.OutcomeUnknown):
                        manager.move_volume("root", "b")
                assert libvirtd.connection.isAlive()
            asked += recover(vm_site, manager, vm)
            if not reached:
                break
            if not vm.domain.isActive():
                # Or the next run's writes would be found among this one's.
                with open(manager.get_volume("root").location, "r+b") as file:
                    file.write(bytes(16 * MIB))
                vm.start()
            manager.move_volume("root", "a")
    assert step >= STEP_COUNT and bool(asked) == (victim == "qemu")


@own_worker
def test_the_example_vm_manager_runs(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "vm_manager.py"
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "committed" in done.stdout and "aborted" in done.stdout and "audit: []" in done.stdout
