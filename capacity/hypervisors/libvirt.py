"""QEMU domains under libvirt. A holder is a domain's name or UUID."""

import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from oslo_config import cfg

from capacity.errors import ConfigError, HypervisorError, InvalidRequest, VmNotRunning
from capacity.hypervisors import libvirt_xml as xml
from capacity.hypervisors.base import BaseHypervisor, Disk, Info, Mirror, Vm

_HOST = "{host}"
# It goes into a URI, and from there into ssh's arguments.
_HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
#: As libvirt gives versions. Later ones punch no holes unless the disk has discard='unmap'.
_LAST_QEMU_THAT_ALWAYS_KEEPS_HOLES = 7_999_999
_LONGEST_JOB_END_S = 60


class LibvirtHypervisor(BaseHypervisor):
    options = [
        cfg.StrOpt(
            "connection_uri",
            default="qemu:///system",
            help="Where libvirtd is. {host} stands for the attachment's host, as in qemu+ssh://{host}/system.",
        )
    ]

    def check(self) -> None:
        _library()
        if not re.match(r"[a-z][a-z0-9+]*://", uri := self.conf.connection_uri) or "{" in uri.replace(_HOST, ""):
            raise ConfigError("connection_uri is not a URI like qemu:///system or qemu+ssh://{host}/system")

    @contextmanager
    def vm(self, holder: str, host: str | None) -> Iterator[Vm]:
        self.check()
        libvirt, uri = _library(), self.conf.connection_uri
        if _HOST in uri and not _HOST_NAME.fullmatch(host or ""):
            fault = f"the host {host!r}, which is no host name" if host else "no host"
            raise HypervisorError(f"connection_uri needs the VM's host, and it was attached with {fault}")
        uri = uri.replace(_HOST, host or "")
        with closing(libvirt.open(uri)) as connection:
            # A lookup that fails would have the library write to stderr.
            domains = connection.listAllDomains()
            found = [each for each in domains if each.UUIDString() == holder.lower()]
            if not (found := found or [each for each in domains if each.name() == holder]):
                raise VmNotRunning(f"{uri} has no domain of that name or UUID")
            yield _Domain(libvirt, found[0])


