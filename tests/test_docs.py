"""The code in the README and the manual runs, and what they list is what there is."""

import inspect
import json
import re

import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import airflow_labelshift
from airflow_labelshift import operators
from airflow_labelshift.decision.rules import Rule
from airflow_labelshift.tracking.batch_run import Tag
from tests.support.classifiers import save_sklearn
from tests.support.fraud import LABEL, SHIFTED, SOURCE, draw
from tests.support.manual import PAGES, ROOT, as_built, in_reference
from tests.support.model_kinds import KINDS
from tests.support.shell import labelshift


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page].read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", as_built(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


# The tutorial needs a folder and an Airflow of its own, which test_tutorial.py gives it.
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "tutorial.md"])
def test_python_examples_run(page):
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})


def test_the_dag_in_the_readme_corrects_a_shift_once_labels_confirm_it(fraud, run_dag):
    (code,), names = blocks("README.md", "python"), {}
    days = {
        day: draw(3000, SHIFTED, seed=10 + day).assign(payment_id=range(3000 * day, 3000 * (day + 1)))
        for day in (1, 2)
    }
    for day, rows in days.items():
        (folder := fraud.folder / "scored" / f"day=2026-01-0{day}").mkdir(parents=True)
        rows.drop(columns=LABEL).to_parquet(folder / "part.parquet")
    exec(code.replace("s3://ml/fraud", str(fraud.folder)), names)

    assert run_dag(names["dag"]).state == "success"
    assert fraud.aliases == {"champion": "1", "champion-challenger": "2"}
    (folder := fraud.folder / "chargebacks").mkdir()
    frauds = days[1].loc[days[1][LABEL] == 1, ["payment_id", LABEL]]
    frauds.assign(reported_at="2026-01-02").to_parquet(folder / "part.parquet")

    assert run_dag(names["dag"], day=2).state == "success"
    assert fraud.aliases == {"champion": "2", "champion-previous": "1"}


@pytest.mark.parametrize(
    "line", [line for page in PAGES for line in "".join(blocks(page, "sh")).splitlines()]
)
def test_shell_examples_find_a_shift(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = draw(2000, SOURCE, seed=0)
    features = train.drop(columns=LABEL)
    model = LogisticRegression().fit(features, train[LABEL])
    save_sklearn(model, "model", features)
    tables = {
        "holdout": draw(2000, SOURCE, seed=1),
        "batch": draw(2000, SHIFTED, seed=2).drop(columns=LABEL),
        "history": pd.concat(draw(500, SHIFTED, seed=day).assign(day=day) for day in (3, 4, 5)),
    }
    for name, rows in tables.items():
        rows.assign(score=model.predict_proba(rows[features.columns])[:, 1]).to_csv(
            f"{name}.csv", index=False
        )

    answer = labelshift(line.removeprefix("labelshift "))

    assert answer.code == (3 if " check " in line else 0), answer.err
    assert "label_shift" in answer.out


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_table_of_models_is_the_one_that_is_tested():
    rows = [f"| {kind.name} | {kind.format} | {kind.retrain} | {kind.adjust} |\n" for kind in KINDS]

    assert PAGES["models.md"].read_text().endswith("|---|\n" + "".join(rows))


def test_every_rule_has_a_row():
    assert [rule for rule in Rule if f"| {rule} |" not in PAGES["rules.md"].read_text()] == []


@pytest.mark.parametrize("name", [*airflow_labelshift.__all__, *operators.__all__, "ApproveModelOperator"])
def test_every_argument_is_described_in_the_reference(name):
    value = getattr(airflow_labelshift if name in airflow_labelshift.__all__ else operators, name)
    shown = [each for page in PAGES.values() for each, _ in in_reference(page)]
    assert value in shown or inspect.getmodule(value) in shown

    parameters = inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters.values()
    names = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    entry = r"(?m)^(:param {0}:|(\w+, )*{0}(, \w+)*$)"

    assert {each for each in names if not re.search(entry.format(each), inspect.getdoc(value))} == set()


def test_every_tag_metric_and_file_is_in_the_manual():
    page, sample = PAGES["stored-files.md"].read_text(), ROOT / "tests" / "formats" / "v1"
    metrics = json.loads((sample / "tags.json").read_text())["runs"][-1]["metrics"]
    names = {file.name for file in sample.glob("day-*/*.json")}
    names |= {re.sub(r"/(\d|(?:serving|candidate|baseline)_.*)$", "/<", key) for key in metrics}

    assert {name for name in names if f"`{name}" not in page} == set()
    assert set(Tag) <= set(as_built(PAGES["stored.md"]).split())
