import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix

from airflow_labelshift import Monitor, Policy
from tests.support.shell import SOURCE, labelshift, mail

CHECK = "check --holdout holdout.csv --label kind"
SHIFTED = f"{CHECK} --target shifted.csv --json"


@pytest.mark.parametrize(
    ("batch", "verdict", "code"),
    [
        (mail(2000, SOURCE, seed=2), "stable", 0),
        (mail(20_000, 0.23, seed=2), "negligible", 0),
        (mail(2000, 0.6, seed=2), "label_shift", 3),
        (mail(2000, 0.6, seed=2).assign(p_spam=0.5), "other_shift", 4),
        (mail(8, 0.5, seed=2), "inconclusive", 4),
        (mail(0, 0.5, seed=2), "inconclusive", 4),
    ],
)
def test_each_verdict_has_its_exit_code_in_every_form_of_output(files, batch, verdict, code):
    batch.to_parquet("batch.parquet")
    line = f"{CHECK} --target batch.parquet --scores p_spam"

    as_json, as_table = labelshift(f"{line} --json"), labelshift(f"{line} --report report.html")

    assert (as_json.code, as_json.json["verdict"]) == (code, verdict)
    assert as_table.code == code
    assert as_table.out.startswith(f"Verdict: {verdict} ")
    assert as_json.json["reason"] in as_table.out
    assert f'<code id="verdict">{verdict}</code>' in (files / "report.html").read_text()


def test_json_holds_the_true_mix_and_the_monitors_figures():
    answer = labelshift(f"{SHIFTED} --scores p_ham,p_spam").json

    holdout, batch = pd.read_csv("holdout.csv"), pd.read_csv("shifted.csv")
    scores = ["p_ham", "p_spam"]
    expected = Monitor(holdout["kind"], holdout[scores], policy=Policy(horizon=1)).check(batch[scores])
    joint = confusion_matrix(holdout["kind"], holdout["guess"], normalize="all")
    assert (answer["schema_version"], answer["classes"]) == (1, ["ham", "spam"])
    assert answer["prevalence_low"][1] < 0.6 < answer["prevalence_high"][1]
    assert answer["sigma_min"] == pytest.approx(np.linalg.svd(joint, compute_uv=False).min())
    assert answer["pvalue"] == pytest.approx(expected.test.pvalue, rel=1e-6, abs=0)
    for name in ("weights", "prevalence"):
        for field in (name, f"{name}_low", f"{name}_high"):
            assert answer[field] == pytest.approx(getattr(expected.estimate, field))


def test_the_table_gives_each_class_before_and_now():
    *_, ham, spam, figures = labelshift(f"{CHECK} --target shifted.csv --scores p_spam").out.splitlines()

    assert [row.split()[:2] for row in (ham, spam)] == [["ham", "80.0%"], ["spam", "20.0%"]]
    assert float(spam.split()[2].rstrip("%")) == pytest.approx(60, abs=3)
    assert figures.startswith("batch 2,000 rows, holdout 3,000 rows, sigma_min 0.")


def test_a_fault_that_leaves_the_mean_score_alone_gets_one_answer(files):
    batch = mail(2000, SOURCE, seed=2)
    batch.assign(p_spam=batch["p_spam"].mean()).to_parquet("batch.parquet")
    line = f"{CHECK} --target batch.parquet --scores p_spam"

    printed = labelshift(line).out

    assert labelshift(f"{line} --json").json["pvalue"] > 0.05
    assert printed.startswith("Verdict: other_shift")
    assert printed.endswith("; p < 0.0001 in a test that some class mix fits the scores\n")


@pytest.mark.parametrize(
    "columns",
    [
        "--scores p_spam",
        "--scores p_ham --positive-class ham",
        "--scores p_spam,p_ham --classes spam,ham",
        "--scores p_spam --prediction guess",
        "--prediction guess",
    ],
)
def test_every_way_to_name_the_predictions_finds_the_mix(columns):
    answer = labelshift(f"{SHIFTED} {columns}")

    shares = dict(zip(answer.json["classes"], answer.json["prevalence"], strict=True))
    assert shares["spam"] == pytest.approx(0.6, abs=0.04)
    assert (answer.code, "Warning" in answer.err) == (3, False)


