"""Drivers that would lose data or overbook, each with one plausible fault, and the check that catches it."""

import os
import shutil
import uuid
from base64 import b64encode
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pytest
from oslo_config import cfg

from capacity import BaseDriver
from capacity.drivers.file import FileDriver
from capacity.errors import BackendError, VolumeInUse
from capacity.testing import Hooks, SimulatedDriver, make_driver, run_checks
from capacity.testing.conformance import run_check
from capacity.units import GIB
from tests.support.filesystems import mounted
from tests.support.kit import shortcomings, simulated_hooks


def started(cls, **options):
    driver = make_driver(cls, **options)
    driver.setup()
    return driver


def reporting(base, **changes):
    class Misreporting(base):
        @cached_property
        def serial(self):
            return str(uuid.uuid4())

        def get_capacity_info(self):
            def changed(info):
                return replace(info, **{field: change(self, info) for field, change in changes.items()})

            report = super().get_capacity_info()
            return {key: changed(each) for key, each in report.items()} if isinstance(report, dict) else changed(report)

    return Misreporting


def connecting(change):
    class Misleading(FileDriver):
        options = [*FileDriver.options, cfg.StrOpt("san_login", default="open sesame", secret=True)]

        def connection_info(self, volume):
            info = super().connection_info(volume)
            return {**info, **change(self, info)}

    return Misleading


def deleting(delete):
    class Careless(FileDriver):
        def delete_volume(self, volume):
            try:
                super().delete_volume(volume)
            except VolumeInUse:
                delete(Path(self.conf.path, volume.backend_name))

    return Careless


def forgiving(method, answer):
    def call(self, *args):
        try:
            return getattr(FileDriver, method)(self, *args)
        except BackendError:
            return answer

    return type("Forgiving", (FileDriver,), {method: call})


def fail(error):
    raise error


def empty_then_refuse(path):
    os.truncate(path, 0)
    raise VolumeInUse(path.name)


class NeverInUse(FileDriver):
    def is_in_use(self, volume):
        return False


class ExtendsByCopying(FileDriver):
    def extend_volume(self, volume):
        os.replace(shutil.copy2(volume.location, volume.location + ".new"), volume.location)
        super().extend_volume(volume)


class FenceOnPaper(FileDriver):
    @contextmanager
    def fence_volume(self, volume):
        yield lambda: True


class FenceLooksOnce(FileDriver):
    @contextmanager
    def fence_volume(self, volume):
        with super().fence_volume(volume):
            pass
        yield lambda: True


class MakesItsFolder(FileDriver):
    def create_volume(self, volume):
        os.makedirs(self.conf.path, exist_ok=True)
        started(FileDriver, path=self.conf.path)
        return super().create_volume(replace(volume, pool_id=None))


class HashesItsPath(FileDriver):
    def get_capacity_info(self):
        return replace(super().get_capacity_info(), store_id=str(hash(self.conf.path)))


def no_names(*_):
    return ()


