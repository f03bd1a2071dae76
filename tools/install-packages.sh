#!/bin/bash
# Usage: install-packages.sh [--check] LIST...
#
# Installs whichever Debian packages of the lists are missing, and a PostgreSQL
# server with its headers if $PG_CONFIG leads to none. A list has one name a
# line; @PG@ stands for the major version. --check only names what is missing.
set -euo pipefail

pg_config=${PG_CONFIG:-pg_config}
check_only=false
if [ "${1:-}" = --check ]; then
    check_only=true
    shift
fi

have_server() {
    [ -x "$("$pg_config" --bindir 2>/dev/null)/initdb" ] &&
        [ -f "$("$pg_config" --includedir-server)/postgres.h" ] &&
        [ -f "$("$pg_config" --pgxs)" ]
}

is_installed() {
    dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null | grep -qx installed
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_get() {
    as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 \
        apt-get -q -o DPkg::Lock::Timeout=300 "$@"
}

# The major of the newest server here, else of the one the distribution ships.
debian_major() {
    local major
    major=$(find /usr/lib/postgresql -path '*/bin/initdb' 2>/dev/null | cut -d/ -f5 | sort -n | tail -1)
    [ -n "$major" ] || major=$(apt-cache depends postgresql 2>/dev/null |
        sed -n 's/.*Depends: postgresql-\([0-9]*\)$/\1/p' | head -1)
    echo "${major:-@PG@}"
}

missing_packages() {
    local package
    {
        have_server || printf '%s\n' postgresql-@PG@ postgresql-server-dev-@PG@
        sed 's/#.*//' "$@"
    } | sed "s/@PG@/$(debian_major)/" | sort -u | while read -r package; do
        [ -z "$package" ] || is_installed "$package" || echo "$package"
    done
}

# Debian's server package would create and start a cluster on port 5432.
install_without_cluster() {
    local setting=/etc/postgresql-common/createcluster.d/mqstore-no-cluster.conf
    is_installed postgresql-common || apt_get install -y --no-install-recommends postgresql-common
    as_root mkdir -p "${setting%/*}"
    echo 'create_main_cluster = false' | as_root tee "$setting" >/dev/null
    # shellcheck disable=SC2064
    trap "as_root rm -f $setting" EXIT
    apt_get install -y --no-install-recommends --no-upgrade "$@"
}

# Newer headers would make apt upgrade the installed server, so ask for that server's own.
with_matching_headers() {
    local package version
    for package in "$@"; do
        version=
        if [[ $package == postgresql-server-dev-* ]]; then
            version=$(dpkg-query -W -f '${Version}' "${package/-server-dev/}" 2>/dev/null || true)
        fi
        if [ -n "$version" ] && apt-cache madison "$package" | grep -F " $version " >/dev/null; then
            package+="=$version"
        fi
        echo "$package"
    done
}

# If those are no longer to be had, the upgrade would restart the server's clusters.
refuse_server_upgrade() {
    local upgraded
    upgraded=$(apt-get -s install --no-install-recommends --no-upgrade "$@" |
        sed -n 's/^Inst \(postgresql-[0-9]*\) \[.*/\1/p')
    if [ -n "$upgraded" ]; then
        echo "That would upgrade $upgraded and restart its clusters. When it suits you, run:" >&2
        echo "  apt-get install $*" >&2
        exit 1
    fi
}

if ! command -v dpkg-query >/dev/null || ! command -v apt-get >/dev/null; then
    if have_server && command -v cc >/dev/null && python3 -c 'import psycopg' 2>/dev/null; then
        exit 0
    fi
    echo "Install PostgreSQL 15 or later with its server headers (pg_config on PATH, or set PG_CONFIG)," >&2
    echo "and your system's equivalents of: $(sed 's/#.*//' "$@" | xargs)" >&2
    exit 1
fi

if [ "$pg_config" != pg_config ] && ! have_server; then
    echo "$pg_config leads to no PostgreSQL server with headers" >&2
    exit 1
fi

mapfile -t missing < <(missing_packages "$@")
[ ${#missing[@]} -gt 0 ] || exit 0
echo "Missing packages: ${missing[*]//-@PG@/}" >&2
if $check_only; then
    exit 1
fi
if [ "$(id -u)" != 0 ] && ! command -v sudo >/dev/null; then
    echo "There is no sudo here: have root install them with apt-get." >&2
    exit 1
fi

apt_get update >&2
mapfile -t missing < <(missing_packages "$@")
mapfile -t missing < <(with_matching_headers "${missing[@]}")
refuse_server_upgrade "${missing[@]}"
if printf '%s\n' "${missing[@]}" | grep -qx 'postgresql-[0-9]*'; then
    install_without_cluster "${missing[@]}" >&2
else
    apt_get install -y --no-install-recommends --no-upgrade "${missing[@]}" >&2
fi

# The tests run a PgBouncer of their own, so leave no service that nobody asked for.
if printf '%s\n' "${missing[@]}" | grep -qx pgbouncer && [ -d /run/systemd/system ]; then
    as_root systemctl disable --now pgbouncer >&2
fi
