#!/bin/bash
# Usage: stage.sh [--asserts] [--faults] [--cflags FLAGS] [--bare DIR] [--home]
#
# Builds the extension outside the checkout, installs it in a private copy of
# the PostgreSQL installation that $PG_CONFIG names, and prints that copy's bin
# directory. PostgreSQL finds its files relative to its executable, so the copy
# needs only the programs; the rest is symbolic links.
#
#   --asserts   compile the assertions in, which any server can run
#   --faults    compile the fault points in
#   --cflags    more compiler and linker flags (default: $MQSTORE_CFLAGS)
#   --bare DIR  only make a copy without the extension, to be used as DESTDIR
#   --home      only print the directory that holds this user's builds
set -euo pipefail
umask 022

checkout=$(cd "$(dirname "$0")/.." && pwd)
pg_config=${PG_CONFIG:-pg_config}
cflags=${MQSTORE_CFLAGS:-}
asserts=
faults=
bare=

# Not in the checkout: root's servers run as another user, who may not see it.
home=${TMPDIR:-/tmp}/mqstore-$(id -u)
mkdir -p "$home"
if [ -L "$home" ] || [ ! -O "$home" ]; then
    echo "$home belongs to somebody else: set TMPDIR" >&2
    exit 1
fi

while [ $# -gt 0 ]; do
    case $1 in
        --asserts) asserts=-DUSE_ASSERT_CHECKING ;;
        --faults) faults=-DMQ_FAULT_POINTS ;;
        --cflags) cflags=$2 && shift ;;
        --bare) bare=$2 && shift ;;
        --home) echo "$home" && exit ;;
        *) echo "unknown option $1" >&2 && exit 2 ;;
    esac
    shift
done

pg_config=$(command -v "$pg_config")
bindir=$("$pg_config" --bindir)
sharedir=$("$pg_config" --sharedir)
pkglibdir=$("$pg_config" --pkglibdir)
version=$("$pg_config" --version | sed 's/^PostgreSQL \([0-9]*\).*/\1/')
if [ "$version" -lt 15 ]; then
    echo "mqstore needs PostgreSQL 15 or later, and $pg_config is of $version: set PG_CONFIG" >&2
    exit 1
fi

link_entries() {
    mkdir -p "$2"
    find "$1/" -mindepth 1 -maxdepth 1 ! -name 'mqstore*' ! -name extension ! -name bitcode \
        -exec ln -sfn -t "$2" {} +
}

is_relocated() {
    [ "$("$1$bindir/pg_config" --sharedir)" -ef "$1$sharedir" ]
}

copy_installation() {
    local root=$1
    mkdir -p "$root$bindir"
    find "$bindir/" -maxdepth 1 \( -name 'pg_*' -o -name postgres -o -name initdb -o -name psql \
        -o -name pgbench -o -name createdb -o -name dropdb -o -name vacuumdb \) \
        -exec cp -L -t "$root$bindir" {} +
    link_entries "$pkglibdir" "$root$pkglibdir"
    link_entries "$sharedir" "$root$sharedir"
    link_entries "$sharedir/extension" "$root$sharedir/extension"
    if ! is_relocated "$root"; then
        python3 "$checkout/tools/relocate.py" "$root" "$bindir" "$sharedir" "$pkglibdir"
    fi
    if ! is_relocated "$root"; then
        echo "a copy of $bindir still uses $sharedir: this PostgreSQL cannot be relocated" >&2
        exit 1
    fi
}

# A copy, not VPATH, which would pick up objects that a plain make left in the checkout.
copy_sources() {
    local list
    list=$(cd "$checkout" && find Makefile mqstore*.control src sql tools/include -type f \
        \( -name '*.[ch]' -o -name 'mqstore*' -o -name Makefile \) ! -name '*.o' | sort)
    if [ "$list" != "$(cat "$1/sources" 2>/dev/null)" ]; then
        rm -rf "$1"
        mkdir -p "$1"
        echo "$list" >"$1/sources"
    fi
    while read -r file; do
        cmp -s "$checkout/$file" "$1/$file" || install -D -m 644 "$checkout/$file" "$1/$file"
    done <<<"$list"
}

run_make() {
    env -u MAKEFLAGS -u MAKELEVEL make -s -C "$work/build" PG_CONFIG="$pg_config" \
        COPT="$cflags $asserts $faults" "$@" >&2
}

if [ -n "$bare" ]; then
    copy_installation "$bare"
    echo "$bare$bindir"
    exit
fi

# A new copy once the server is upgraded or gains an extension.
identity=$(echo "$checkout $bindir $(stat -L -c %Y "$bindir/postgres" "$sharedir/extension") $cflags" |
    cksum | cut -d' ' -f1)
work=$home/pg$version-$identity${asserts:+-asserts}${faults:+-faults}
mkdir -p "$work"
exec 9>"$work/lock"
flock 9

[ -e "$work/installed" ] || copy_installation "$work/root"
copy_sources "$work/build"
if [ ! -e "$work/installed" ] || [ -n "$(find "$work/build" -type f -newer "$work/installed")" ]; then
    echo "Building mqstore for PostgreSQL $version${asserts:+, with assertions}${faults:+, with fault points}" >&2
    run_make -j "$(nproc)"
    run_make install DESTDIR="$work/root"
    touch "$work/installed"
fi
echo "$work/root$bindir"
