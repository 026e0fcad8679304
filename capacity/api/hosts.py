"""Cinder's names for pools, `host@backend#pool`, and for backends, `host@backend`."""

from capacity.errors import InvalidRequest, NotFound
from capacity.manager import VolumeManager
from capacity.model import Pool, PoolStatus
from capacity.model.pool import backend_of

#: For a pool that belongs to no agent. It is not the machine's name, so that all services name the pool alike.
NO_HOST = "capacity"


def of_backend(pool: str) -> str:
    backend = backend_of(pool)
    return backend if "@" in backend else f"{NO_HOST}@{backend}"


def of_pool(pool: str) -> str:
    backend, _, key = pool.partition("#")
    return f"{of_backend(pool)}#{key or backend.rpartition('@')[2]}"


def pools(manager: VolumeManager, host: object) -> list[Pool]:
    """The pool that has this name, in Cinder's form or ours, or else all pools of the backend that has it."""
    if not isinstance(host, str):
        raise InvalidRequest(f"a host must be text, not {host!r:.40}")
    everyone = manager.list_pools(wait=False)
    found = [pool for pool in everyone if host in (pool.name, of_pool(pool.name))]
    if not (found := found or [pool for pool in everyone if host == of_backend(pool.name)]):
        raise NotFound(f"there is no pool or backend {host!r:.300}; /scheduler-stats/get_pools lists them")
    return found


def our_name(manager: VolumeManager, host: object) -> str:
    """Of a pool or backend that may be named in Cinder's form."""
    if isinstance(host, str) and "@" not in host:
        return host
    first, *others = pools(manager, host)
    return backend_of(first.name) if others else first.name


def zones(manager: VolumeManager) -> dict[str, bool]:
    """By name, whether each has a pool that is up."""
    everyone = manager.list_pools(wait=False)
    up = {pool.availability_zone for pool in everyone if pool.state is PoolStatus.UP}
    return {zone: zone in up for zone in sorted({pool.availability_zone or "" for pool in everyone} - {""})}
