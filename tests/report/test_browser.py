"""The report in headless Chromium, alone and where people meet it: in MLflow's artifact view."""

import re
from functools import partial

import pytest

from airflow_labelshift.gate.player import Labelling
from airflow_labelshift.report.headline import lasting_reason
from airflow_labelshift.report.page import render_report
from tests.support import reports
from tests.support.browser import MISPLACED, chromium
from tests.support.fraud import SHIFTED, SOURCE, Fraud
from tests.support.gate_steps import run_gate

pytestmark = pytest.mark.slow

PHONE = {"width": 360, "height": 700}
CASES = {
    **{verdict: partial(reports.for_verdict, verdict) for verdict in reports.VERDICTS},
    "10 long names": partial(reports.many_classes, 10, name="W" * 60 + "{}"),
    "100 classes": partial(reports.many_classes, 100),
    "rare class": reports.rare_class,
    "hostile names": reports.eventful_month,
    "late labels": reports.mended_by_labels,
}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 600, "height": 500}) as page:
        yield page


@pytest.mark.parametrize("case", CASES)
def test_alone_it_fits_a_narrow_pane_and_asks_for_nothing(page, tmp_path, case):
    documents, file, events = CASES[case](), tmp_path / "report.html", []
    file.write_text(render_report(documents), encoding="utf-8")
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))  # such as a request that was blocked
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))

    page.goto(file.as_uri())

    assert page.inner_text("#verdict") == documents.verdict.verdict
    assert page.inner_text("#reason") == lasting_reason(documents.verdict)
    points = page.locator("#points").bounding_box()
    assert points["y"] + points["height"] < 500, "what moved and what was done must need no scrolling"
    assert page.evaluate(MISPLACED) == []
    assert events == [file.as_uri()]
    page.set_viewport_size(PHONE)
    assert page.evaluate(MISPLACED) == []


def test_it_follows_a_dark_theme(page):
    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        style = page.evaluate(
            "(({color, backgroundColor}) => [color, backgroundColor])(getComputedStyle(document.body))"
        )
        return [sum(map(int, re.findall(r"\d+", colour))) / 3 for colour in style]

    page.set_content(render_report(reports.for_verdict("stable")))

    (ink, paper), (dark_ink, dark_paper) = brightness("light"), brightness("dark")
    assert max(ink, dark_paper) < 50 < 200 < min(paper, dark_ink)


def test_the_status_pages_fit_a_phone(page, registry, shell, tmp_path):
    waiting, broken = Fraud(registry, name="fraud"), Fraud(registry, name="credit")
    for day in (1, 2):
        last = run_gate(waiting, SHIFTED, day, gate_id="daily_scoring.label_shift.fraud", promote=False)
        run_gate(broken, SOURCE, day, gate_id="daily_scoring.label_shift.credit", broken=True)
    page.set_viewport_size(PHONE)

    for name in ("", "fraud"):
        shell(f"status {name} --report {tmp_path}/page.html")
        page.goto((tmp_path / "page.html").as_uri())
        assert "labelshift promote" in page.inner_text("body")
        assert page.evaluate(MISPLACED) == []
    page.set_content(last.report())
    assert page.evaluate(MISPLACED) == []


def test_a_backtest_fits_a_pane(page):
    story = [([0.8, 0.2], reports.more_positives)] * 6
    page.set_viewport_size({"width": 760, "height": 500})

    page.set_content(reports.backtest_page(reports.backtest(story, labelling=Labelling())))

    assert page.locator("#shares .timeline path.band").bounding_box()["width"] > 400
    assert page.evaluate(MISPLACED) == []
    page.set_viewport_size(PHONE)
    assert page.locator("#periods .wide").evaluate("table => table.scrollWidth <= table.clientWidth")


@pytest.mark.parametrize("case", ["label_shift", "100 classes"])
def test_it_reads_in_mlflows_artifact_view(page, mlflow_server, case):
    from mlflow import MlflowClient

    documents, client = CASES[case](), MlflowClient(mlflow_server)
    run = client.create_run(client.create_experiment(f"report: {case}")).info
    client.log_text(run.run_id, render_report(documents), "labelshift/report.html")
    page.set_viewport_size({"width": 1400, "height": 900})
    page.set_default_timeout(120_000)

    page.goto(
        f"{mlflow_server}/#/experiments/{run.experiment_id}/runs/{run.run_id}/artifacts/labelshift/report.html"
    )

    report = page.wait_for_selector("iframe[sandbox]").content_frame()
    assert report.inner_text("#reason") == lasting_reason(documents.verdict)
    assert report.locator("#shares td svg").first.is_visible()
    assert report.evaluate(MISPLACED) == []
