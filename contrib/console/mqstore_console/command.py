"""The command line: check the connection, print the link, and serve until interrupted."""

import argparse
import getpass
import logging
import secrets
import socket
import sys
from typing import Optional, Sequence

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from werkzeug.serving import make_server

from .app import create_app
from .database import Database
from .explain import Explained, explain

LOOPBACK = "127.0.0.1"


def parse(argv: Optional[Sequence[str]]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="mqstore-console", add_help=False,
        description="Shows a database's topics in your browser, with your privileges.",
        epilog="PGHOST, PGUSER, PGSERVICE, ~/.pgpass and libpq's other settings apply as they do to psql.")
    parser.add_argument("database", nargs="?", default="", help="a database's name, a connection string or a URI")
    parser.add_argument("-d", dest="dbname", metavar="DATABASE", help="the same, as for psql")
    parser.add_argument("-h", dest="host", help="the server's host or socket directory")
    parser.add_argument("-p", dest="server_port", metavar="PORT", help="the server's port")
    parser.add_argument("-U", dest="user", help="the role to connect as")
    parser.add_argument("--port", type=int, default=0, help=f"its own port on {LOOPBACK} (default: any free one)")
    parser.add_argument("--timeout", type=float, default=15, metavar="SECONDS",
                        help="the limit for each query (default: %(default)s)")
    parser.add_argument("--help", action="help", help="show this help and exit")
    options = parser.parse_args(argv)
    if options.database and options.dbname:
        parser.error("name the database once")
    if not 0 <= options.port <= 65535:
        parser.error("--port must be between 0 and 65535")
    if not 0.1 <= options.timeout <= 3600:
        parser.error("--timeout must be between 0.1 and 3600 seconds")
    return options


def conninfo_of(options: argparse.Namespace) -> str:
    """As in psql, a connection string overrules the options."""
    name = options.database or options.dbname or ""
    is_conninfo = "=" in name or name.startswith(("postgresql://", "postgres://"))
    named = conninfo_to_dict(name) if is_conninfo else {"dbname": name or None}
    return make_conninfo(**{"host": options.host, "port": options.server_port, "user": options.user, **named})


def open_database(conninfo: str, timeout: float) -> Database:
    """Tries the connection once, and asks for a password if the server wants one."""
    database = Database(conninfo, timeout)
    try:
        database.connect().close()
    except psycopg.OperationalError as error:
        if not (error.pgconn and error.pgconn.needs_password and sys.stdin.isatty()):
            raise
        database = Database(make_conninfo(database.conninfo, password=getpass.getpass()), timeout)
    with database.session():
        return database


def main(argv: Optional[Sequence[str]] = None) -> int:
    options = parse(argv)
    try:
        database = open_database(conninfo_of(options), options.timeout)
        listener = socket.create_server((LOOPBACK, options.port))
    except (psycopg.Error, Explained) as error:
        explanation = explain(error)
        print(f"mqstore-console: {explanation.title}\n{explanation.detail or explanation.remedy}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"mqstore-console: cannot listen on port {options.port}: {error.strerror}", file=sys.stderr)
        return 1

    # The log of requests would repeat the token, and what was searched for.
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    token = secrets.token_urlsafe(24)
    with listener:
        port = listener.getsockname()[1]
        server = make_server(LOOPBACK, port, create_app(database, token), threaded=True, fd=listener.fileno())
        print(f"The console is at\n\n    http://{LOOPBACK}:{port}/{token}/\n\n"
              "Whoever has this link on this machine acts with your privileges. Ctrl-C ends it.", flush=True)
        server.serve_forever()
    return 0
