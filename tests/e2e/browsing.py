"""What a person sees of the gates in Airflow's web interface.

With LABELSHIFT_SCREENSHOTS naming a folder, each page is saved there.
"""

import os
import pty
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.e2e import fab
from tests.support.browser import MISPLACED

PAPER = "getComputedStyle(document.body).backgroundColor"
WIDE, PHONE = {"width": 1200, "height": 900}, {"width": 420, "height": 900}


class Visitor:
    """A browser that is signed in to one Airflow. `seen` has the text of each page that it has noted."""

    def __init__(self, browser, url, user, password, **options):
        self.url, self.seen, self.faults = url, SimpleNamespace(), []
        self.page = browser.new_context(viewport=WIDE, **options).new_page()
        self.page.context.set_default_timeout(180_000)
        self.page.goto(url)
        self.page.fill("input[name=username]", user)
        self.page.fill("input[name=password]", password)
        self.page.press("input[name=password]", "Enter")
        self.page.wait_for_selector("a[href$='/plugin/labelshift']")

    def open(self, path="plugin/labelshift"):
        self.page.goto(f"{self.url}/{path}")
        return self.frame()

    def frame(self, selector="h1"):
        frame = self.page.wait_for_selector("iframe[src*='/labelshift/']").content_frame()
        frame.wait_for_selector(selector)
        return frame

    def note(self, name, selector="h1"):
        frame = self.frame(selector)
        setattr(self.seen, name, frame.inner_text("body"))
        self.faults += frame.evaluate(MISPLACED)
        self.photograph(name)
        return frame

    def photograph(self, name, page=None):
        if folder := os.environ.get("LABELSHIFT_SCREENSHOTS"):
            (page or self.page).screenshot(path=Path(folder, f"{name}.png"))

    def answers(self, urls):
        return [(self.page.goto(url).status, self.page.inner_text("body")) for url in urls]


def as_admin(browser, stack):
    login = {
        "username": "admin",
        "password": stack.secrets["MLFLOW_ADMIN_PASSWORD"],
        "origin": stack.mlflow_url,
    }
    password = stack.secrets["AIRFLOW_ADMIN_PASSWORD"]
    return Visitor(browser, stack.airflow_url, "admin", password, http_credentials=login)


def follow_the_approval(admin):
    admin.open()
    admin.note("one").get_by_text("Open the approval").click()
    admin.page.get_by_role("button", name="Reject").wait_for()
    admin.seen.approval = admin.page.inner_text("body")
    admin.photograph("approval")


def follow_the_links(admin):
    page, seen = admin.page, admin.seen
    admin.open()
    admin.note("many").locator("article", has_text="sharded.gate").get_by_text("History").click()
    frame = admin.note("history", "h2")
    with page.context.expect_page() as opened:
        frame.locator("table").get_by_text("MLflow run").click()
    opened.value.get_by_text("Version 2 was promoted").first.wait_for()
    seen.mlflow_run = opened.value.inner_text("body")
    admin.photograph("mlflow", opened.value)
    opened.value.close()
    frame.locator("table").get_by_text("Report").click()
    frame = admin.note("report", "#todo")
    seen.report_url = frame.url
    frame.get_by_text("DAG run").click()
    page.wait_for_url("**/dags/sharded/runs/**")
    seen.dag_run_url = page.url
    page.goto(f"{admin.url}/dags/mapped_models")
    page.click("a[href*='plugin/labelshift-gates']")
    admin.note("tab")
    seen.post_status = page.request.post(seen.report_url).status


def change_the_looks(admin):
    """Choose Airflow's dark theme while the system's is light, and then a phone's width."""
    light = admin.open().evaluate(PAPER)
    admin.page.evaluate("localStorage.setItem('theme', 'dark')")
    admin.seen.papers = light, admin.open().evaluate(PAPER)
    admin.note("dark")
    admin.page.set_viewport_size(PHONE)
    admin.note("phone").locator("article", has_text="sharded.gate").get_by_text("History").click()
    admin.note("phone_history", "h2")
    admin.page.set_viewport_size(WIDE)
    admin.page.evaluate("localStorage.setItem('theme', 'light')")


def run_the_command(admin, stack):
    """Paste a card's command into a terminal that knows nothing of MLflow, and type the password."""
    card = admin.open().locator("article", has_text="The user's own training failed")
    admin.seen.command = card.locator("pre").first.inner_text()
    variables = {
        "PATH": str(Path(sys.executable).parent),
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "HOME": str(stack.folder / "home"),
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    keyboard, terminal = pty.openpty()
    options = {
        "stdin": terminal,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "start_new_session": True,
    }
    with subprocess.Popen(shlex.split(admin.seen.command), env=variables, **options) as command:
        printed = b""
        for prompt, typed in ((b"User name", "admin"), (b"Password", stack.secrets["MLFLOW_ADMIN_PASSWORD"])):
            while prompt not in printed and (more := command.stdout.read1()):
                printed += more
            os.write(keyboard, f"{typed}\n".encode())
        admin.seen.printed = (printed + command.stdout.read()).decode()
    for end in (keyboard, terminal):
        os.close(end)
    admin.open()
    admin.note("answered")


def let_an_mlflow_hang(admin, airflow):
    """Point one connection at a port that takes requests and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        connection = {"conn_type": "mlflow", "host": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        airflow.send("PATCH", "connections/wrong_password", connection_id="wrong_password", **connection)
        admin.open()
        admin.note("hanging")
        admin.open("dags/sharded/plugin/labelshift-gates")
        admin.note("tab_beside_hanging")


def as_others(browser, stack, fab_url, report_url):
    """Return what a user of one DAG is shown, also of another DAG's pages, and what a signed-out one is."""
    analyst = Visitor(browser, fab_url, fab.USER, fab.PASSWORD)
    analyst.open()
    analyst.note("fab")
    paths = ["/labelshift/", "/labelshift/dags/guarded/", report_url.removeprefix(stack.airflow_url)]
    own = analyst.frame().get_by_text("Report", exact=True).get_attribute("href")
    foreign = [
        paths[2].replace("/sharded/", "/guarded/"),
        f"{own.rpartition('/')[0]}/{paths[2].rpartition('/')[2]}",
    ]
    answers = analyst.answers(fab_url + path for path in (own, paths[2], *foreign))
    nobody = browser.new_page()
    refusals = [
        (nobody.goto(url + path).status, nobody.inner_text("body"))
        for url in (stack.airflow_url, fab_url)
        for path in paths
    ]
    return SimpleNamespace(overview=analyst.seen.fab, answers=answers, refusals=refusals)
