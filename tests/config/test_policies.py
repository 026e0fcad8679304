import pytest

from capacity.model import Policy
from tests.config.conftest import one_backend

FILTERS = ("AvailabilityZoneFilter", "CapacityFilter", "CapabilitiesFilter")


def test_spread_and_pack_are_built_in_and_spread_is_the_default(load):
    config = load(one_backend())
    assert config.policies == {
        "spread": Policy("spread", FILTERS, (("CapacityWeigher", 1),)),
        "pack": Policy("pack", FILTERS, (("CapacityWeigher", -1),)),
    }
    assert config.policy_for("anyone").name == "spread"


def test_cinders_scheduler_options_shape_the_built_in_policies(load):
    config = load(
        one_backend(
            default="scheduler_default_filters = CapacityFilter,DriverFilter\ncapacity_weight_multiplier = 2\n"
            "scheduler_default_weighers = CapacityWeigher,VolumeNumberWeigher,GoodnessWeigher"
        )
    )
    weighers = (("CapacityWeigher", 2), ("VolumeNumberWeigher", -1), ("GoodnessWeigher", 1))
    assert config.policies["spread"] == Policy("spread", ("CapacityFilter", "DriverFilter"), weighers)
    assert config.policies["pack"] == Policy("pack", ("CapacityFilter", "DriverFilter"), (("CapacityWeigher", -1),))


def test_policy_serves_its_tenants(load):
    config = load(
        one_backend(
            default="default_policy = Cheap",
            rest="[policy:gold]\nfilters = my.Filter\npools = ssd-*, [ab]\ntenants = acme, Blue\n"
            "weighers = AllocatedCapacityWeigher, ChanceWeigher : 0.5, my.mod:Weigher, my.mod:Other:-2\n"
            "[policy: cheap]\nbase = pack\n[policy:Spread]\ntenants = green",
        )
    )
    weighers = (("AllocatedCapacityWeigher", -1), ("ChanceWeigher", 0.5), ("my.mod:Weigher", 1), ("my.mod:Other", -2))
    assert config.policy_for("Blue") == Policy("gold", ("my.Filter",), weighers, ("ssd-*", "[ab]"))
    assert config.policy_for("green") == Policy("spread", FILTERS, (("CapacityWeigher", 1),))
    assert config.policy_for("blue") == Policy("cheap", FILTERS, (("CapacityWeigher", -1),))


def test_binding_tenants_to_pack_leaves_it_packing(load):
    policy = load(one_backend(rest="[policy:pack]\ntenants = a")).policy_for("a")
    assert policy == Policy("pack", FILTERS, (("CapacityWeigher", -1),))


def test_filters_and_weighers_are_placed_where_they_were_written(load, path):
    config = load(one_backend(default="scheduler_default_filters = A", rest="[policy:gold]\nweighers = B"))
    inherited = f"{path}, line 3: [DEFAULT] scheduler_default_filters"
    assert config.place("DEFAULT", "scheduler_default_filters") == inherited
    assert config.place("policy:pack", "filters") == config.place("policy:gold", "filters") == inherited
    assert config.place("policy:gold", "weighers") == f"{path}, line 8: [policy:gold] weighers"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("tenants = x\n[policy:b]\ntenants = x", "line 10: [policy:b] tenants: tenant 'x' is bound to [policy:a] too"),
        ("tenants = x y", "line 8: [policy:a] tenants: write the tenants with commas"),
        ("tenants = ['x', 'y']", "line 8: [policy:a] tenants: write the items without brackets"),
        ("tenant = x", "line 8: [policy:a] tenant: unknown option; did you mean tenants?"),
        ("base = a", "line 8: [policy:a] base: valid values are [spread, pack]"),
        ("weighers = A:nan", "line 8: [policy:a] weighers: 'nan' is not a number"),
        ("weighers = A:1,5", "line 8: [policy:a] weighers: '5' is not a weigher"),
        ("weighers = A:1, A:2", "line 8: [policy:a] weighers: a weigher is listed twice"),
        ("[policy:]", "line 8: [policy:]: a policy needs a name"),
    ],
)
def test_bad_policy_is_refused(refusal, lines, message):
    assert refusal(one_backend(rest=f"[policy:a]\n{lines}")).startswith(message)


def test_unknown_default_policy_is_refused(refusal):
    message = refusal(one_backend(default="default_policy = pakc"))
    assert message == "line 3: [DEFAULT] default_policy: unknown policy 'pakc'; did you mean pack?"
