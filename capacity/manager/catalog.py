"""`VolumeManager`'s calls for volume types and quotas."""

import logging
import uuid
from collections.abc import Mapping

from capacity.ledger import quotas, volume_types
from capacity.manager import inputs
from capacity.manager.finder import Finder
from capacity.model import Quota, VolumeType, checks
from capacity.scheduler.extra_specs import check as check_extra_specs

LOG = logging.getLogger(__name__)


class Catalog(Finder):
    def create_type(
        self,
        name: str,
        extra_specs: Mapping[str, str] | None = None,
        *,
        description: str | None = None,
        private: bool = False,
    ) -> VolumeType:
        specs = checks.pairs("extra specs", extra_specs)
        check_extra_specs(specs)
        words = checks.label("a type's name", name), inputs.description(description)
        new = VolumeType(str(uuid.uuid4()), *words, specs, () if checks.flag("private", private) else None)
        self._parts.db.write(volume_types.create_type, new)
        return self._with_warning(new)

    def update_type(
        self,
        name: str,
        extra_specs: Mapping[str, str | None] | None = None,
        *,
        description: str | None = None,
        private: bool | None = None,
        new_name: str | None = None,
    ) -> VolumeType:
        """Merge in extra specs, where None removes one. Existing volumes keep the specs that they were made with."""
        reference, changes = checks.reference("a volume type", name), checks.pairs("extra specs", extra_specs, True)
        values = {} if description is None else {"description": inputs.description(description)}
        values |= {} if new_name is None else {"name": checks.label("a type's name", new_name)}
        private = None if private is None else checks.flag("private", private)
        return self._with_warning(self._parts.db.write(volume_types.update_type, reference, changes, values, private))

    def set_type_access(self, name: str, tenant: str, allowed: bool = True) -> VolumeType:
        """Put a tenant on a private type's list, or take it off. Its volumes of that type stay as they are."""
        asked = checks.reference("a volume type", name), checks.tenant(tenant), checks.flag("allowed", allowed)
        return self._parts.db.write(volume_types.set_access, *asked)

    def get_type(self, name: str) -> VolumeType:
        """By name or id."""
        return self._parts.db.read(volume_types.get_type, checks.reference("a volume type", name))

    def check_type(self, name: str) -> str | None:
        """Why no pool matches it, if none does, whatever their room. Saving such a type logs this as a warning."""
        return self._why_none_match(self.get_type(name))

    def list_types(self) -> list[VolumeType]:
        return self._parts.db.read(volume_types.list_types)

    def delete_type(self, name: str) -> None:
        self._parts.reconciler.release_expired()
        self._parts.db.write(volume_types.delete_type, checks.reference("a volume type", name))

    def set_quota(
        self, tenant: str, *, gb: float | None = None, volumes: int | None = None, snapshots: int | None = None
    ) -> Quota:
        """None leaves a limit as it is, and -1 lifts it. One below present use only stops growth."""
        return self._parts.db.write(
            quotas.set_limits, checks.tenant(tenant), inputs.quota_limits(gb, volumes, snapshots)
        )

    def get_quota(self, tenant: str) -> Quota:
        return self._parts.db.read(quotas.get, checks.tenant(tenant))

    def list_quotas(self) -> list[Quota]:
        """Of every tenant that has a limit or has ever claimed."""
        return self._parts.db.read(quotas.everyones)

    def reset_quota(self, tenant: str) -> Quota:
        """Drop the limits that it was given, so that the default applies."""
        return self._parts.db.write(quotas.reset, checks.tenant(tenant))

    def set_default_quota(
        self, *, gb: float | None = None, volumes: int | None = None, snapshots: int | None = None
    ) -> Quota:
        """As `set_quota`, for each limit that a tenant has not been given. Each tenant gets all of it."""
        return self._parts.db.write(quotas.set_default, inputs.quota_limits(gb, volumes, snapshots))

    def get_default_quota(self) -> Quota:
        """Its `tenant` is empty."""
        return self._parts.db.read(quotas.get_default)

    def _with_warning(self, kind: VolumeType) -> VolumeType:
        """It is saved all the same, since its pool may be yet to come."""
        if problem := self._why_none_match(kind):
            LOG.warning("%s", problem)
        return kind

    def _why_none_match(self, kind: VolumeType) -> str | None:
        if kind.extra_specs:
            self._parts.pools.learn_of_new()
        reasons = self._parts.placer.why_none_match(kind.extra_specs)
        return reasons and f"no pool matches the volume type {kind.name}, so its volumes will be refused: {reasons}"
