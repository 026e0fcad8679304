"""A driver's connection info, as os-brick and Nova read Cinder's."""

from collections.abc import Mapping
from typing import Any

from capacity.api.wire import Json
from capacity.model import Volume


def in_cinders_form(volume: Volume, info: Mapping[str, Any]) -> Json:
    kind, data = _by_kind(info)
    # The read-only flag is taken from `info`: `volume` was read before the attach, and the flag may have changed since.
    common = {"volume_id": volume.id, "access_mode": "ro" if info.get("readonly") else "rw", "encrypted": False}
    return {"driver_volume_type": kind, "data": {**data, **common}}


def _by_kind(info: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    match info:
        case {"driver_volume_type": str(kind), "data": dict(data)}:
            return kind, data
        case {"kind": "file" | "block", "path": path}:
            return "local", {"device_path": path, "format": info.get("format"), "host": info.get("host")}
        case {"kind": "rbd", "name": name, "hosts": list(monitors)}:
            return "rbd", {
                "name": name,
                "hosts": [each["name"] for each in monitors],
                "ports": [str(each["port"]) for each in monitors],
                "cluster_name": "ceph",
                "auth_enabled": bool(info.get("auth_username")),
                "auth_username": info.get("auth_username"),
                "secret_type": "ceph",
                "secret_uuid": info.get("secret_uuid"),
                "discard": True,
            }
    return str(info.get("kind")), {key: value for key, value in info.items() if key not in ("kind", "readonly")}
