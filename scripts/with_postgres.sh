#!/usr/bin/env bash
# Runs a command beside a throwaway PostgreSQL server, whose URL it gets as MESHPLAN_TEST_POSTGRES.
#     scripts/with_postgres.sh pytest tests/storage
set -euo pipefail

programs=$(pg_config --bindir)
folder=$(mktemp -d)

server() {
    if [ "$(id -u)" = 0 ]; then # PostgreSQL refuses to run as root
        (cd "$folder" && runuser -u nobody -- "$programs/$1" "${@:2}")
    else
        "$programs/$1" "${@:2}"
    fi
}

stop() {
    server pg_ctl --pgdata "$folder/data" --mode immediate stop >/dev/null || true
    rm -rf "$folder"
}

if [ "$(id -u)" = 0 ]; then chown nobody "$folder"; fi
trap stop EXIT
server initdb --pgdata "$folder/data" --username meshplan --auth trust --encoding UTF8 --no-locale --no-sync >/dev/null
# Only a socket in the private folder: no port to clash over, and no other user can connect.
server pg_ctl --pgdata "$folder/data" --log "$folder/log" --options "-k $folder -h '' -F" --wait start >/dev/null
MESHPLAN_TEST_POSTGRES="postgresql://meshplan@/postgres?host=$folder" "$@"
