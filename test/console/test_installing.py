"""Installed from the archive or its Debian package, the console runs without the checkout."""

import os
import shutil
import subprocess
import urllib.request

import pytest
from browsing import running
from harness import CHECKOUT

pytestmark = pytest.mark.extended


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def from_archive(source, root):
    # The operator's machine need not have a server's headers.
    run("make", "install-console", "PG_CONFIG=false", "PREFIX=/usr", f"DESTDIR={root}", cwd=source)


def from_deb(source, root):
    run("make", "deb", cwd=source)
    package, = source.glob("build/mqstore-console_*_all.deb")
    depends = run("dpkg-deb", "--field", package, "Depends", cwd=source)
    assert "python3-flask" in depends and "postgresql" not in depends
    run("dpkg-deb", "--extract", package, root, cwd=source)


@pytest.mark.parametrize("install", [from_archive, from_deb])
def test_installed_console(install, tmp_path, conninfo, jobs):
    run("tar", "-xzf", run("tools/dist.sh", "source", tmp_path, cwd=CHECKOUT), cwd=tmp_path)
    install(tmp_path / "source", tmp_path / "root")
    shutil.rmtree(tmp_path / "source")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with running([tmp_path / "root/usr/bin/mqstore-console", conninfo], PYTHONPATH="") as link:
        assert b"has 3 dead letters" in opener.open(link).read()
        assert b"class Chart" in opener.open(link + "static/chart.js").read()
    assert not list(tmp_path.rglob("__pycache__"))