ON_FILES = {
    "an id for each instance": (
        reporting(FileDriver, pool_id=lambda d, _: None, store_id=lambda d, _: d.serial),
        "identity_never_changes",
        "second instance",
    ),
    "an id from the figures": (
        reporting(FileDriver, store_id=lambda _, info: str(info.provisioned_gb)),
        "identity_never_changes",
        "with a create",
    ),
    "no store": (reporting(FileDriver, store_id=lambda *_: None), "shared_space_is_one_store", "promised twice"),
    "a store for each folder": (
        reporting(FileDriver, store_id=lambda _, info: info.pool_id, store_aliases=no_names),
        "shared_space_is_one_store",
        "moves with",
    ),
    "an id for each process": (HashesItsPath, "identity_survives_a_restart", "in a new process"),
    "a secret in base64": (
        connecting(lambda *_: {"auth": "Basic " + b64encode(b"me:open sesame").decode()}),
        "no_secret_is_handed_out",
        "option san_login",
    ),
    "a secret in camel case": (
        connecting(lambda *_: {"chapSecret": "sesame"}),
        "no_secret_is_handed_out",
        "chapSecret",
    ),
    "never in use": (NeverInUse, "open_volume_is_in_use", "gave False"),
    "deletes what is open": (deleting(Path.unlink), "open_volume_is_not_deleted", "succeeded"),
    "empties what is open": (deleting(empty_then_refuse), "open_volume_is_not_deleted", "lost its data"),
    "the wrong error": (deleting(lambda _: fail(BackendError("busy"))), "open_volume_is_not_deleted", "VolumeInUse"),
    "extends by copying": (ExtendsByCopying, "open_volume_survives_other_calls", "another file"),
    "fences what is open": (FenceOnPaper, "open_volume_is_not_fenced", "succeeded"),
    "a fence that looks once": (FenceLooksOnce, "fence_stops_or_notices_a_writer", "would lose that write"),
    "a path to nowhere": (
        connecting(lambda _, info: {"path": info["path"] + ".img"}),
        "connection_info_leads_to_the_volume",
        "leads nowhere",
    ),
    "a relative path": (
        connecting(lambda _, info: {"path": Path(info["path"]).name}),
        "connection_info_leads_to_the_volume",
        "absolute",
    ),
    "the wrong kind": (connecting(lambda *_: {"kind": "block"}), "connection_info_leads_to_the_volume", "no block"),
    "the wrong format": (connecting(lambda *_: {"format": "qcow2"}), "connection_info_leads_to_the_volume", "is raw"),
    "a secret option": (
        connecting(lambda d, _: {"auth": [f"as {d.conf.san_login}"]}),
        "no_secret_is_handed_out",
        "option san_login",
    ),
    "a fetched secret": (
        connecting(lambda *_: {"auth": {"chap_password": "sesame"}}),
        "no_secret_is_handed_out",
        "chap_password",
    ),
    "a key": (connecting(lambda *_: {"luks_key": "sesame"}), "no_secret_is_handed_out", "luks_key"),
    "a secret in a URL": (connecting(lambda *_: {"url": "iscsi://me:sesame@san/1"}), "no_secret_is_handed_out", "URL"),
    "deleted, as it is not there": (
        forgiving("delete_volume", None),
        "no_call_succeeds_without_the_storage",
        "delete_volume succeeded",
    ),
    "an empty list for none": (
        forgiving("list_volumes", []),
        "no_call_succeeds_without_the_storage",
        "list_volumes succeeded",
    ),
    "idle, as it is not there": (
        forgiving("is_in_use", False),
        "no_call_succeeds_without_the_storage",
        "is_in_use succeeded",
    ),
    "makes a missing folder": (MakesItsFolder, "no_call_succeeds_without_the_storage", "create_volume succeeded"),
}


@pytest.fixture
def folder(tmp_path):
    """On a filesystem that no other test writes to."""
    with mounted("tmpfs", 900, tmp_path) as disk:
        (disk / "pool").mkdir()
        yield disk / "pool"


@pytest.mark.storage
@pytest.mark.parametrize(("cls", "check", "words"), ON_FILES.values(), ids=ON_FILES)
def test_a_dangerous_driver_of_files_is_caught_without_hooks(folder, cls, check, words):
    result = run_check(started(cls, path=folder), check, "")
    assert (result.status, words in result.message) == ("failed", True), result
    assert "sesame" not in result.message
    assert (os.listdir(folder), os.listdir(folder.parent)) == ([".capacity-pool"], ["pool"])


@pytest.mark.storage
def test_an_id_that_every_pool_has_is_caught_without_hooks(folder):
    class OneId(reporting(FileDriver, pool_id=lambda *_: "files")):
        def _marked(self, volume):
            return super()._marked(volume and replace(volume, pool_id=None))

    assert "has the same pool_id" in run_check(started(OneId, path=folder), "pools_have_ids_of_their_own", "").message


def test_decimal_gb_are_caught_on_a_disk_too_large_for_a_small_write_to_show(tmp_path):
    cls = reporting(FileDriver, available_gb=lambda _, info: info.available_gb * GIB / 10**9)
    result = run_check(started(cls, path=tmp_path, thin_provisioning=True), "thin_available_is_in_binary_gb", "")
    assert "more than the filesystem has free" in result.message


@pytest.mark.storage
def test_someone_elses_file_that_a_driver_leads_to_is_never_written(folder):
    theirs = folder.parent / "theirs"
    theirs.write_bytes(data := b"precious" * (1 << 20))
    results = run_checks(started(connecting(lambda _, info: {"path": str(theirs), "name": info["path"]}), path=folder))
    assert "is not this volume" in shortcomings(results)["connection_info_leads_to_the_volume"]
    assert theirs.read_bytes() == data


@pytest.mark.storage
def test_a_driver_with_another_way_to_its_storage_is_never_set_up_on_another_folder(folder):
    paths = set()

    class Mounting(FileDriver):
        options = [*FileDriver.options, cfg.StrOpt("share")]

        def setup(self):
            paths.add(self.conf.path)
            super().setup()

    results = run_checks(started(Mounting, path=folder, share="filer"))
    assert paths == {str(folder)}
    assert "`cut_off`" in shortcomings(results)["no_call_succeeds_without_the_storage"]