@pytest.mark.parametrize("columns", ["p_ham", "p_spam,p_ham"])
def test_scores_in_the_wrong_order_are_refused_unless_the_order_is_stated(columns):
    answer = labelshift(f"{SHIFTED} --scores {columns}")

    assert (answer.code, answer.out) == (1, "")
    assert "Read as ['spam', 'ham'], it gets 8" in answer.err
    assert labelshift(f"{SHIFTED} --scores {columns} --classes ham,spam").json["classes"] == ["ham", "spam"]


def test_scores_that_are_high_throughout_are_not_in_the_wrong_order():
    rows = pd.read_csv("holdout.csv")
    rows.assign(p_spam=0.5 + rows["p_spam"] / 2).to_csv("high.csv", index=False)

    answer = labelshift(
        "check --holdout high.csv --target high.csv --label kind --scores p_spam --threshold 0.75"
    )

    assert answer.code == 0, answer.err


@pytest.mark.parametrize(
    ("names", "classes"), [(("2", "10"), [2, 10]), (("007", "cat"), ["007", "cat"]), ((0.0, 1.0), [0, 1])]
)
def test_labels_keep_their_form_and_numbers_sort_as_numbers(names, classes):
    holdout = pd.read_csv("holdout.csv")
    holdout["kind"] = holdout["kind"].map(dict(zip(("ham", "spam"), names, strict=True)))
    holdout.to_csv("holdout.csv", index=False)

    answer = labelshift(f"{SHIFTED} --scores p_ham,p_spam").json

    assert answer["classes"] == classes
    assert answer["prevalence"][1] == pytest.approx(0.6, abs=0.03)


@pytest.mark.parametrize("target", ["parts", "'parts/*.jsonl'"])
def test_a_folder_or_a_glob_is_one_batch(files, target):
    (files / "parts").mkdir()
    batch = pd.read_csv("shifted.csv")
    for name, part in (("a", batch[:700]), ("b", batch[700:])):
        part.to_json(f"parts/{name}.jsonl", orient="records", lines=True, double_precision=15)

    answer = labelshift(f"{CHECK} --target {target} --scores p_spam --json").json

    assert answer["prevalence"] == pytest.approx(labelshift(f"{SHIFTED} --scores p_spam").json["prevalence"])


def test_a_refusal_names_the_reader_option_that_mends_it():
    pd.read_csv("shifted.csv").assign(città="Forlì").to_csv("shifted.csv", encoding="cp1252", index=False)

    refused = labelshift(f"{SHIFTED} --scores p_spam")

    assert refused.code == 1
    assert "reader option encoding" in refused.err
    assert "--option NAME=VALUE" in refused.err
    assert labelshift(f"{SHIFTED} --scores p_spam --option encoding=cp1252").code == 3


def test_a_rebalanced_holdout_needs_the_source_prevalence():
    mail(3000, 0.5, seed=1).to_csv("holdout.csv", index=False)
    line = f"{CHECK} --target quiet.csv --scores p_spam --json"

    unstated = labelshift(line).json
    assert (unstated["verdict"], "source_prevalence" in unstated["reason"]) == ("inconclusive", True)
    assert labelshift(f"{line} --source-prevalence 0.2").json["verdict"] == "stable"
    assert labelshift(f"{line} --source-prevalence 0.8,0.2").json["verdict"] == "stable"


def test_the_policy_and_the_threshold_reach_the_gate():
    line = f"{SHIFTED} --scores p_spam"
    holdout = pd.read_csv("holdout.csv")
    recall = (holdout["p_spam"][holdout["kind"] == "spam"] >= 0.1).mean()

    assert labelshift(f"{line} --min-gain 0.9").json["verdict"] == "negligible"
    assert labelshift(f"{line} --alpha 0.01").json["figures"]["evidence_threshold"] == 100
    assert "of the Brier score" in labelshift(f"{line} --metric brier").json["reason"]
    assert "of the cost" in labelshift(f"{line} --costs [[0,1],[2,0]]").json["reason"]
    cut = labelshift(f"{line} --threshold 0.1").json
    assert cut["figures"]["estimated_recall"] == pytest.approx(recall, abs=0.01)


def test_repeated_rows_of_one_entity_count_once():
    for name, rows, repeats in (("holdout", 3000, 1), ("quiet", 100, 50)):
        frame = mail(rows, SOURCE, seed=rows).rename_axis("sender").reset_index()
        pd.concat([frame] * repeats).to_csv(f"{name}.csv", index=False)

    figures = labelshift(f"{CHECK} --target quiet.csv --scores p_spam --entity sender --json").json["figures"]

    assert figures["rows"] == 5000
    assert figures["effective_rows"] == pytest.approx(100, rel=0.3)
