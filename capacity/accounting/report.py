"""Turns what a driver says into exact figures, or says why it can't be believed."""

from fractions import Fraction

from capacity.errors import BackendError
from capacity.model import CapacityInfo, Figures
from capacity.units import GIB, MAX_POOL_BYTES, MAX_VOLUME_BYTES, MIB, exact

MAX_AGE_S = 600


def checked_figures(info: CapacityInfo, thin_by_default: bool) -> Figures:
    if type(info.step_bytes) is not int or not 0 < info.step_bytes <= MAX_VOLUME_BYTES:
        raise BackendError(f"the driver reported step_bytes = {info.step_bytes!r:.40}, which is not a size")
    if (age_s := _number(info.age_s)) is None or not 0 <= age_s <= MAX_AGE_S:
        raise BackendError(f"the driver reported age_s = {info.age_s!r:.40}; it must be 0 to {MAX_AGE_S}")
    return Figures(
        provisioned_bytes=_bytes("provisioned_gb", info.provisioned_gb),
        allocated_bytes=_bytes("allocated_gb", info.allocated_gb),
        available_bytes=_bytes("available_gb", info.available_gb),
        thin=thin_by_default if info.thin is None else bool(info.thin),
        step_bytes=max(MIB, info.step_bytes),
        quota_bytes=None if info.quota_gb is None else _bytes("quota_gb", info.quota_gb),
        unbacked_bytes=_bytes("unbacked_gb", info.unbacked_gb),
    )


def _number(value: object) -> float | Fraction | None:
    # Plain numbers skip the fraction: a backend may report thousands of pools at a time.
    return value if type(value) is int or type(value) is float else exact(value)


def _bytes(field: str, value: object) -> int:
    size_gb = _number(value)
    if size_gb is None or not 0 <= size_gb <= MAX_POOL_BYTES // GIB:
        raise BackendError(f"the driver reported {field} = {value!r:.40}, which is not a size")
    return round(size_gb * GIB)
