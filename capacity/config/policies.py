"""The built-in policies, and the [policy:NAME] sections."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from capacity import plugins
from capacity.config import kinds
from capacity.config.options import MULTIPLIER_OPTIONS, POLICY_OPTIONS, POLICY_PREFIX
from capacity.config.reader import Reader
from capacity.model import Policy


class Policies(NamedTuple):
    by_name: Mapping[str, Policy]
    default: Policy
    by_tenant: Mapping[str, Policy]


def read_policies(reader: Reader) -> Policies:
    policies = _built_in(reader)
    by_tenant: dict[str, Policy] = {}
    # The built-in ones come first, because the others start from them.
    for name in [*policies, *_other_names(reader, policies)]:
        section = POLICY_PREFIX + name
        conf = reader.read(section, POLICY_OPTIONS, section)
        base = policies[conf.base or (name if name in policies else "spread")]
        for option in ("filters", "weighers"):
            if conf[option] is None and (place := reader.places.get((POLICY_PREFIX + base.name, option))):
                reader.places[section, option] = place
        policies[name] = Policy(
            name,
            filters=tuple(conf.filters or base.filters),
            weighers=_weighers(reader, conf.weighers) if conf.weighers else base.weighers,
            pools=tuple(conf.pools) if conf.pools else None,
        )
        for tenant in conf.tenants or ():
            _bind(reader, by_tenant, tenant, policies[name])
    return Policies(policies, _default(reader, policies), by_tenant)


def _built_in(reader: Reader) -> dict[str, Policy]:
    for name, option in [("spread", "filters"), ("spread", "weighers"), ("pack", "filters")]:
        reader.places[POLICY_PREFIX + name, option] = reader.place("DEFAULT", f"scheduler_default_{option}")
    filters = tuple(reader.conf.scheduler_default_filters)
    return {
        "spread": Policy("spread", filters, _weighers(reader, reader.conf.scheduler_default_weighers)),
        "pack": Policy("pack", filters, (("CapacityWeigher", -1.0),)),
    }


def _other_names(reader: Reader, built_in: Mapping[str, Policy]) -> list[str]:
    if POLICY_PREFIX in reader.sections:
        reader.complain(POLICY_PREFIX, "", "a policy needs a name, like [policy:gold]")
    sections = (section for key, section in reader.sections.items() if key.startswith(POLICY_PREFIX))
    return [name for section in sections if (name := section.name.partition(":")[2]).lower() not in ("", *built_in)]


def _weighers(reader: Reader, words: Iterable[str]) -> tuple[tuple[str, float], ...]:
    weighers = []
    for name, multiplier in map(kinds.split_weigher, words):
        if multiplier is None:
            option = MULTIPLIER_OPTIONS.get(name.replace(":", ".").rpartition(".")[2])
            multiplier = reader.conf[option] if option else 1.0
        weighers.append((name, multiplier))
    return tuple(weighers)


def _bind(reader: Reader, by_tenant: dict[str, Policy], tenant: str, policy: Policy) -> None:
    if len(tenant.split()) > 1:
        reader.complain(POLICY_PREFIX + policy.name, "tenants", "write the tenants with commas between them")
    if earlier := by_tenant.get(tenant):
        message = f"tenant {tenant!r:.80} is bound to [policy:{earlier.name}] too; keep one"
        reader.complain(POLICY_PREFIX + policy.name, "tenants", message)
    by_tenant[tenant] = policy


def _default(reader: Reader, policies: Mapping[str, Policy]) -> Policy:
    named = reader.conf.default_policy
    for name, policy in policies.items():
        if name.lower() == named.lower():
            return policy
    hint = plugins.did_you_mean(named, policies) or f"; there are {', '.join(policies)}"
    reader.complain("DEFAULT", "default_policy", f"unknown policy {named!r:.80}{hint}")
    return policies["spread"]
