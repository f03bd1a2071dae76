"""tools/install-packages.sh, against stand-ins for apt on a machine whose server is a minor release behind."""

import os
import subprocess

import pytest
from harness import CHECKOUT

STAND_INS = {
    "pg_config": "exit 1",
    "find": "echo /usr/lib/postgresql/15/bin/initdb",
    "sudo": 'exec "$@"',
    "dpkg-query": 'case "$*" in *Version*postgresql-15) printf 15.1 ;; *postgresql-15) echo installed ;; esac',
    "apt-cache": 'for version in $VERSIONS; do echo "$2 | $version | mirror"; done',
    "apt-get": '''case "$*" in
        -s*=15.1*) ;;
        -s*) echo 'Inst postgresql-15 [15.1] (15.2)' ;;
        *install*) echo "installing $*" ;;
    esac''',
}


@pytest.fixture
def install(tmp_path):
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    return lambda versions: subprocess.run([CHECKOUT / "tools/install-packages.sh", os.devnull], text=True,
                                           env={"PATH": f"{tmp_path}:/usr/bin:/bin", "VERSIONS": versions},
                                           capture_output=True)


def test_the_headers_are_those_of_the_installed_server(install):
    result = install("15.2 15.1")
    assert result.returncode == 0, result.stderr
    assert result.stderr.endswith(" postgresql-server-dev-15=15.1\n")


def test_the_server_is_not_upgraded_when_those_are_gone(install):
    result = install("15.2")
    assert result.returncode == 1
    assert "would upgrade postgresql-15" in result.stderr and "installing" not in result.stderr
