"""The pg_regress and isolation suites, through `make installcheck` as a packager runs them."""

import os
import subprocess

from harness import CHECKOUT


def test_installcheck(make_cluster, tmp_path):
    cluster = make_cluster(tiny=False, extension=False)
    # Results go to the working directory, which should not be the checkout.
    for name in ("Makefile", "mqstore.control", "sql", "expected", "test"):
        (tmp_path / name).symlink_to(CHECKOUT / name)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PG", "MAKE"))}
    result = subprocess.run(["make", "installcheck", f"PG_CONFIG={os.environ.get('PG_CONFIG', 'pg_config')}"],
                            cwd=tmp_path, env={**env, **cluster.client_env()}, capture_output=True, text=True)
    diffs = "".join(path.read_text() for path in tmp_path.glob("**/regression.diffs"))
    assert result.returncode == 0, f"results are in {tmp_path}\n{result.stdout}{result.stderr}{diffs}"

    ran = {path.stem for results in ("results", "output_iso/results") for path in (tmp_path / results).glob("*.out")}
    inputs = [*CHECKOUT.glob("sql/*.sql"), *CHECKOUT.glob("test/isolation/specs/*.spec")]
    assert ran == {path.stem for path in inputs if "--" not in path.name}
