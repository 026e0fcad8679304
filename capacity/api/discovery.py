"""What the service says of itself: the API's versions and extensions, and whether it is well."""

from falcon import Response

from capacity.api.wire import Request, Resource

VERSION = "3.0"

_UPDATED = "2027-01-02T00:00:00Z"
_MEDIA_TYPE = {"base": "application/json", "type": "application/vnd.openstack.volume+json;version=3"}
#: By Cinder's alias: its name, and what it covers here.
_EXTENSIONS = {
    "OS-SCH-HNT": ("SchedulerHints", "The hints same_host and different_host."),
    "capabilities": ("Capabilities", "A backend's vendor and protocol."),
    "os-admin-actions": ("AdminActions", "Migrating, and ending a reservation or an attachment."),
    "os-availability-zone": ("AvailabilityZones", "The pools' zones."),
    "os-extended-snapshot-attributes": ("ExtendedSnapshotAttributes", "A snapshot's tenant and progress."),
    "os-hosts": ("Hosts", "The backends, and what each tenant has on one."),
    "os-quota-class-sets": ("QuotaClasses", "The default quota."),
    "os-quota-sets": ("Quotas", "Each tenant's quota."),
    "os-services": ("Services", "The backends, which can be disabled."),
    "os-snapshot-manage": ("SnapshotManage", "Putting a snapshot on record."),
    "os-snapshot-unmanage": ("SnapshotUnmanage", "Taking a snapshot off the record."),
    "os-types-extra-specs": ("TypesExtraSpecs", "A type's extra specs."),
    "os-types-manage": ("TypesManage", "Creating, changing and deleting types."),
    "os-used-limits": ("UsedLimits", "A tenant's use, in /limits."),
    "os-vol-host-attr": ("VolumeHostAttribute", "A volume's pool."),
    "os-vol-mig-status-attr": ("VolumeMigStatusAttribute", "Whether a volume is moving, or has moved."),
    "os-vol-tenant-attr": ("VolumeTenantAttribute", "A volume's tenant."),
    "os-volume-actions": ("VolumeActions", "Attaching, extending, retyping, and the flags."),
    "os-volume-manage": ("VolumeManage", "Putting a volume on record."),
    "os-volume-transfer": ("VolumeTransfer", "Giving a volume to another tenant."),
    "os-volume-type-access": ("VolumeTypeAccess", "Private types."),
    "os-volume-unmanage": ("VolumeUnmanage", "Taking a volume off the record."),
    "scheduler-stats": ("Scheduler_stats", "The pools' figures."),
}


class Versions:
    def __init__(self, dashboard: str) -> None:
        self._dashboard = dashboard

    def on_get(self, req: Request, resp: Response) -> None:
        # Java's plain client asks for HTML by default, and means JSON.
        if req.path == "/" and req.accept.startswith("text/html") and not (req.user_agent or "").startswith("Java"):
            resp.status, resp.location = 302, self._dashboard
            return
        links = [{"rel": "self", "href": f"{req.root}/v3/"}]
        version = {"id": "v3.0", "status": "CURRENT", "min_version": VERSION, "version": VERSION, "links": links}
        version |= {"updated": _UPDATED, "media-types": [_MEDIA_TYPE]}
        resp.status, resp.media = 300 if req.path == "/" else 200, {"versions": [version]}


class Extensions:
    def on_get(self, req: Request, resp: Response) -> None:
        shown = ({"alias": alias, "name": name, "description": text} for alias, (name, text) in _EXTENSIONS.items())
        resp.media = {"extensions": [{**each, "updated": _UPDATED, "links": []} for each in shown]}


class Health(Resource):
    """Well means that the ledger answers. A pool that is down is no reason to take a service out of use."""

    def on_get(self, req: Request, resp: Response) -> None:
        self.manager.ping()
        resp.media = {"status": "ok"}

    on_head = on_get
