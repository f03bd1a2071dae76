"""The benchmark runs and reports what it measured. No speed is asserted."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from harness import CHECKOUT


def bench(output, *arguments):
    subprocess.run([sys.executable, "-m", "bench", "--output", output, *arguments], cwd=CHECKOUT, check=True,
                   env={**os.environ, "PYTHONPATH": str(CHECKOUT / "test")})
    return (output / "benchmark.md").read_text()


@pytest.mark.extended
def test_quick_mode_measures_and_reports(tmp_path):
    scenarios = {"batch", "batch-jsonb", "batch-socket", "wal-compression", "pull", "operations", "long-transaction",
                 "groups", "bytes"}
    page = bench(tmp_path, "--quick", "--rounds", "1", *scenarios)

    results = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert set(results) == scenarios
    assert all(figure["work"] in page for result in results.values() for figure in result["figures"])
    rates = results["batch"]["figures"][0]["samples"]
    assert {"mqstore", "table", "WAL", "Redis"} <= set(rates)
    assert all(len(rounds) == 1 and rounds[0] > 0 for rounds in rates.values())
    assert {"mqstore", "jsonb table"} <= set(results["batch-jsonb"]["figures"][0]["samples"])
    assert "table, beside it" in ElementTree.parse(tmp_path / "benchmark.svg").getroot().itertext()


def test_bodies_have_the_size_that_the_report_states(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT)
    from bench.workload import CLICKS, ORDERS

    for bodies in (ORDERS, CLICKS):
        assert len(set(bodies.texts)) == 1000
        assert sum(map(len, bodies.texts)) / 1000 == pytest.approx(bodies.size, rel=0.02)
        assert len(bodies.typical) == bodies.size


def test_the_manual_shows_every_loss(tmp_path):
    figures = [("Send", "msg/s", {"mqstore": [200], "table": [100], "Redis": [400]}),
               ("Disk", "B", {"mqstore": [200], "table": [100], "Redis": [400]}),
               ("Many queues", "msg/s", {"many": [50], "few": [100]}), ("As before", "msg/s", {"a": [90], "b": [100]}),
               ("The ceiling", "msg/s", {"WAL": [300], "table": [100]}),
               ("Minor win", "msg/s", {"mqstore": [200], "table": [100]}),
               ("Minor loss", "msg/s", {"mqstore": [50], "table": [100]})]
    (tmp_path / "batch.json").write_text(json.dumps({"figures": [
        {"work": work, "unit": unit, "samples": samples, "targets": [], "is_minor": work.startswith("Minor")}
        for work, unit, samples in figures]}))
    bench(tmp_path, "--report")
    assert [line for line in (tmp_path / "digest.md").read_text().splitlines() if "×" in line] == [
        "| Send | 200 msg/s | 2 × |  | **0.500 ×** |  |", "| Disk | 200 B | **2 ×** |  | 0.500 × |  |",
        "| Minor loss | 50 msg/s | **0.500 ×** |  |  |  |", "| Many queues | 50 msg/s | few | 0.500 × |"]


def test_report_judges_by_the_median_ratio_and_keeps_the_prose(tmp_path):
    figure = {"work": "Send", "unit": "msg/s",
              "samples": {"mqstore": [100, 400, 900], "table": [50, 100, 100], "WAL": [200, 500, 300]},
              "targets": [{"against": "table", "at_least": 4}, {"against": "WAL", "at_least": 1},
                          {"against": "PgQ", "at_least": 5}]}
    (tmp_path / "batch.json").write_text(json.dumps({"figures": [figure]}))
    (tmp_path / "benchmark.md").write_text(f"Before.\n{bench(tmp_path, '--report')}After.\n")

    page = bench(tmp_path, "--report")

    assert page.startswith("Before.\n") and page.endswith("After.\n")
    assert page.count("1 of 3 hold") == 1
    assert "| Send | 400 msg/s (100–900) | table: 100 (50–100) | 4 × (2–9) | ≥ 4 × | yes |" in page
    assert "| WAL: 300 (200–500) | 0.800 × (0.500–3) | ≥ 1 × | **no** |" in page
    assert "| PgQ |  | ≥ 5 × | not measured |" in page
