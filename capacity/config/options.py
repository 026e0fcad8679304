"""Every option of the core. Drivers and collectors declare their own."""

from oslo_config import cfg, types

from capacity.config.kinds import MAX_MULTIPLIER, Exact, JsonObject, Name, Ports, Rule, Shard, Weighers, Words
from capacity.drivers.base import PathOpt
from capacity.rebalance.values import DEFAULT_THRESHOLD, DEFAULT_WEIGHT
from capacity.units import GIB, MAX_POOL_BYTES

DAY_S = 86400
MAX_COUNT = 10**12

#: The option that holds each of these weighers' multiplier. Any other weigher has 1.
MULTIPLIER_OPTIONS = {
    "CapacityWeigher": "capacity_weight_multiplier",
    "AllocatedCapacityWeigher": "allocated_capacity_weight_multiplier",
    "VolumeNumberWeigher": "volume_number_multiplier",
}


def _multiplier(weigher: str, default: float, effect: str) -> cfg.Opt:
    return cfg.FloatOpt(
        MULTIPLIER_OPTIONS[weigher],
        default=default,
        min=-MAX_MULTIPLIER,
        max=MAX_MULTIPLIER,
        help=f"The multiplier of {weigher} where a list of weighers gives none. {effect}",
    )


DEFAULT_OPTIONS: tuple[cfg.Opt, ...] = (
    cfg.Opt(
        "enabled_backends",
        type=Words(),
        help="The backends to use. Each has a section of the same name. Required unless transport_url is set.",
    ),
    PathOpt(
        "state_path",
        default="state",
        help="The folder of the SQLite ledger and the trace. Other paths can name it as $state_path.",
    ),
    cfg.Opt(
        "host",
        type=Name(),
        help="This host's name, which goes in front of its backends' names when transport_url is set. "
        "The default is the machine's name.",
    ),
    cfg.FloatOpt(
        "claim_lease",
        default=60,
        min=0.05,
        max=DAY_S,
        help="Seconds for which a claim is held without being renewed. After that, reconcile may release it or "
        "finish its work.",
    ),
    cfg.FloatOpt(
        "delete_retention",
        default=0,
        min=0,
        max=3650 * DAY_S,
        help="Seconds for which a deleted volume stays in the trash, where it keeps its space and can be undeleted. "
        "With 0, a delete is for good.",
    ),
    cfg.StrOpt(
        "hypervisor",
        help="The plugin that moves attached volumes under their running VMs, and tells a guest of an extend: "
        "libvirt, or the dotted path of a class. Its options are in [hypervisor:NAME].",
    ),
    cfg.IntOpt(
        "scheduler_max_attempts",
        default=3,
        min=1,
        max=100,
        help="How many pools a create tries before it fails. 1 turns rescheduling off.",
    ),
    cfg.Opt(
        "scheduler_default_filters",
        type=Words(),
        default=["AvailabilityZoneFilter", "CapacityFilter", "CapabilitiesFilter"],
        help="The filters of the policies spread and pack. Capacity and a backend's own filter_function are "
        "checked whatever this says.",
    ),
    cfg.Opt(
        "scheduler_default_weighers",
        type=Weighers(),
        default=["CapacityWeigher"],
        help="The weighers of the policy spread, each as Name or Name:multiplier.",
    ),
    _multiplier("CapacityWeigher", 1.0, "A positive one prefers the pool with the most room."),
    _multiplier("AllocatedCapacityWeigher", -1.0, "A negative one prefers the pool with the least claimed."),
    _multiplier("VolumeNumberWeigher", -1.0, "A negative one prefers the pool with the fewest volumes."),
    cfg.StrOpt(
        "default_policy",
        default="spread",
        help="The policy of tenants that are bound to none: spread, pack, or the NAME of a [policy:NAME] section.",
    ),
    cfg.StrOpt("default_volume_type", help="The volume type of a request that names none."),
    cfg.Opt(
        "shard",
        type=Shard(),
        help="The share of the pools that this manager looks at first: 2/4 is the second of four. It looks at the "
        "rest before it refuses.",
    ),
    cfg.Opt(
        "enabled_collectors",
        type=Words(),
        default=["capacity"],
        help="The jobs that run in the background. Each may have a [collector:NAME] section.",
    ),
    cfg.StrOpt(
        "transport_url",
        secret=True,
        help="The message bus that joins managers and agents, like rabbit://USER:PASSWORD@HOST:5672/. Without it, "
        "only this file's backends are used.",
    ),
    cfg.FloatOpt(
        "rpc_response_timeout", default=60, min=0.05, max=DAY_S, help="Seconds to wait for an agent's answer."
    ),
    cfg.FloatOpt(
        "service_down_time",
        default=15,
        min=1,
        max=DAY_S,
        help="For an agent: the seconds after its last heartbeat at which its pools count as down.",
    ),
    cfg.IPOpt(
        "transfer_address",
        help="This machine's address, at which another host fetches a volume's data during a move or copy. The "
        "default is the one from which this machine reaches that host.",
    ),
    cfg.Opt(
        "transfer_ports",
        type=Ports(),
        help="The TCP ports for that, like 49152-49215. Each copy needs one. The default is any free port.",
    ),
)

