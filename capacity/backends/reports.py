"""Takes a driver's report, and checks it into the form that the ledger stores."""

from collections.abc import Mapping
from typing import Any

import orjson

from capacity import accounting
from capacity.backends.backend import LocalBackend
from capacity.drivers.base import BaseDriver
from capacity.errors import BackendError
from capacity.ledger.reports import PoolReport
from capacity.ledger.store_names import Names
from capacity.model import CapacityInfo, Figures
from capacity.model.backend import FULL_BECAUSE, OMITS_SNAPSHOTS
from capacity.model.checks import MAX_NAME_CHARS
from capacity.model.pool import pool_name

_MAX_ALIASES = 8
_MAX_CAPABILITIES_CHARS = 64 << 10


def pool_reports(backend: LocalBackend, driver: BaseDriver) -> dict[str, PoolReport | str]:
    """By the driver's key. Text is why that pool is down."""
    config, thin = backend.config, bool(backend.config.conf.thin_provisioning)
    try:
        report = driver.get_capacity_info()
    except NotImplementedError:
        if config.settings.cap_bytes is None:
            raise BackendError("its driver reports no capacity, so its section needs total_capacity_gb") from None
        return {"": PoolReport(Figures(thin=thin, measured=False))}
    if not isinstance(report, Mapping):
        return {"": _pool_report(report, thin)}
    pools: dict[str, PoolReport | str] = {}
    for key, info in report.items():
        _require_name("a pool's key", key)
        _require_name("a pool's name", pool_name(config.name, key))
        if not isinstance(info, CapacityInfo | Exception):
            raise BackendError(f"the driver reported {info!r:.60} for its pool {key!r}, and not a CapacityInfo")
        try:
            pools[key] = backend.describe(info) if isinstance(info, Exception) else _pool_report(info, thin)
        except BackendError as error:
            pools[key] = str(error)
    return pools


def _pool_report(info: object, thin: bool) -> PoolReport:
    if not isinstance(info, CapacityInfo):
        raise BackendError(f"the driver reported {info!r:.60}, which is not a CapacityInfo")
    for field, value in (("pool_id", info.pool_id), ("store_id", info.store_id)):
        if value is not None:
            _require_name(field, value)
    figures = accounting.checked_figures(info, thin)
    capabilities = _as_json(info.capabilities) if info.capabilities else {}
    if info.full_because:
        capabilities[FULL_BECAUSE] = str(info.full_because)
    if info.omits_snapshots:
        if not figures.thin:
            raise BackendError("the driver reported omits_snapshots for a thick pool, which must count them")
        capabilities[OMITS_SNAPSHOTS] = True
    return PoolReport(figures, info.pool_id or None, _store(info), float(info.age_s), capabilities)


def _store(info: CapacityInfo) -> Names | None:
    if not info.store_id:
        return None
    aliases, resembles = info.store_aliases, info.store_resembles
    if not isinstance(aliases, list | tuple) or len(aliases) > _MAX_ALIASES:
        raise BackendError(f"store_aliases must be a list of at most {_MAX_ALIASES} names, not {aliases!r:.60}")
    for alias in aliases:
        _require_name("each of store_aliases", alias)
    if resembles is not None:
        _require_name("store_resembles", resembles)
    return Names(info.store_id, tuple(filter(None, aliases)), resembles or None)


def _require_name(what: str, value: object) -> None:
    if not (isinstance(value, str) and len(value) <= MAX_NAME_CHARS and value.isprintable()):
        raise BackendError(f"{what} must be printable text of at most {MAX_NAME_CHARS} characters, not {value!r:.60}")


def _as_json(capabilities: Mapping[str, Any]) -> Any:
    """As the ledger will give them back, so that an unchanged report compares equal."""
    try:
        text = orjson.dumps(dict(capabilities))
    except (TypeError, ValueError) as error:
        raise BackendError(f"the driver reported capabilities that are not JSON values: {error}") from None
    if len(text) > _MAX_CAPABILITIES_CHARS:
        raise BackendError(f"the driver reported more than {_MAX_CAPABILITIES_CHARS >> 10} KB of capabilities")
    return orjson.loads(text)
