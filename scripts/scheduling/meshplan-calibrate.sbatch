#!/bin/bash
#SBATCH --job-name=meshplan-calibrate
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --time=00:30:00
#SBATCH --dependency=singleton
#
# Submit it from an environment that has meshplan on its PATH and MESHPLAN_DB set: a PostgreSQL URL, as SQLite's
# locks do not hold across the hosts of a shared file system. For a weekly run, put this in `scrontab -e`:
#   #SCRON --gpus=1 --cpus-per-task=8 --time=00:30:00
#   17 3 * * 0 MESHPLAN_DB=postgresql://HOST/DATABASE bash -l /path/to/meshplan-calibrate.sbatch
# It fails with code 4 while a table that is far from the last waits for --accept.
set -euo pipefail

: "${MESHPLAN_DB:?set it to the database that your plans are in}"
meshplan calibrate --if-older-than 6d --fail-if-waiting
meshplan replan