@pytest.mark.storage
@pytest.mark.parametrize("thousands", [1, 2, 3])
def test_each_way_to_mix_thousands_into_the_free_space_is_caught(folder, thousands):
    cls = reporting(FileDriver, available_gb=lambda _, info: info.available_gb * 1.024**thousands)
    result = run_check(started(cls, path=folder, thin_provisioning=True), "thin_available_is_in_binary_gb", "")
    assert result.status == "failed"


def test_names_that_only_look_like_secrets_pass(tmp_path):
    harmless = {"pool_key": "gold", "url": "ssh://svc%40corp@array/x", "secret_uuid": str(uuid.uuid4())}
    driver = started(connecting(lambda *_: harmless), path=tmp_path)
    assert run_check(driver, "no_secret_is_handed_out", "").status == "passed"


class ListsEveryPool(SimulatedDriver):
    def list_volumes(self, pool):
        return [replace(each, pool=pool) for each in self.backend.volumes()]


class Unpinned(SimulatedDriver):
    def create_volume(self, volume):
        return super().create_volume(replace(volume, pool_id=None))

    def delete_volume(self, volume):
        super().delete_volume(replace(volume, pool_id=None))

    open_volume, connection_info = BaseDriver.open_volume, BaseDriver.connection_info


class Optimist(SimulatedDriver):
    def delete_volume(self, volume):
        with suppress(BackendError, VolumeInUse):
            super().delete_volume(volume)


class Blind(SimulatedDriver):
    @contextmanager
    def fence_volume(self, volume):
        yield lambda: True


ELSEWHERE = {
    "one id for two pools": (
        reporting(Unpinned, pool_id=lambda *_: "array"),
        "pools_have_ids_of_their_own",
        "pool 'b'",
    ),
    "no store for two pools": (
        reporting(SimulatedDriver, store_id=lambda *_: None),
        "shared_space_is_one_store",
        "pool 'b'",
    ),
    "lists every pool": (ListsEveryPool, "listing_keeps_to_its_pool", "pool 'b'"),
    "passes over what is open": (Optimist, "open_volume_is_not_deleted", "succeeded"),
    "passes over an outage": (Optimist, "no_call_succeeds_without_the_storage", "delete_volume succeeded"),
    "a blind fence": (Blind, "fence_stops_or_notices_a_writer", "stayed true"),
}


@pytest.mark.parametrize("thin", [False, True], ids=["thick", "thin"])
@pytest.mark.parametrize(("cls", "check", "words"), ELSEWHERE.values(), ids=ELSEWHERE)
def test_a_dangerous_driver_of_other_storage_is_caught_with_hooks(tmp_path, cls, check, words, thin):
    driver = started(cls, state_path=tmp_path, pools=["a", "b"], store="disk", thin_provisioning=thin)
    result = run_check(driver, check, "a", simulated_hooks(driver))
    assert (result.status, words in result.message) == ("failed", True), result
    assert driver.backend.volumes() == []
    driver.close()


def test_a_write_that_does_not_arrive_shows_connection_info_that_leads_elsewhere(tmp_path):
    driver = started(SimulatedDriver, state_path=tmp_path)
    result = run_check(driver, "connection_info_leads_to_the_volume", "", Hooks(write=lambda *_: None))
    assert "did not reach the volume" in result.message
    driver.close()


def test_what_could_not_be_checked_is_told_from_what_does_not_apply(tmp_path):
    driver = started(SimulatedDriver, state_path=tmp_path)
    results = {each.name: each for each in run_checks(driver)}
    driver.close()
    assert (
        results["thin_volumes_take_what_is_written"].status,
        results["thin_volumes_take_what_is_written"].unchecked,
    ) == ("skipped", False)
    for check, hook in [
        ("open_volume_is_not_deleted", "hold_open"),
        ("fence_stops_or_notices_a_writer", "write"),
        ("no_call_succeeds_without_the_storage", "cut_off"),
        ("shared_space_is_one_store", "neighbours"),
    ]:
        assert results[check].unchecked
        assert f"`{hook}`" in results[check].message


@pytest.mark.parametrize("wrap", [str, Path, lambda path: {"path": path}], ids=["text", "path", "mapping"])
def test_an_outage_is_tried_whatever_the_location_and_the_file_mode(tmp_path, wrap):
    class Wrapping(FileDriver):
        def create_volume(self, volume):
            return wrap(super().create_volume(volume))

    driver = started(Wrapping, path=tmp_path, volume_mode="0660")
    assert run_check(driver, "no_call_succeeds_without_the_storage", "").status == "passed"
