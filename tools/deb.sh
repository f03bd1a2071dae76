#!/bin/bash
# Usage: deb.sh VERSION DIR
#
# Builds postgresql-MAJOR-mqstore and mqstore-console in DIR from the archive that dist.sh left there.
set -euo pipefail
umask 022

version=$1
output=$(realpath "$2")
major=$("${PG_CONFIG:-pg_config}" --version | sed 's/^PostgreSQL \([0-9]*\).*/\1/')
maintainer="${DEBFULLNAME:-$(id -un)} <${DEBEMAIL:-$(id -un)@localhost}>"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tar -xzf "$output/mqstore-$version.tar.gz" -C "$work"
cd "$work/mqstore-$version"

cp -r tools/debian debian
echo "$major" >debian/pgversions
sed -i "/^Source:/a Maintainer: $maintainer" debian/control.in
cat >debian/changelog <<END
mqstore ($version-1) unstable; urgency=medium

  * Built from mqstore-$version.tar.gz.

 -- $maintainer  $(date -R)
END

unset MAKEFLAGS MAKELEVEL
export PG_SUPPORTED_VERSIONS=$major
pg_buildext updatecontrol
dpkg-buildpackage --build=binary --no-sign >&2
cp "$work"/*.deb "$output"
ls "$output/mqstore-console_$version"-1_all.deb
ls "$output/postgresql-$major-mqstore_$version"-1_*.deb
