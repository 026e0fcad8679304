# mypy: disable-error-code="import-not-found, import-untyped"
"""Cinder's database, in memory. Drivers read and write it, so it is filled for each call and read back afterwards."""

import json
import uuid
from typing import Any

from cinder import context, objects
from cinder.db import api, models

from . import masking

#: What a driver may change and expect to find again.
_KEPT = ("provider_id", "provider_location", "provider_auth", "metadata")
_KEPT_OF_VOLUMES = (*_KEPT, "_name_id", "provider_geometry", "admin_metadata", "replication_driver_data", "host")
_TABLES = (
    *("volume_attachment", "snapshot_metadata", "snapshots", "volume_metadata", "volume_admin_metadata", "volumes"),
    *("volume_type_extra_specs", "volume_types", "driver_initiator_data"),
)
_HOST_COLUMNS = ("initiator", "namespace", "key", "value")
_OWNER = {"project_id": "capacity", "user_id": "capacity"}


def make_tables() -> None:
    models.BASE.metadata.create_all(api.get_engine())


class Rows:
    """One call's. An item is the adapter's record of a volume or, if it has a `parent`, of a snapshot."""

    def __init__(self, host: str, host_data: list[dict[str, str]]) -> None:
        self.context = context.get_admin_context()
        self._host = host
        self._types: set[str] = set()
        tables = models.BASE.metadata.tables
        with api.get_engine().begin() as connection:
            for name in _TABLES:
                connection.execute(tables[name].delete())
            for row in host_data:
                masking.hide(row["value"])
                connection.execute(tables["driver_initiator_data"].insert().values(**row))

    def add(self, item: Any, status: str = "available", **more: Any) -> Any:
        # Its last word is the password.
        masking.hide((item["fields"].get("provider_auth") or "").split()[2:])
        values = {**_OWNER, "id": item["id"], "status": status, "display_name": item["name"], **more}
        values |= {"volume_type_id": self._type(item["extra_specs"]), **item["fields"]}
        if item["parent"]:
            volume = self.add(item["parent"])
            api.snapshot_create(self.context, {**values, "volume_id": volume.id, "volume_size": item["size_gb"]})
            return objects.Snapshot.get_by_id(self.context, item["id"])
        connectors = item["connectors"]
        values |= {
            "size": item["size_gb"],
            "host": f"{self._host}#{item['pool'] or '_pool0'}",
            "availability_zone": "nova",
            "status": "in-use" if connectors and status == "available" else status,
            "attach_status": "attached" if connectors else "detached",
            "multiattach": item["extra_specs"].get("multiattach") == "<is> True",
        }
        api.volume_create(self.context, values)
        for connector in connectors:
            attachment = {"volume_id": item["id"], "attach_status": "attached", "attach_mode": "rw"}
            attachment |= {"attached_host": connector.get("host"), "connector": json.dumps(connector)}
            api.volume_attach(self.context, attachment)
        return objects.Volume.get_by_id(self.context, item["id"])

    def _type(self, extra_specs: dict[str, str]) -> str:
        type_id = str(uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(extra_specs, sort_keys=True)))
        if type_id not in self._types:
            self._types.add(type_id)
            api.volume_type_create(self.context, {"id": type_id, "name": type_id, "extra_specs": dict(extra_specs)})
        return type_id

    def update(self, thing: Any, model_update: Any) -> None:
        for name in _kept(thing):
            if isinstance(model_update, dict) and name in model_update:
                setattr(thing, name, model_update[name])
        masking.hide((thing.provider_auth or "").split()[2:])
        thing.save()

    def read_back(self, thing: Any) -> dict[str, Any]:
        """From the database, which a driver may have written past the object."""
        stored = type(thing).get_by_id(self.context, thing.id)
        fields = {name: value for name in _kept(thing) if (value := getattr(stored, name))}
        pool = fields.pop("host", "").partition("#")[2]
        with api.get_engine().begin() as connection:
            found = connection.execute(models.BASE.metadata.tables["driver_initiator_data"].select()).mappings()
            host_data = [{name: row[name] for name in _HOST_COLUMNS} for row in found]
        return {"fields": fields, "location": stored.name, "pool": pool, "host_data": host_data}


def _kept(thing: Any) -> tuple[str, ...]:
    return _KEPT if isinstance(thing, objects.Snapshot) else _KEPT_OF_VOLUMES
