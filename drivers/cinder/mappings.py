"""Connects hosts. The records know of a mapping before it exists, since an export goes only with the last one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from capacity.drivers.cinder.session import Session
from capacity.errors import InvalidRequest
from capacity.model import BackendVolume

#: The keys of os-brick's connector by which an array knows a host.
_INITIATORS = ("initiator", "nqn", "wwpns")


def connect(session: Session, volume: BackendVolume, connector: Mapping[str, Any]) -> dict[str, Any]:
    before, _ = session.require(volume)
    connectors = [*(each for each in before.connectors if each != connector), dict(connector)]
    record = replace(before, connectors=connectors, leaving=None if before.leaving == connector else before.leaving)
    session.records.put(record)
    try:
        session.change("export", record, connector=dict(connector))
    except InvalidRequest:
        session.records.put(before)
        raise
    # If the next step fails, the export is removed by what the driver has just noted.
    session.records.put(record)
    try:
        info = session.change("connect", record, connector=dict(connector))["info"]
    except InvalidRequest:
        # No disconnect could use this connector either.
        if not before.connectors and not before.restored:
            session.change("unexport", record)
        session.records.put(replace(record, connectors=before.connectors))
        raise
    session.records.put(record)
    kind, data = info["driver_volume_type"], info["data"]
    return {"kind": kind, "format": data.get("format") or "raw", "driver_volume_type": kind, "data": data}


def disconnect(session: Session, volume: BackendVolume, connector: Mapping[str, Any]) -> None:
    record = session.find(volume)
    if record is None or not (connector in record.connectors or record.restored):
        return
    others = [each for each in record.connectors if each != connector]
    # Two holders on one host may differ in a mount point, and yet share their mapping.
    if not any(_same_host(connector, each) for each in others):
        session.records.put(replace(record, leaving=dict(connector)))
        session.change("disconnect", record, connector=dict(connector))
        if not others and not record.restored:
            session.change("unexport", record)
    session.records.put(replace(record, connectors=others, leaving=None))


def _same_host(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    keys = [key for key in _INITIATORS if one.get(key) and other.get(key)] or ["host"]
    return any(one.get(key) and one[key] == other.get(key) for key in keys)


def of_rbd_image(session: Session, volume: BackendVolume) -> dict[str, Any]:
    """In the form of our own RBD driver, and without the keyring that Cinder's may add. Asking maps nothing."""
    record, _ = session.require(volume)
    data = session.call("connect", item=session.item(record), connector={}, host_data=[])["info"]["data"]
    pool, _, image = data["name"].partition("/")
    hosts = zip(data["hosts"], data["ports"], strict=True)
    return {
        "kind": "rbd",
        "format": "raw",
        "name": data["name"],
        "pool": pool,
        "image": image,
        "hosts": [{"name": host, "port": int(port)} for host, port in hosts],
        "auth_username": data["auth_username"],
        "secret_uuid": data["secret_uuid"],
    }
