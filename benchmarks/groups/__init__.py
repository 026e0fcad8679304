"""The measurements. Each group is a function from a bench to its rows and the raw figures behind them."""

from benchmarks.groups import (
    ceph,
    file_moves,
    footprint,
    history,
    hosts,
    live_moves,
    many_pools,
    rebalancing,
    rivals,
    service,
    snapshots,
    speed,
)

#: By the name that --only takes: the table's heading, and the function.
GROUPS = {
    "overbooking": ("Overbooking", rivals.overbooking),
    "postgresql": ("Four processes on PostgreSQL (wall)", rivals.postgresql),
    "claim": ("Deciding, claiming and creating", speed.claim),
    "report": ("A full report", many_pools.report),
    "one-store": ("Many pools on one store", many_pools.one_store),
    "trace": ("The trace", speed.trace),
    "ledger": ("A large ledger", speed.ledger),
    "rebalance": ("Rebalancing beside Watcher", rebalancing.beside_watcher),
    "large-plan": ("Rebalancing a large cluster", rebalancing.large),
    "memory": ("Memory", footprint.memory),
    "command": ("The command", footprint.command),
    "files": ("The file driver", speed.files),
    "many-files": ("Deleting and moving among many files", file_moves.among_many_files),
    "move": ("A move between file pools", file_moves.beside_qemu_img),
    "snapshots": ("Snapshots and clones", snapshots.on_xfs),
    "rbd": ("Ceph RBD", ceph.on_rbd),
    "live-move": ("A live move", live_moves.beside_libvirt),
    "hosts": ("Many hosts", hosts.with_agents),
    "forecast": ("The forecast", history.forecast),
    "samples": ("The samples", history.samples),
    "pages": ("The dashboard", history.pages),
    "service": ("The service", service.under_load),
}
