"""LVM's commands, bound to one pool, and run with every setting that the driver relies on pinned."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from capacity.drivers.command import CommandFailed, Runner
from capacity.drivers.lvm.report import REPORT_ARGS, Extents, Group, LogicalVolume, Pool, lvm_tags
from capacity.errors import AccessDenied, BackendError, ConfigError, InvalidRequest, VolumeInUse
from capacity.model import BackendVolume

NAME = r"[A-Za-z0-9+_.][A-Za-z0-9+_.-]{0,126}"

#: etc/capacity-lvm-helper has a copy. Filters, locking, activation lists and backups stay the site's.
#: Past the autoextend threshold LVM would make no more thin volumes; dmeventd still goes by the site's own.
PINNED = (
    "global{test=0 wait_for_locks=1} activation{thin_pool_autoextend_threshold=100}"
    ' log{prefix="" command_names=0 verbose=0 silent=0 report_command_log=0}'
    ' report{output_format="basic" prefixes=0 buffered=1 columns_as_rows=0 compact_output=0 compact_output_cols=""'
    ' list_item_separator="," mark_hidden_devices=0}'
)
_UNSET = ("LVM_OUT_FD", "LVM_ERR_FD", "LVM_REPORT_FD", "LVM_COMMAND_PROFILE", "LVM_VG_NAME", "LVM_RUN_BY_DMEVENTD")
_SITE_SETTINGS = (
    *("global/activation", "global/metadata_read_only"),
    *("backup/archive", "backup/archive_dir", "backup/backup", "backup/backup_dir"),
)
_PACKAGES = {"lvm": "lvm2", "dmsetup": "dmsetup", "chown": "coreutils"}
#: The site's log level applies until LVM has read --config, and again once the command is done.
_DEBUG_LINE = re.compile(r"\w\.c:\d+")
_IN_USE = re.compile(r"olume \S+ (in use|contains a filesystem in use|is used by another device)|locked by other host")


class Client:
    def __init__(self, section: str, conf: Any) -> None:
        self._section, self._conf = section, conf

    @cached_property
    def runner(self) -> Runner:
        conf, env = self._conf, {}
        if os.geteuid() != 0 and not conf.root_helper:
            # LVM itself would only say that it finds no volume group.
            raise AccessDenied(f"LVM needs root: run as root, or set root_helper in [{self._section}]")
        if conf.lvm_conf_file:
            file = Path(conf.lvm_conf_file)
            # LVM takes only a folder, and without the file it would look at every disk.
            if file.name != "lvm.conf" or not os.path.isfile(file):
                raise ConfigError(f"[{self._section}] lvm_conf_file: {file} must exist and be named lvm.conf")
            env["LVM_SYSTEM_DIR"] = str(file.parent)
        return replace(Runner.from_conf(conf, _PACKAGES, env), unset=_UNSET, noise=_DEBUG_LINE)

    def run(self, *args: str, runner: Runner | None = None) -> str:
        try:
            return (runner or self.runner).run("lvm", *args, unshown=("--config", PINNED))
        except CommandFailed as error:
            if _IN_USE.search(error.stderr):
                raise VolumeInUse(error.detail) from error
            raise

    @cached_property
    def _site(self) -> dict[str, str]:
        lines = self.run("lvmconfig", "--typeconfig", "full", *_SITE_SETTINGS).splitlines()
        return {key: value.strip('"') for key, _, value in (line.strip().partition("=") for line in lines)}

    @property
    def activates(self) -> bool:
        return self._site["activation"] != "0"

    def require_changeable(self) -> None:
        """Raise if LVM would report, but refuse every change."""
        if self._site["metadata_read_only"] != "0":
            raise BackendError("lvm.conf has metadata_read_only = 1, so LVM changes nothing")
        for kind in ("archive", "backup"):
            folder = Path(self._site[f"{kind}_dir"]).absolute()
            existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
            if self._site[kind] != "0" and os.statvfs(existing).f_flag & os.ST_RDONLY:
                raise AccessDenied(
                    f"LVM must write to {folder} at each change, and it is read-only here; "
                    f"under systemd, add ReadWritePaths={folder.parent}"
                )

    def read(self, volume: BackendVolume | None = None, runner: Runner | None = None) -> Pool:
        if volume and not re.fullmatch(NAME, volume.backend_name):
            raise InvalidRequest(f"{volume.backend_name!r} is not the name of a logical volume")
        name = self._conf.volume_group
        try:
            group = Group(name, self.run(*REPORT_ARGS, name, runner=runner))
        except CommandFailed as error:
            if f'"{name}" not found' in error.stderr:
                raise BackendError(f"LVM finds no volume group {name}; `vgs` lists those that it sees") from error
            raise
        pool = Pool(group, self._thin_pool(group))
        if volume and volume.pool_id not in (None, pool.id):
            raise BackendError(f"{pool.label} is pool {pool.id}, not {volume.pool_id}")
        return pool

    def _thin_pool(self, group: Group) -> str | None:
        conf = self._conf
        if conf.lvm_type == "default":
            return None
        pools = group.thin_pools()
        named: str = conf.lvm_thin_pool or f"{group.name}-pool"
        if named in pools:
            return named
        if not (conf.lvm_type == "thin" or conf.lvm_thin_pool or conf.thin_provisioning):
            return None
        if len(pools) == 1 and not conf.lvm_thin_pool:
            return pools[0]
        remedy = (
            f"set lvm_thin_pool to one of {', '.join(pools)}"
            if pools
            else f"make it with `lvcreate --thin --extents 95%FREE {group.name}/{named}`"
        )
        raise BackendError(f"volume group {group.name} has no thin pool {named}: {remedy}")

    def create(
        self,
        pool: Pool,
        name: str,
        volume: BackendVolume,
        size_bytes: int,
        stripes: int = 1,
        on: Iterable[Extents] = (),
    ) -> None:
        """The volume and its tags appear in one step."""
        pool.require_room()
        tags = _tag_args("--addtag", lvm_tags(volume.tags))
        size = pool.size_arg(size_bytes)
        thick = ["--size", size, "--stripes", str(stripes), pool.label, *(each.argument for each in on)]
        where = ["--virtualsize", size, "--thinpool", pool.label] if pool.thin else thick
        self.run("lvcreate", "--yes", "--name", name, *tags, *where)

    def snapshot(self, pool: Pool, source: LogicalVolume, name: str, tags: Mapping[str, str], writable: bool) -> None:
        """Of a thin volume. A writable one is a volume like any other, and either can outlive its source."""
        pool.require_room()
        how = ("--permission", "rw" if writable else "r", "--setactivationskip", "n" if writable else "y")
        tagging = _tag_args("--addtag", lvm_tags(tags))
        self.run("lvcreate", "--yes", "--name", name, *tagging, "--snapshot", *how, self.spec(source.name))

    def retag(self, lv: LogicalVolume, tags: Mapping[str, str]) -> None:
        wanted = lvm_tags(tags)
        changes = *_tag_args("--deltag", lv.own_lvm_tags - wanted), *_tag_args("--addtag", wanted)
        self.run("lvchange", *changes, self.spec(lv.name))

    def remove(self, name: str) -> None:
        self.run("lvremove", "--yes", self.spec(name))

    def activate(self, name: str, runner: Runner | None = None) -> None:
        self.run("lvchange", "--activate", "y", "--ignoreactivationskip", self.spec(name), runner=runner)

    def device(self, lv: LogicalVolume) -> str:
        """Its path, which leads to a device unless activation is off."""
        if not lv.active and self.activates:
            self.activate(lv.name)
        return self.path(lv.name)

    def spec(self, name: str) -> str:
        return f"{self._conf.volume_group}/{name}"

    def path(self, name: str) -> str:
        return f"/dev/{self.spec(name)}"


def _tag_args(option: str, tags: set[str]) -> list[str]:
    return [word for tag in sorted(tags) for word in (option, tag)]