class _Domain(Vm):
    def __init__(self, libvirt: Any, domain: Any) -> None:
        self._libvirt = libvirt
        self._domain = domain

    def disk(self, info: Info) -> Disk | None:
        with self._while_running():
            if (disk := self._live_disk(info)) is None:
                return None
            old = self._domain.connect().getVersion() <= _LAST_QEMU_THAT_ALWAYS_KEEPS_HOLES
            return Disk(self._size_bytes(disk), old or xml.attribute(disk, "driver", "discard") == "unmap")

    def start_mirror(self, source: Info, target: Info, target_bytes: int, rate_bytes: int | None) -> None:
        libvirt = self._libvirt
        with self._while_running():
            if (disk := self._live_disk(source)) is None:
                raise HypervisorError("it no longer has the disk")
            xml.require_plain(disk)
            if (size_bytes := self._size_bytes(disk)) > target_bytes:
                raise InvalidRequest("its disk is larger than the ledger says; see `capacity audit`")
            # QEMU gives up a mirror between unequal sizes without a word.
            onto = xml.point_at(Element("disk"), target, size_bytes if size_bytes < target_bytes else None)
            SubElement(onto, "driver", type="raw")
            flags = libvirt.VIR_DOMAIN_BLOCK_COPY_REUSE_EXT | libvirt.VIR_DOMAIN_BLOCK_COPY_TRANSIENT_JOB
            # So that it ends however fast the guest writes, and both copies are whole once it is ready.
            flags |= libvirt.VIR_DOMAIN_BLOCK_COPY_SYNCHRONOUS_WRITES
            limit = {libvirt.VIR_DOMAIN_BLOCK_COPY_BANDWIDTH: rate_bytes} if rate_bytes else {}
            self._domain.blockCopy(xml.device(disk), ElementTree.tostring(onto, "unicode"), limit, flags)

    def mirror(self, source: Info, target: Info) -> Mirror | None:
        with self._while_running():
            if (disk := self._mirrored_disk(source, target)) is None:
                return None
            job = self._domain.blockJobInfo(xml.device(disk))
            return Mirror(job["cur"], job["end"], xml.attribute(disk, "mirror", "ready") == "yes") if job else None

    def pivot(self, source: Info, target: Info) -> None:
        self._end_mirror(source, target, self._libvirt.VIR_DOMAIN_BLOCK_JOB_ABORT_PIVOT)

    def cancel_mirror(self, source: Info, target: Info) -> None:
        self._end_mirror(source, target, 0)

    def _end_mirror(self, source: Info, target: Info, flags: int) -> None:
        with self._while_running():
            if (disk := self._mirrored_disk(source, target)) is not None:
                self._domain.blockJobAbort(xml.device(disk), flags)

    def redefine(self, old: Info, new: Info) -> None:
        """libvirt's pivot does this only if the stored disk is spelt as the live one, and leaves the slice in it."""
        if not self._domain.isPersistent():
            return
        flags = self._libvirt.VIR_DOMAIN_XML_INACTIVE | self._libvirt.VIR_DOMAIN_XML_SECURE
        domain = ElementTree.fromstring(self._domain.XMLDesc(flags))
        stale, pivoted = xml.find_disk(domain, old), xml.find_disk(domain, new)
        if stale is None and (pivoted is None or pivoted.find("source/slices") is None):
            return
        xml.point_at(next(disk for disk in (stale, pivoted) if disk is not None), new)
        self._domain.connect().defineXML(ElementTree.tostring(domain, "unicode"))

    def grow(self, info: Info, size_bytes: int) -> None:
        with self._while_running():
            # blockResize would shrink it without asking.
            if (disk := self._live_disk(info)) is None or self._size_bytes(disk) >= size_bytes:
                return
            xml.require_plain(disk)
            if disk.find("readonly") is not None:
                raise HypervisorError(
                    f"its disk {xml.device(disk)} is read-only, and keeps its size until the next start"
                )
            if disk.find("source/slices") is not None:
                raise HypervisorError(
                    f"its disk {xml.device(disk)} has a fixed size, as after a move that rounded the volume up, "
                    "until the VM has been stopped and started"
                )
            self._domain.blockResize(xml.device(disk), size_bytes, self._libvirt.VIR_DOMAIN_BLOCK_RESIZE_BYTES)

    def _size_bytes(self, disk: Element) -> int:
        return int(self._domain.blockInfo(xml.device(disk))[0])

    def _mirrored_disk(self, source: Info, target: Info) -> Element | None:
        disk = self._live_disk(source)
        return disk if disk is not None and xml.names(disk.find("mirror"), target) else None

    def _live_disk(self, info: Info) -> Element | None:
        """Once no pivot or cancel is under way on it."""
        deadline = time.monotonic() + _LONGEST_JOB_END_S
        while time.monotonic() < deadline:
            domain = ElementTree.fromstring(self._domain.XMLDesc())
            # Only a running one has an id. For a stopped one, this is the stored definition.
            if int(domain.get("id", -1)) < 0:
                raise VmNotRunning("it is not running")
            xml.require_no_overlay(domain, info)
            disk = xml.find_disk(domain, info)
            if disk is None or xml.attribute(disk, "mirror", "ready") not in ("pivot", "abort"):
                return disk
            time.sleep(0.05)
        raise HypervisorError(f"a job on its disk has been ending for {_LONGEST_JOB_END_S} s")

    @contextmanager
    def _while_running(self) -> Iterator[None]:
        """A VM that stops in mid-call gives any of several errors."""
        try:
            yield
        except self._libvirt.libvirtError as error:
            if error.get_error_code() == self._libvirt.VIR_ERR_NO_DOMAIN or not self._domain.isActive():
                raise VmNotRunning("it has stopped") from error
            raise


def _library() -> Any:
    try:
        return import_module("libvirt")
    except ImportError:
        raise ConfigError("the libvirt extra is missing: pip install 'volume-capacity[libvirt]'") from None