DATABASE_OPTIONS: tuple[cfg.Opt, ...] = (
    cfg.StrOpt(
        "connection",
        secret=True,
        help="The ledger's SQLAlchemy URL, like postgresql+psycopg://USER:PASSWORD@HOST/capacity. The default is "
        "an SQLite file in state_path.",
    ),
    cfg.FloatOpt(
        "timeout", default=5, min=0.01, max=3600, help="Seconds that a connect, or a wait for a lock, may take."
    ),
)

BACKEND_OPTIONS: tuple[cfg.Opt, ...] = (
    cfg.StrOpt(
        "volume_driver",
        required=True,
        help="The driver: a name that `capacity driver list` shows, or the dotted path of a class.",
    ),
    cfg.FloatOpt(
        "total_capacity_gb",
        min=0.001,
        max=MAX_POOL_BYTES // GIB,
        help="The most space that each pool may use, in GB of 2^30 bytes. The default is all that the storage has. "
        "Required for a driver that reports no capacity.",
    ),
    cfg.Opt(
        "reserved_percentage",
        type=Exact(0, 100),
        default="0",
        help="The percentage of each pool that is never given to volumes.",
    ),
    cfg.BoolOpt(
        "thin_provisioning",
        default=False,
        help="Whether volumes take space only as they are written. A driver's own report of this comes first.",
    ),
    cfg.Opt(
        "max_over_subscription_ratio",
        type=Exact(1, 1000),
        default="1.0",
        help="How many times its size a thin pool may promise. Above 1, writes can fail when the pool fills up. "
        "Thick pools ignore it.",
    ),
    cfg.FloatOpt(
        "report_interval",
        default=60,
        min=0,
        max=DAY_S,
        help="Seconds after which the backend is asked for its capacity again.",
    ),
    cfg.FloatOpt(
        "report_timeout",
        default=30,
        min=0.01,
        max=1800,
        help="Seconds that a capacity report may take before the backend counts as down.",
    ),
    cfg.Opt(
        "backend_host",
        type=Name(),
        help="The host in the backend's name, HOST@SECTION. Agents that give the same one serve one shared backend. "
        "The default is [DEFAULT] host if transport_url is set, and otherwise none.",
    ),
    cfg.StrOpt(
        "volume_backend_name",
        max_length=255,
        help="The name that a volume type's extra spec volume_backend_name selects. Backends may share one. "
        "The default is the section's name.",
    ),
    cfg.StrOpt("backend_availability_zone", max_length=255, help="The availability zone of the backend's pools."),
    cfg.Opt(
        "extra_capabilities",
        type=JsonObject(),
        help='Capabilities for extra specs and rules to match, besides the driver\'s, like {"tier": "gold"}.',
    ),
    cfg.Opt(
        "filter_function",
        type=Rule(),
        help="An expression that must be true for a pool to take a volume, like volume.size <= 2000.",
    ),
    cfg.Opt("goodness_function", type=Rule(), help="An expression that rates a pool from 0 to 100; higher is better."),
    cfg.IntOpt("total_iops", min=0, max=MAX_COUNT, help="The IOPS that volume types may claim from each pool."),
    cfg.IntOpt(
        "total_throughput_mbps", min=0, max=MAX_COUNT, help="The MB/s that volume types may claim from each pool."
    ),
    cfg.IntOpt("max_volumes", min=0, max=MAX_COUNT, help="The most volumes that each pool may hold."),
)

POLICY_OPTIONS: tuple[cfg.Opt, ...] = (
    cfg.StrOpt(
        "base",
        choices=[("spread", "Prefers the pool with the most room."), ("pack", "Prefers the one with the least.")],
        ignore_case=True,
        help="The policy whose filters and weighers apply where this section sets none. The default is spread.",
    ),
    cfg.Opt("filters", type=Words(), help="The filters that a pool must pass."),
    cfg.Opt("weighers", type=Weighers(), help="The weighers that rank the pools, each as Name or Name:multiplier."),
    cfg.Opt("pools", type=Words(), help="The pools that it may use, as names or globs. The default is all."),
    cfg.Opt("tenants", type=Words(), help="The tenants that use this policy. A tenant can have only one."),
)

