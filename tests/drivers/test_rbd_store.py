"""Which Ceph pools draw on the same disks. One node can't have all these maps, so they are written out."""

from capacity.drivers.rbd.report import store_name

ROOTS = {-1: ("default", [-2, -3]), -2: ("host-a", [0, 1]), -3: ("host-b", [2, 3])}
SHADOWS = {-4: ("default~hdd", [0, 2]), -5: ("default~ssd", [1, 3]), -6: ("other", [4])}
BUCKETS = ROOTS | SHADOWS
CRUSH = {
    "buckets": [{"id": key, "items": [{"id": item} for item in items]} for key, (_, items) in BUCKETS.items()],
    "rules": [
        {"rule_id": name, "steps": [{"op": "take", "item": key, "item_name": name}, {"op": "emit"}]}
        for key, (name, _) in BUCKETS.items()
    ],
}


def stores(*roots, ceph_own=()):
    pools = [{"crush_rule": root, "application_metadata": {"rbd": {}}} for root in roots]
    others = [{"crush_rule": root, "application_metadata": {"mgr": {}}} for root in ceph_own]
    return [store_name(pool, pools + others, CRUSH) for pool in pools]


def test_pools_on_different_classes_of_disk_are_apart_though_cephs_own_pool_spans_both():
    assert len(set(stores("default~hdd", "default~ssd", "other", ceph_own=["default"]))) == 3


def test_pools_whose_rules_differ_but_reach_the_same_disks_are_one_store():
    spanning, fast, elsewhere = stores("default", "default~ssd", "other")
    assert spanning == fast != elsewhere


def test_pools_that_share_disks_only_through_a_third_are_one_store():
    assert len(set(stores("host-a", "host-b", "default~ssd"))) == 1
