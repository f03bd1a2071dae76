"""`make psql`: a prompt on a throwaway cluster that has the extension."""

import os
import signal
import subprocess
import sys

from harness import Cluster, stage


def main() -> int:
    with Cluster(installation=stage(asserts=False)) as cluster:
        cluster.start().execute("CREATE EXTENSION mqstore")
        print("A throwaway cluster with mqstore; it is removed when psql exits.\n"
              f"Files:           {cluster.store}\n"
              f"Another session: psql -h {cluster.host} -p {cluster.port} -U postgres\n"
              "Begin with:      SELECT mq_create_topic('orders');\n", flush=True)
        # Ctrl-C is psql's, to cancel a query.
        signal.signal(signal.SIGINT, lambda *_: None)
        env = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        return subprocess.call([cluster.installation.bindir / "psql", cluster.conninfo()], env=env)


if __name__ == "__main__":
    sys.exit(main())
