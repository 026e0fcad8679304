#!/bin/sh
# A tour of capacity on real volumes. It takes 128 MB in a scratch folder, which it removes.
set -eu

scratch=$(mktemp -d "${TMPDIR:-/tmp}/capacity-demo.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' HUP INT TERM
cd "$scratch"

say() {
    printf '\n# %s\n' "$1"
}

run() {
    printf '$ %s\n' "$*"
    "$@"
}

capacity() {
    command capacity --config-file "$scratch/capacity.conf" "$@"
}

# Status 3 means no room. Anything else fails the demo.
refused() {
    status=0
    run "$@" 2>&1 || status=$?
    [ "$status" -eq 3 ]
}

say "Two pools, each a folder with a cap: fast is thick and bulk is thin."
mkdir fast bulk
cat >capacity.conf <<'EOF'
[DEFAULT]
enabled_backends = fast, bulk

[fast]
volume_driver = file
path = fast
total_capacity_gb = 0.1875

[bulk]
volume_driver = file
path = bulk
total_capacity_gb = 0.25
thin_provisioning = true
EOF
run cat capacity.conf

say "Each volume goes to the pool with the most room."
run capacity volume create logs --size 192M
run capacity volume create db --size 128M
run ls -l fast bulk
run capacity pool list

say "Neither pool has room for another 128M, and each says why."
refused capacity volume create cache --size 128M
refused capacity explain --size 128M

say "A delete frees its space at once."
run capacity volume delete logs
run capacity volume create cache --size 128M
run capacity volume list
run capacity pool list
