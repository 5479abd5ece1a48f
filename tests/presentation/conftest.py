import json
import os
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import hurdlemix as hm

FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
# Chromium reads its commands from descriptor 3 and answers on 4; the shell redirects the two pipes.
REDIRECTION = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'


@pytest.fixture(scope="session")
def salamander_fit():
    with warnings.catch_warnings(action="ignore", category=hm.FitWarning):
        return hm.fit("count ~ spp + mined + cover + (1 | site)", hm.datasets.salamanders())


@pytest.fixture(autouse=True)
def close_figures():
    pyplot.close("all")  # tests of other modules may have left figures open
    yield
    pyplot.close("all")


@pytest.fixture(scope="session")
def trial():
    """Two arms of 30 people, seen at unequally spaced weeks; the arms diverge over time."""
    rng = np.random.default_rng(3)
    person, week = np.arange(240) // 4, np.tile([0, 1, 4, 12], 60)
    mean = np.exp(1.5 - 0.08 * week * (person % 2) + rng.normal(0, 0.4, 60)[person])
    y = rng.gamma(3, mean / 3) * (rng.random(240) < 0.75)
    arm = np.where(person % 2, "treated", "control")
    return pd.DataFrame({"y": y, "week": week, "arm": arm, "person": person, "w": 1 + np.arange(240) % 3})


class Browser:
    """Headless Chromium, driven through its DevTools pipe."""

    def __init__(self, process):
        self.process, self.events, self.message_id, self.buffer = process, [], 0, b""

    def send_command(self, method, session=None, **params):
        self.message_id += 1
        message = {"id": self.message_id, "method": method, "params": params} | (
            {"sessionId": session} if session else {}
        )
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        return self.wait_until(lambda reply: reply.get("id") == self.message_id)["result"]

    def wait_until(self, predicate):
        while True:
            while b"\0" not in self.buffer:
                chunk = self.process.stdout.read1(1 << 20)
                assert chunk, "Chromium stopped"
                self.buffer += chunk
            raw, self.buffer = self.buffer.split(b"\0", 1)
            self.events.append(json.loads(raw))
            if predicate(self.events[-1]):
                return self.events[-1]

    def open_page(self, path):
        """Load a file, and return the requested URLs, the logged errors, and a function that evaluates a script."""
        target = self.send_command("Target.createTarget", url="about:blank")["targetId"]
        session = self.send_command("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        for domain in ("Network", "Page", "Log"):
            self.send_command(f"{domain}.enable", session)
        self.send_command("Page.setLifecycleEventsEnabled", session, enabled=True)
        self.events.clear()
        loader = self.send_command("Page.navigate", session, url=path.as_uri())["loaderId"]

        def is_idle(event):
            params = event.get("params", {})
            return params.get("name") == "networkIdle" and params.get("loaderId") == loader

        if not any(map(is_idle, self.events)):
            self.wait_until(is_idle)

        def evaluate_script(script):
            return self.send_command("Runtime.evaluate", session, expression=script, returnByValue=True)["result"][
                "value"
            ]

        def collect_params(method):
            return [event["params"] for event in self.events if event.get("method") == method]

        requests = [each["request"]["url"] for each in collect_params("Network.requestWillBeSent")]
        return requests, [each["entry"]["text"] for each in collect_params("Log.entryAdded")], evaluate_script


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None or sys.platform == "win32":
        pytest.skip("Chromium is not on PATH")
    command = [program, *FLAGS.split(), "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += ["--remote-debugging-pipe", f"--user-data-dir={tmp_path_factory.mktemp('profile')}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    with subprocess.Popen(
        ["sh", "-c", REDIRECTION, "sh", *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
