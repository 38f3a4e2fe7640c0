#!/usr/bin/env bash
# Runs the tests in .venv, which it creates if need be.
# Arguments go to pytest; without any, the slow tests are left out.
# A test that needs torch, Dask, PostgreSQL, Chromium or a training framework is skipped without it, and says so.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! [ -x .venv/bin/pytest ]; then
    python3 -m venv .venv
    .venv/bin/pip install --quiet -e '.[dev]'
fi
[ $# -gt 0 ] || set -- -m "not slow"
unset PYTHONDONTWRITEBYTECODE  # or each process that a test starts compiles meshplan anew
PATH="$PWD/.venv/bin:$PATH" OMP_NUM_THREADS=1 exec pytest -n 2 --dist loadfile "$@"
