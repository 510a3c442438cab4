"""Drives the console in Chromium. Each scenario is a script of steps, which share one page and run in order.

    python SCENARIO.py ADDRESS ADMIN_TOKEN [SCREENSHOT_DIR]

It fails on any logged error, policy violation or request to another host. With TIDELOG_TLS_CA it speaks HTTPS.
"""

import json
import os
import shutil
import ssl
import sys
import time
import urllib.request
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

AUTHORITY = os.environ.get("TIDELOG_TLS_CA")
PATIENCE_MS = 15_000
WIDE = {"width": 1360, "height": 860}
QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
]


class Broker:
    """The REST API, for setting the scene and for checking what the console has done."""

    def __init__(self, address, token):
        self.origin = f"{'https' if AUTHORITY else 'http'}://{address}"
        self.token = token
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=AUTHORITY))
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)

    def call(self, method, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {self.token}"}
        request = urllib.request.Request(f"{self.origin}/v1{path}", data, headers, method=method)
        with self.opener.open(request, timeout=PATIENCE_MS / 1000) as answer:
            return json.loads(answer.read() or "null")

    def get(self, path):
        return self.call("GET", path)

    def publish(self, topic, messages):
        return self.call("POST", f"/topics/{topic}/messages", messages)

    def receive(self, subscription):
        [message] = self.call("POST", f"{subscription}/receive", {"max": 1, "wait": "10s"})["messages"]
        return message

    def reject_next(self, subscription, reason):
        self.call(
            "POST", f"{subscription}/reject", {"receipts": [self.receive(subscription)["receipt"]], "reason": reason}
        )


class Console:
    """The browser's page, and everything that it did which it should not have."""

    def __init__(self, page, origin, screenshots):
        self.page = page
        self.origin = origin
        self.screenshots = screenshots
        self.faults = []
        self.expected_error = None
        self.writes = []
        self.dialog = page.get_by_role("dialog")
        self.messages = page.locator("details.message")
        page.on("console", self.on_log)
        page.on("request", self.on_request)
        page.on("pageerror", lambda error: self.faults.append(f"uncaught: {error}"))
        page.on("dialog", self.on_alert)
        page.add_init_script(
            "addEventListener('securitypolicyviolation', (event) => console.error('CSP:', event.violatedDirective))"
        )

    def on_log(self, entry):
        """Chromium logs each failed request, so a step that provokes one names it in `expected_error`."""
        if entry.type == "error" and not (self.expected_error and self.expected_error in entry.text):
            self.faults.append(f"logged: {entry.text} at {entry.location['url']}")

    def on_request(self, request):
        if not request.url.startswith(f"{self.origin}/"):
            self.faults.append(f"request to another host: {request.url}")
        if request.method != "GET":
            self.writes.append(request.url)

    def on_alert(self, alert):
        self.faults.append(f"a script ran: {alert.message}")
        alert.dismiss()

    def visit(self, route):
        """Returns once the console has left the previous page."""
        self.page.evaluate(
            "(hash) => new Promise((done) => { addEventListener('hashchange', () => done()); location.hash = hash })",
            f"#/{route}",
        )

    def click(self, name, within=None):
        (within or self.page).get_by_role("button", name=name, exact=True).click()

    def fill(self, label, text):
        self.page.get_by_label(label, exact=True).fill(text)

    def shows(self, text):
        expect(self.page.get_by_text(text).first).to_be_visible()

    def has_title(self, title):
        expect(self.page.get_by_role("heading", level=1)).to_have_text(title)

    def stat(self, label):
        return self.page.locator(".stat", has=self.page.get_by_text(label, exact=True)).locator(".value")

    def assert_no_markup_from_messages(self):
        expect(self.page.locator("main").locator("img, script, b, i, [onload], [href^=javascript]")).to_have_count(0)

    def photograph(self, name):
        if self.screenshots:
            self.page.screenshot(path=self.screenshots / f"{name}.png")


def opens_the_console(console, broker):
    """The first step of a scenario that is not about signing in."""
    console.page.add_init_script(f"sessionStorage.setItem('tidelog.token', {json.dumps(broker.token)})")
    console.page.goto(broker.origin)
    console.has_title("Cluster")


def run(step, console, broker):
    began = time.monotonic()
    console.expected_error = None
    try:
        step(console, broker)
        assert not console.faults, "the browser reported faults"
    except Exception:
        print(f"FAILED {step.__name__} at {console.page.url}", *console.faults, sep="\n", file=sys.stderr)
        console.photograph("failure")
        raise
    print(f"ok {step.__name__} ({time.monotonic() - began:.1f} s)", flush=True)


def main(steps):
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    address, token, *screenshots = sys.argv[1:]
    chromium = shutil.which("chromium") or sys.exit("chromium is not on the PATH")
    # Nothing but the broker resolves, so what the flags leave of Chromium's own traffic goes nowhere.
    only_the_broker = f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {address.rpartition(':')[0]}"
    broker = Broker(address, token)
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET_CHROMIUM, only_the_broker])
        # Chromium takes no file of authorities. The calls of `broker` verify the same certificate.
        page = browser.new_page(viewport=WIDE, ignore_https_errors=bool(AUTHORITY))
        page.set_default_timeout(PATIENCE_MS)
        console = Console(page, broker.origin, screenshots and Path(*screenshots))
        for step in steps:
            run(step, console, broker)
        browser.close()
