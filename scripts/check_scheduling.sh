#!/bin/bash
# Checks the units in scripts/scheduling with each one's own checker. A checker that is not installed is named and
# passed over; shellcheck and kubernetes-validate come with the dev extra.
set -euo pipefail
cd "$(dirname "$0")/scheduling"

have() {
    command -v "$1" >/dev/null || { echo "not checked: $1 is not installed" >&2 && return 1; }
}

if have systemd-analyze; then
    # It only warns of a misspelt key, and still succeeds.
    complaints=$(systemd-analyze verify ./meshplan-calibrate.{service,timer} 2>&1) || { echo "$complaints" && exit 1; }
    if grep meshplan-calibrate <<<"$complaints"; then exit 1; fi
fi
if have shellcheck; then
    shellcheck meshplan-calibrate.sbatch ../check_scheduling.sh
    grep '^[0-9*]' meshplan-calibrate.cron | cut -d' ' -f6- | shellcheck --shell=sh -
fi
if have kubernetes-validate; then
    kubernetes-validate --strict --quiet meshplan-calibrate.yaml
fi
echo "the scheduling units pass"
