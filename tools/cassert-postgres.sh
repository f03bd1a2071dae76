#!/bin/bash
# Usage: cassert-postgres.sh
#
# Prints the pg_config of a server with --enable-cassert, which it builds beside
# the staged builds the first time, from the source package of the Debian server
# that $PG_CONFIG names. The machine's apt sources and lists stay as they are.
set -euo pipefail
umask 022

home=$("$(dirname "$0")/stage.sh" --home)
major=$("${PG_CONFIG:-pg_config}" --version | sed 's/^PostgreSQL \([0-9]*\).*/\1/')
package=postgresql-$major
version=$(dpkg-query -W -f '${source:Version}' "$package")
# Without "postgresql" in the prefix, configure would add it to every directory.
prefix=$home/postgresql-cassert-$version
work=$prefix.build

private_apt() {
    apt-get -q -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts="$work/sources" \
        -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache" "$@"
}

# The machine's lists that name a repository with the server's package.
source_lists() {
    grep -rlFs -f <(apt-cache madison "$package" | awk '{print $5}') /etc/apt/sources.list /etc/apt/sources.list.d
}

# Copies of them, with their keys, ask for sources in place of binaries.
fetch_source() {
    local list
    mkdir -p "$work/sources" "$work/lists/partial" "$work/cache"
    for list in $(source_lists); do
        sed -E 's/^deb[[:space:]]/deb-src /; s/^Types:.*/Types: deb-src/' "$list" >"$work/sources/${list##*/}"
    done
    private_apt update
    private_apt source --download-only "$package=$version"
    dpkg-source --extract ./*.dsc source
}

build() {
    ./configure --quiet --prefix="$prefix" --enable-cassert --enable-debug --with-lz4 --with-zstd --with-icu \
        --without-readline CFLAGS=-O1
    make -s -j "$(nproc)" world-bin
    make -s install-world-bin
}

exec 9>"$prefix.lock"
flock 9
if [ ! -e "$prefix/complete" ]; then
    echo "Building PostgreSQL $version with assertions, in $work" >&2
    unset MAKEFLAGS MAKELEVEL
    rm -rf "$prefix" "$work"
    mkdir "$work"
    cd "$work"
    fetch_source >&2
    cd source
    build >&2
    cd /
    rm -rf "$work"
    touch "$prefix/complete"
fi
echo "$prefix/bin/pg_config"
