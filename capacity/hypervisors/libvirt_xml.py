"""Between connection info and libvirt's <disk> elements."""

import os
from xml.etree.ElementTree import Element, SubElement

from capacity.errors import HypervisorError, InvalidRequest
from capacity.hypervisors.base import Info

_PATH_ATTRIBUTES = {"file": "file", "block": "dev"}


def names(element: Element | None, info: Info) -> bool:
    """Whether a <disk> or a <mirror> is on that copy."""
    if element is None or (source := element.find("source")) is None:
        return False
    if info.get("kind") == "rbd":
        return (source.get("protocol"), source.get("name")) == ("rbd", info["name"])
    # A logical volume has several paths, and a file disk may name a device.
    path = source.get("file") or source.get("dev")
    return bool(path and _path_of(info)) and os.path.realpath(str(path)) == os.path.realpath(_path_of(info))


def _path_of(info: Info) -> str:
    return str(info["path"]) if info.get("kind") in _PATH_ATTRIBUTES else ""


def find_disk(domain: Element, info: Info) -> Element | None:
    found = [disk for disk in domain.iterfind("devices/disk") if names(disk, info)]
    if len(found) > 1:
        raise HypervisorError(f"{domain.findtext('name')} has the volume as {len(found)} disks")
    return found[0] if found else None


def require_no_overlay(domain: Element, info: Info) -> None:
    for disk in domain.iterfind("devices/disk"):
        if any(names(backing, info) for backing in disk.iter("backingStore")):
            raise InvalidRequest(f"its disk {device(disk)} is an overlay on the volume; commit that overlay first")


def device(disk: Element) -> str:
    return attribute(disk, "target", "dev")


def attribute(element: Element, path: str, name: str) -> str:
    child = element.find(path)
    return "" if child is None else child.get(name, "")


def require_plain(disk: Element) -> None:
    """A mirror and a resize go by what the guest sees, which must be the volume's own bytes, from its start."""
    if (kind := attribute(disk, "driver", "type")) != "raw":
        raise InvalidRequest(f"its disk {device(disk)} is read as {kind}, and only a raw one is mirrored or resized")
    if disk.find(".//encryption") is not None or attribute(disk, "source/slices/slice", "offset") not in ("", "0"):
        raise InvalidRequest(f"its disk {device(disk)} is encrypted or is a part of the volume, so it is left alone")


def point_at(disk: Element, info: Info, slice_bytes: int | None = None) -> Element:
    """Give a <disk> this copy as its source."""
    labels, policy = disk.findall("source/seclabel"), attribute(disk, "source", "startupPolicy")
    for old in (*disk.findall("source"), *disk.findall("auth"), *disk.findall("backingStore")):
        disk.remove(old)
    kind, source = info.get("kind"), SubElement(disk, "source")
    if info.get("format") != "raw" or kind not in (*_PATH_ATTRIBUTES, "rbd"):
        raise InvalidRequest(f"libvirt is given only raw file, block and rbd volumes, not {info.get('format')} {kind}")
    if kind == "rbd":
        disk.set("type", "network")
        source.attrib.update(protocol="rbd", name=info["name"])
        for host in info["hosts"]:
            SubElement(source, "host", name=host["name"], port=str(host["port"]))
        if info.get("secret_uuid"):
            auth = SubElement(source, "auth", username=info.get("auth_username") or "admin")
            SubElement(auth, "secret", type="ceph", uuid=info["secret_uuid"])
    else:
        disk.set("type", str(kind))
        source.set(_PATH_ATTRIBUTES[str(kind)], info["path"])
        source.extend(labels)
        source.attrib.update({"startupPolicy": policy} if policy and kind == "file" else {})
    if slice_bytes:
        SubElement(SubElement(source, "slices"), "slice", type="storage", offset="0", size=str(slice_bytes))
    return disk
