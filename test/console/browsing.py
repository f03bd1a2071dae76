"""Chromium, and the console as a process of its own."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys

from harness import CHECKOUT

CONSOLE = [sys.executable, CHECKOUT / "contrib/console/mqstore-console"]


def environment(**settings):
    """Without the variables that could name a real cluster."""
    inherited = {name: value for name, value in os.environ.items() if name == "PG_CONFIG" or not name.startswith("PG")}
    return {**inherited, **settings}


@contextlib.contextmanager
def running(command, **settings):
    """Yields the link that the command prints. It must then end quietly on Ctrl-C."""
    with subprocess.Popen(command, env=environment(**settings), stdout=subprocess.PIPE, text=True,
                          preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        try:
            yield next(match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=60)
    assert process.returncode == 0


def chromium():
    from selenium import webdriver
    from selenium.webdriver.chrome.service import Service

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
                 "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--no-proxy-server",
                 "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(service=Service(shutil.which("chromedriver")), options=options)


def set_size(browser, width, height=900):
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride",
                            {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False})
