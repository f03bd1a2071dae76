"""Installed from the archive, the Debian package or a git clone, the README's example runs."""

import os
import re
import subprocess

import pytest
from harness import CHECKOUT, Installation

pytestmark = pytest.mark.extended


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, umask=0o022)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def make_file(target):
    """Runs a target that prints, last, the file that it made."""
    return run("make", "-s", target, cwd=CHECKOUT).splitlines()[-1]


def build_and_install(source, root):
    run("make", "-j2", cwd=source)
    run("make", "install", f"DESTDIR={root}", cwd=source)


def from_archive(root, work):
    run("tar", "-xzf", make_file("dist"), cwd=work)
    (source,) = work.glob("mqstore-*")
    build_and_install(source, root)


def from_deb(root, work):
    package = make_file("deb")
    name = run("dpkg-deb", "--field", package, "Package", cwd=work)
    server = re.fullmatch(r"(postgresql-\d+)-mqstore", name)[1]
    assert server in run("dpkg-deb", "--field", package, "Depends", cwd=work).split(", ")
    run("dpkg-deb", "--extract", package, root, cwd=work)
    assert {path.name for path in root.glob(f"usr/share/{name}/prometheus/*")} == {"alerts.yaml", "queries.yaml"}
    assert (root / f"usr/share/doc/{name}/docs/monitoring.md").exists()


def from_git(root, work):
    run("git", "clone", CHECKOUT.as_uri(), "clone", cwd=work)
    build_and_install(work / "clone", root)


@pytest.mark.parametrize("install", [from_archive, from_deb, from_git])
def test_readme_example_runs(install, scratch, tmp_path, make_cluster):
    root = scratch / "root"
    installation = Installation(run("tools/stage.sh", "--bare", root, cwd=CHECKOUT))
    assert not list(root.rglob("mqstore*"))
    install(root, tmp_path)
    assert {"mqstore_citus.control", "mqstore_citus--1.1.sql"} <= {path.name for path in root.rglob("mqstore*")}

    cluster = make_cluster(installation=installation, tiny=False, extension=False)
    for example in re.findall(r"^```sql\n(.*?)^```", (CHECKOUT / "README.md").read_text(), re.DOTALL | re.MULTILINE):
        cluster.psql(example)
    assert cluster.value("SELECT sum(messages) FROM mq_topics") > 0
    version = cluster.value("SELECT extversion FROM pg_extension WHERE extname = 'mqstore'")
    assert f"default_version = '{version}'" in (CHECKOUT / "mqstore.control").read_text()
