"""The program itself: where it listens, and whom it lets in."""

import http.client
import os
import pty
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from browsing import CONSOLE, environment, running
from visiting import TOKEN


def fetch(link, path=None, **headers):
    url = urlsplit(link)
    connection = http.client.HTTPConnection(url.netloc)
    connection.request("GET", path or url.path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def listening_addresses(port):
    lines = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    return [line[1].split(":")[0] for line in lines if line[1].endswith(f":{port:04X}") and line[3] == "0A"]


def test_it_serves_its_link_on_loopback(shared_cluster, dbname, conninfo):
    with running(CONSOLE, **shared_cluster.client_env(dbname)) as link, running([*CONSOLE, conninfo]) as other:
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[\w-]{32}/", link)
        assert listening_addresses(urlsplit(link).port) in (["0100007F"], ["7F000001"])
        status, text = fetch(link)
        assert status == 200 and dbname in text and fetch(other)[0] == 200
        for path in ("/", "/static/console.css", urlsplit(other).path, "/%FF/"):
            assert fetch(link, path) == (403, "Open the link that mqstore-console printed. "
                                              "It is a new one at every start.\n")
        assert fetch(link, Host="localhost:9")[0] == 200
        assert fetch(link, Host="127.0.0.1.example.com")[0] == 403

        taken = subprocess.run([*CONSOLE, conninfo, "--port", str(urlsplit(link).port)], env=environment(),
                               capture_output=True, text=True)
        assert taken.returncode == 1 and "cannot listen on port" in taken.stderr


def test_it_connects_with_the_options_of_psql(shared_cluster, dbname, conninfo):
    server = ["-h", shared_cluster.host, "-p", str(shared_cluster.port)]
    for arguments in ([*server, "-U", "postgres", "-d", dbname], [*server, "-U", "overruled", conninfo]):
        with running([*CONSOLE, *arguments]) as link:
            assert f"postgres on {dbname}" in " ".join(re.sub("<.*?>", " ", fetch(link)[1]).split())


def test_it_names_a_missing_package():
    python, program = CONSOLE
    result = subprocess.run([python, "-S", "-E", program, "--help"], env=environment(), capture_output=True, text=True)
    assert result.returncode == 1 and "python3-psycopg" in result.stderr and "Traceback" not in result.stderr


def test_it_does_not_start_without_its_database(shared_cluster):
    result = subprocess.run([*CONSOLE, "nope"], env=environment(**shared_cluster.client_env()), capture_output=True,
                            text=True)
    assert result.returncode == 1 and '"nope" does not exist' in result.stderr and "Traceback" not in result.stderr


def test_it_asks_for_a_password(cluster, tmp_path):
    cluster.execute("CREATE ROLE ann LOGIN PASSWORD 'her own'")
    cluster.write_file("pg_hba.conf", "local all ann scram-sha-256\nlocal all all trust\n")
    cluster.configure()
    keyboard, terminal = pty.openpty()
    with subprocess.Popen([*CONSOLE, cluster.conninfo(user="ann")], env=environment(PGPASSFILE=str(tmp_path / "none")),
                          stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
                          start_new_session=True) as process:
        try:
            assert process.stderr.read(len("Password: ")) == "Password: "
            os.write(keyboard, b"her own\n")
            assert "ann on" in fetch(next(line.strip() for line in process.stdout if "http://" in line))[1]
        finally:
            process.terminate()
            os.close(keyboard)
            os.close(terminal)


def test_a_change_needs_the_token_and_the_same_origin(console, db, jobs):
    question = console.get("topics/t/groups/g/pause")
    console.open(question.action.replace(TOKEN, "guess"), 403, method="POST")
    for origin in ("http://localhost:8000", "null"):
        console.open(question.action, 403, method="POST", headers={"Origin": origin})
    assert not db.value("SELECT paused FROM mq_groups")
    console.open(question.action, method="POST", headers={"Origin": "http://localhost"})
    assert db.value("SELECT paused FROM mq_groups")

    headers = question.response.headers
    assert "default-src 'none'" in headers["Content-Security-Policy"] and "Set-Cookie" not in headers
