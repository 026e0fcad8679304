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

say "A snapshot counts at its volume's whole size, so the volume can always be rewritten."
run capacity volume create notes --size 16M --pool bulk
notes=$(capacity volume show notes | awk '$1 == "location" { sub(/^location +/, ""); print }')
write() {
    printf '%s\n' "$1" | dd of="$notes" conv=notrunc status=none
}
run write "before the upgrade"
run capacity snapshot create notes before
run capacity pool list

say "A revert brings its data back."
run write "a failed upgrade!!"
run head -n 1 "$notes"
run capacity volume revert notes before
run head -n 1 "$notes"
[ "$(head -n 1 "$notes")" = "before the upgrade" ]
