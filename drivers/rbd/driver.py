"""The RBD driver's calls."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import IO, Any, Literal

import tenacity
from oslo_config import cfg

from capacity.drivers.base import BaseDriver, PathOpt
from capacity.drivers.command import COMMAND_OPTIONS, CommandFailed, Runner, paced
from capacity.drivers.rbd import creation, images, listing, removal, report, reverting, snapshots, stream, users
from capacity.drivers.rbd.client import NAME, NOISE, Client
from capacity.drivers.rbd.images import CREATING
from capacity.errors import (
    AccessDenied,
    BackendError,
    ConfigError,
    InvalidRequest,
    OutcomeUnknown,
    VolumeInUse,
)
from capacity.model import BackendVolume, CapacityInfo

_PACKAGES = dict.fromkeys(("rbd", "ceph", "rados"), "ceph-common")
#: A site's debug log must not mix with the output, or with the errors that we read.
_QUIET = ("--log-to-file=false", "--log-to-stderr=false", "--err-to-stderr=true")

#: For a moment, a concurrent duplicate call shows as a watcher, or leaves the image half made or half removed.
_retry_on_race = tenacity.retry(
    retry=tenacity.retry_if_exception_type((CommandFailed, VolumeInUse)),
    stop=tenacity.stop_after_attempt(6),
    wait=tenacity.wait_random_exponential(multiplier=0.1, max=1),
    reraise=True,
)


class RbdDriver(BaseDriver):
    """RBD images in a Ceph pool, or in one of its namespaces."""

    options = [
        cfg.StrOpt("rbd_pool", default="rbd", regex=f"^{NAME}$", help="The replicated pool. It must exist."),
        cfg.StrOpt("rbd_namespace", regex=f"^{NAME}$", help="A namespace of that pool. It must exist."),
        cfg.StrOpt("rbd_user", help="The cephx user, without `client.`. By default Ceph's own: admin."),
        PathOpt("rbd_ceph_conf", help="The cluster's ceph.conf. By default Ceph looks in its usual places."),
        PathOpt("rbd_keyring_conf", help="The user's keyring. By default the one that ceph.conf leads to."),
        cfg.StrOpt("rbd_cluster_name", help="The cluster's name, where it is not `ceph`."),
        cfg.StrOpt("rbd_secret_uuid", help="The libvirt secret that holds the user's key, for connection info."),
        cfg.FloatOpt(
            "rbd_stats_lag",
            default=15,
            min=0,
            max=600,
            help="Seconds by which Ceph's figures may trail. Raise it with mgr_stats_period.",
        ),
        cfg.IntOpt(
            "rbd_max_clone_depth",
            default=5,
            min=0,
            max=16,
            help="The most parents that a clone may have. One that would have more is made as a full copy.",
        ),
        *COMMAND_OPTIONS,
    ]

    def check(self) -> None:
        self._client.runner.check()
        report.require_replicated(self._verify())
        self._client.within(self.conf.report_timeout).rbd("list")

    def setup(self) -> None:
        client = self._client.within(self.conf.report_timeout)
        if self.first_contact and not report.is_full(self._verify()):
            # Fails if the namespace is missing, which `rados` would not notice.
            client.rbd("list")
            # Every removal passes through this object, and a pool at its quota could no longer make it.
            client.set_flag("rbd_trash")
            if client.namespace:
                client.set_flag(report.BACKEND_FLAG)

    def get_capacity_info(self) -> CapacityInfo:
        return report.measure(self._client.within(self.conf.report_timeout), self.conf.rbd_stats_lag)

    def create_volume(self, volume: BackendVolume) -> str:
        self._create(volume)
        return self._client.spec(volume.backend_name)

    def clone_volume(self, volume: BackendVolume, source: BackendVolume) -> str:
        self._create(volume, source)
        if not source.is_snapshot:
            snapshots.drop(self._client, source.backend_name, snapshots.FOR_CLONE + volume.backend_name)
        return self._client.spec(volume.backend_name)

    def _create(self, volume: BackendVolume, source: BackendVolume | None = None) -> None:
        pool = self._verify(volume)
        _retry_on_race(creation.create)(self._client, pool, volume, source, self.conf.rbd_max_clone_depth)

    def snapshot_volume(self, snapshot: BackendVolume, volume: BackendVolume) -> str:
        report.require_room(self._verify(volume))
        image = images.own(self._client, volume)
        if elsewhere := images.data_elsewhere(self._client, image):
            raise BackendError(elsewhere)
        if not (image.info["snapshot_count"] and snapshots.on_image(self._client, image, snapshot.backend_name)):
            snapshots.tag(self._client, image, snapshot.backend_name, snapshot.tags)
            snapshots.take(self._client, image, snapshots.PREFIX + snapshot.backend_name)
        return snapshots.location(self._client, snapshot)

    def revert_volume(self, volume: BackendVolume, source: BackendVolume) -> bool:
        return reverting.revert(self._client, self._verify(volume), volume, source)

    def extend_volume(self, volume: BackendVolume) -> None:
        pool = self._verify(volume)
        creation.grow(self._client, pool, images.own(self._client, volume), volume.size_bytes)

    def delete_volume(self, volume: BackendVolume) -> bool:
        full = report.is_full(self._verify(volume))
        if volume.is_snapshot:
            return _retry_on_race(snapshots.remove)(self._client, volume, full)
        try:
            kept = _retry_on_race(removal.remove)(self._client, volume, full)
        except CommandFailed as error:
            if "still has watchers" not in error.stderr:
                raise
            spec = self._client.spec(volume.backend_name)
            if images.find(self._client, volume.backend_name):
                raise VolumeInUse(f"{spec} is open") from error
            raise OutcomeUnknown(f"{spec} is being removed by another process, or by one that just died") from error
        self._client.clear_flag(CREATING + volume.backend_name)
        return kept

    def list_volumes(self, pool: str) -> list[BackendVolume]:
        self._verify()
        return listing.everything(self._client, pool)

    def find_volume(self, pool: str, name: str) -> BackendVolume | None:
        self._verify()
        return listing.find(self._client, pool, name)

    def measure_volumes(self, pool: str, name: str | None) -> dict[str, int]:
        """An image's snapshots count with it, since Ceph gives each only what changed since the one before."""
        self._verify()
        used: Counter[str] = Counter()
        for row in self._client.rbd_json_all_images("du", *([f"--image={name}"] if name else []))["images"]:
            used[row["name"]] += row["used_size"]
        return dict(used)

    def adopt_volume(self, volume: BackendVolume) -> str:
        report.require_room(self._verify(volume))
        if volume.is_snapshot:
            snapshots.tag(
                self._client, snapshots.existing(self._client, volume).image, volume.backend_name, volume.tags
            )
            return snapshots.location(self._client, volume)
        image = images.existing(self._client, volume.backend_name)
        # An image that is already one of our volumes is let through, so that its tags can be replaced.
        elsewhere = images.data_elsewhere(self._client, image)
        if elsewhere and images.read_tags(self._client, image.id) is None:
            raise InvalidRequest(elsewhere)
        images.write_tags(self._client, image, volume.tags)
        return self._client.spec(volume.backend_name)

    def is_in_use(self, volume: BackendVolume) -> bool:
        self._verify(volume)
        if volume.is_snapshot:
            snapshots.existing(self._client, volume)
            return False
        image = images.existing(self._client, volume.backend_name)
        return users.use(self._client, image) is not None

    @contextmanager
    def open_volume(self, volume: BackendVolume, mode: Literal["rb", "wb"]) -> Iterator[IO[bytes]]:
        self._verify(volume)
        snapshot = snapshots.own(self._client, volume) if volume.is_snapshot else None
        image = snapshot.image if snapshot else images.own(self._client, volume)
        if snapshot and mode == "wb":
            raise InvalidRequest("a snapshot can't be written")
        client = self._client
        with stream.reading(client, image, snapshot) if mode == "rb" else stream.writing(client, image) as opened:
            yield opened

    @contextmanager
    def fence_volume(self, volume: BackendVolume) -> Iterator[Callable[[], bool]]:
        """A lock would outlive a killed process and block the volume, so writers are noticed, not kept out."""
        pool = self._verify(volume)
        image = images.own(self._client, volume)
        spec = self._client.spec(image.name)
        if "exclusive-lock" not in image.features:
            raise BackendError(
                f"a writer to {spec} could go unnoticed during a copy: run `rbd feature enable {spec} exclusive-lock`"
            )
        users.require_removable(self._client, image)
        users.require_no_lost_writer(self._client, image)
        if report.is_full(pool):
            # Nobody can watch an image here, and nobody can write to one.
            yield paced(lambda: report.is_full(self._verify(volume)))
            return
        # Whoever writes, resizes or takes a snapshot first gets the image's lock, and announces that to every watcher.
        with self._client.start_rbd("watch", f"--image={image.name}") as watch:
            try:
                if not (greeting := watch.read(4096)):
                    watch.finish()
                alone = paced(lambda: len(users.watchers(self._client, image)) == 1)
                if greeting.count(b"\n") != 1 or not alone():
                    raise VolumeInUse(f"{spec} is open")
                # If it loses its watch, it says so and runs on.
                yield lambda: alone() and watch.is_silent() and "received error" not in watch.stderr_text()
            finally:
                # If it were killed instead, Ceph would count it as a watcher for half a minute.
                watch.stop(wait_s=self.conf.report_timeout)

    def connection_info(self, volume: BackendVolume) -> Mapping[str, Any]:
        self._verify(volume)
        image = images.own(self._client, volume)
        monitors = self._client.ceph("mon", "dump")
        addresses = (mon["public_addrs"]["addrvec"][-1]["addr"].rpartition(":") for mon in monitors["mons"])
        return {
            "kind": "rbd",
            "format": "raw",
            "name": self._client.spec(image.name),
            "pool": self._client.pool,
            "namespace": self._client.namespace,
            "image": image.name,
            "fsid": monitors["fsid"],
            "hosts": [{"name": host.strip("[]"), "port": int(port)} for host, _, port in addresses],
            "auth_username": self._user,
            "secret_uuid": self.conf.rbd_secret_uuid,
        }

    @property
    def _user(self) -> str | None:
        return (self.conf.rbd_user or "").removeprefix("client.") or None

    @cached_property
    def _client(self) -> Client:
        for option in ("rbd_ceph_conf", "rbd_keyring_conf"):
            # Ceph would go on without the file, and might find another cluster or user.
            if (path := getattr(self.conf, option)) and not self.conf.root_helper:
                self._require_readable(option, path)
        given = {
            "conf": self.conf.rbd_ceph_conf,
            "keyring": self.conf.rbd_keyring_conf,
            "cluster": self.conf.rbd_cluster_name,
            "id": self._user,
        }
        access = (*(f"--{key}={value}" for key, value in given.items() if value), *_QUIET)
        runner = replace(Runner.from_conf(self.conf, _PACKAGES), noise=NOISE)
        return Client(runner, access, self.conf.rbd_pool, self.conf.rbd_namespace or "")

    def _require_readable(self, option: str, path: str) -> None:
        try:
            open(path, "rb").close()
        except PermissionError as error:
            raise AccessDenied(f"user {os.geteuid()} needs read access to {path}") from error
        except OSError as error:
            raise ConfigError(f"[{self.name}] {option}: {path}: {error.strerror}") from error

    def _verify(self, volume: BackendVolume | None = None) -> Any:
        """Ceph's record of the pool, after checking that it is the volume's pool and that the cluster is running."""
        if volume and not re.fullmatch(NAME, volume.backend_name):
            raise InvalidRequest(f"{volume.backend_name!r} is not the name of an image")
        osd_map = self._client.within(self.conf.report_timeout).ceph("osd", "dump")
        found = self._client.pool_id(osd_map)
        if volume and volume.pool_id not in (None, found):
            raise BackendError(f"{self._client.spec()} is pool {found}, not {volume.pool_id}")
        report.require_running(osd_map)
        return self._client.find_pool(osd_map)