COLLECTOR_OPTIONS: tuple[cfg.Opt, ...] = (
    cfg.FloatOpt("interval", default=60, min=0.01, max=DAY_S, help="Seconds between this collector's runs."),
)

TRACE_OPTIONS: tuple[cfg.Opt, ...] = (
    cfg.BoolOpt("enabled", default=True, help="Whether placement decisions are recorded."),
    PathOpt("path", default="$state_path/trace", help="The folder of the trace files."),
    cfg.FloatOpt("max_file_mb", default=16, min=0.001, max=4096, help="The size at which a new file is begun, in MB."),
    cfg.IntOpt("max_files", default=8, min=1, max=10000, help="How many files are kept. The oldest go first."),
)

REBALANCE_OPTIONS: tuple[cfg.Opt, ...] = (
    cfg.Opt(
        "metrics",
        type=Words(),
        help="What to even out: provisioned, allocated, or the name of a load that a collector measures. The default "
        "is provisioned, and allocated too if any pool can run out of physical space.",
    ),
    cfg.Opt(
        "thresholds",
        type=types.Dict(types.Float(min=0, max=1)),
        help="For each metric, the standard deviation of the pools' shares that counts as even, from 0 to 1, like "
        f"provisioned:0.1,allocated:0.2. The default for each is {DEFAULT_THRESHOLD:g}.",
    ),
    cfg.Opt(
        "weights",
        type=types.Dict(types.Float(min=0, max=MAX_MULTIPLIER)),
        help=f"How much each metric counts, like provisioned:1,allocated:2. The default is {DEFAULT_WEIGHT:g}.",
    ),
    cfg.StrOpt(
        "pool_choice",
        default="fullsearch",
        choices=[
            ("fullsearch", "Try every pool."),
            ("retry", "Try retry_count pools, drawn by chance."),
            ("cycle", "Try the pools in turn."),
        ],
        help="How the planner looks for a move's target.",
    ),
    cfg.IntOpt("retry_count", default=1, min=1, max=100000, help="How many pools are tried with pool_choice = retry."),
    cfg.FloatOpt(
        "rate_limit_mb", min=0.001, max=10**6, help="The most MB/s that a move copies. The default is no limit."
    ),
)

API_OPTIONS: tuple[cfg.Opt, ...] = (
    cfg.HostAddressOpt("host", default="127.0.0.1", help="The address that `capacity serve` listens on."),
    cfg.PortOpt("port", default=8776, help="The port that it listens on."),
    PathOpt("tls_cert_file", help="The certificate chain, in PEM form. With tls_key_file, it turns TLS on."),
    PathOpt("tls_key_file", help="The certificate's private key, in PEM form."),
    cfg.IntOpt("workers", default=1, min=1, max=64, help="How many processes serve requests. Each can use one core."),
    cfg.IntOpt(
        "threads", default=16, min=1, max=1024, help="How many reads, and how many changes, a worker serves at once."
    ),
    cfg.FloatOpt(
        "stop_delay",
        default=0,
        min=0,
        max=300,
        help="Seconds for which it goes on serving after SIGTERM while /healthz fails, so that a load balancer can "
        "turn away from it first.",
    ),
    cfg.URIOpt(
        "public_endpoint",
        schemes=["http", "https"],
        help="The URL at which clients reach the service, if a proxy stands in front of it.",
    ),
    cfg.StrOpt(
        "auth_strategy",
        default="tokens",
        choices=["tokens", "keystone"],
        help="Who says who is asking: the tokens of `capacity token create`, or Keystone, as [keystone_authtoken] "
        "describes it.",
    ),
    PathOpt("policy_file", help="A file of oslo.policy rules, which replace the built-in ones of the same name."),
)

#: The sections with a fixed name and fixed options, besides [DEFAULT].
SECTIONS = {"database": DATABASE_OPTIONS, "trace": TRACE_OPTIONS, "rebalance": REBALANCE_OPTIONS, "api": API_OPTIONS}
KEYSTONE = "keystone_authtoken"
#: Sections whose options a library declares and checks.
FOREIGN_SECTIONS = (KEYSTONE, "oslo_messaging_rabbit", "oslo_policy")
BACKEND_DEFAULTS = "backend_defaults"
POLICY_PREFIX = "policy:"
COLLECTOR_PREFIX = "collector:"
HYPERVISOR_PREFIX = "hypervisor:"
PREFIXES = (POLICY_PREFIX, COLLECTOR_PREFIX, HYPERVISOR_PREFIX)
RESERVED_SECTIONS = ("default", BACKEND_DEFAULTS, *SECTIONS, *FOREIGN_SECTIONS)
