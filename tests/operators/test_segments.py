"""Gates with segments, from files to the model that serves."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.models import infer_signature
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from airflow_labelshift import LateLabels, LoggedPredictions
from airflow_labelshift.data import open_files
from airflow_labelshift.errors import LabelShiftError
from airflow_labelshift.models.scorer import LocalScorer
from tests.support.classifiers import REQUIREMENTS, Bench, python_model
from tests.support.fraud import LABEL
from tests.support.gate_dags import gate_dag
from tests.support.gate_steps import Gate
from tests.support.model_kinds import lightgbm_classifier
from tests.support.regions import knowing_the_region, regions

INPUTS = ["amount", "region"]


def write(fraud, name, rows, columns=INPUTS):
    rows[columns].to_parquet(path := str(fraud.folder / f"{name}.parquet"))
    return path


@pytest.fixture
def regional(fraud):
    """Version 2 is the base, and knows the region."""
    for seed, name in enumerate(("holdout", "train")):
        write(fraud, name, regions(100 * seed), [*INPUTS, LABEL])
    fraud.register(knowing_the_region())
    return fraud


def losses(fraud, version, rows):
    scores = fraud.registry.load(fraud.name, version).predict_proba(rows[INPUTS])[:, 1]
    return {name: log_loss(part[LABEL], scores[part.index]) for name, part in rows.groupby("region")}


@pytest.mark.versions
@pytest.mark.parametrize(
    "options", [{}, {"correction": "adjust", "train": None, "shards": 2}], ids=["retrain", "adjust"]
)
def test_one_region_is_mended_and_the_others_are_left_as_they_were(run_dag, regional, shell, options):
    target = write(regional, "batch", regions(1, north=0.5))

    result = run_dag(gate_dag(regional, target, segment="region", promote=True, gate_id="gate", **options))

    assert result.xcom("promote")["outcome"] == "promoted"
    assert "weights of 1 segment: ['north']" in result.xcom("promote")["reason"]
    assert list(result.xcom("test_shift")["segment_weights"]) == ["north"]
    before, after = (losses(regional, version, regions(2, 20_000, north=0.5)) for version in "23")
    assert after.pop("north") < 0.7 * before.pop("north")
    assert after == pytest.approx(before, rel=0.005)
    (run,) = regional.registry.runs()
    assert not [key for key in run.data.metrics if "north" in key]
    assert (run.data.metrics["segments"], run.data.metrics["moved_segments"]) == (4, 1)
    assert "<h2>Segments by region</h2>" in regional.registry.file(run, "report.html").read_text()
    assert shell("status --json").json["gates"][0]["moved_segments"] == ["north"]
    assert "Moved most north" in " ".join(shell("status").out.split())


def run(fraud, rows, day, **options):
    return Gate(
        fraud, write(fraud, f"day-{day}", rows), day=day, segment="region", adjust=True, **options
    ).run()


def test_a_regions_correction_lasts_needs_its_segment_and_is_withdrawn(regional):
    assert run(regional, regions(1, north=0.5), 1).result["outcome"] == "promoted"
    assert run(regional, regions(2, north=0.5), 2).answer == ("stable", "keep")
    with pytest.raises(LabelShiftError, match=r"has weights for each 'region'.*Pass segment='region'"):
        Gate(regional, write(regional, "plain", regions(3)), day=3).run()

    assert run(regional, regions(3), 3).result["new_version"] == regional.aliases["champion"] == "2"


def test_a_segment_that_is_no_input_is_reported_and_not_corrected_for(fraud):
    known = regions(0)
    write(fraud, "holdout", known, [*INPUTS, LABEL])
    rows = regions(100)
    fraud.registry.register(
        fraud.name, LogisticRegression().fit(rows[["amount"]], rows[LABEL]), rows[["amount"]]
    )

    gate = run(fraud, regions(1, north=0.8), 1)

    assert gate.answer == ("label_shift", "keep")
    assert gate.document("segments")["results"][0]["name"] == "north"
    assert "not one of the model's inputs" in gate.result["reason"]


def test_late_labels_confirm_a_regions_correction(regional):
    first = regions(1, north=0.5).assign(day="day 1")
    labels = LateLabels(write(regional, "labels", first, [*INPUTS, LABEL, "day"]), batch="day")
    waiting = run(regional, first, 1, labels=labels, promote="confirmed")
    assert waiting.result["outcome"] == "challenger"

    second = run(regional, regions(2, north=0.5), 2, labels=labels, promote="confirmed")

    assert (second.result["basis"], second.result["outcome"], regional.aliases["champion"]) == (
        "labels",
        "promoted",
        "3",
    )
    share = first.groupby("region")[LABEL].mean()["north"]
    assert waiting.document("audit")["segments"]["north"]["prevalence"][1] == pytest.approx(share)
    assert run(regional, regions(3, north=0.5), 3, labels=labels).answer == ("stable", "keep")


def test_a_regions_weights_are_taken_back_out_of_logged_scores(regional):
    run(regional, regions(1, north=0.5), 1)
    rows = regions(2, north=0.5)
    rows["served"] = regional.registry.load(regional.name, "3").predict_proba(rows[INPUTS])[:, 1]
    path = write(regional, "log", rows, ["served", "region"])
    log = open_files(path).with_logged(LoggedPredictions(path, scores="served", model_version=3))

    gate = Gate(regional, log, day=2, segment="region", adjust=True).run()

    assert gate.answer == ("stable", "keep")
    (north,) = (each for each in gate.document("segments")["results"] if each["name"] == "north")
    assert north["prevalence"][1] == pytest.approx(0.5, abs=0.05)


def coded(rows):
    return rows[INPUTS].assign(region=rows["region"].map({"north": 1.0, "south": 2.0, "east": 3.0}))


def save_booster(path, X, y):
    mlflow.lightgbm.save_model(
        lightgbm_classifier().fit(X, y), path, signature=infer_signature(X), pip_requirements=REQUIREMENTS
    )


def save_own_code(path, X, y):
    fitted = lightgbm_classifier().fit(X, y)
    model = python_model(lambda frame: fitted.predict_proba(frame))
    mlflow.pyfunc.save_model(
        path, python_model=model, signature=infer_signature(X), pip_requirements=REQUIREMENTS
    )


def save_on_arrays(path, X, y):
    options = {
        "serialization_format": "cloudpickle",
        "pyfunc_predict_fn": "predict_proba",
        "pip_requirements": REQUIREMENTS,
    }
    mlflow.sklearn.save_model(
        lightgbm_classifier().fit(X.to_numpy(), y), path, signature=infer_signature(X), **options
    )


@pytest.mark.parametrize("save", [save_booster, save_own_code, save_on_arrays])
def test_every_form_of_adjusted_model_weights_each_row_by_its_segment(save, tmp_path):
    rows = regions(0, 500)
    X, own = coded(rows), {"2": (0.5, 2.0), "(missing)": (2.0, 0.5)}
    save(tmp_path / "base", X, rows[LABEL])
    bench = Bench(LocalScorer(tmp_path / "base"), tmp_path, (X, rows[LABEL]), segment="region")

    adjusted, _ = bench.adjust({0: 1, 1: 1}, by_segment=own)

    before, after = (model.predict(X).scores for model in (bench.base, adjusted))
    factors = rows["region"].map({"south": 4, "west": 0.25}).fillna(1)
    np.testing.assert_allclose(after[:, 1] / after[:, 0], factors * before[:, 1] / before[:, 0], rtol=1e-6)


def test_the_command_line_answers_by_segment_and_names_stay_text(shell, tmp_path):
    name = '<script>alert("NA")</script>'
    respelled = {"north": name, "south": "NA"}
    regions(0).replace(respelled).to_csv(tmp_path / "holdout.csv", index=False)
    days = [regions(day, north=0.5).replace(respelled).assign(day=day) for day in range(1, 5)]
    pd.concat(days).to_csv(tmp_path / "history.csv", index=False)
    days[0].to_parquet(tmp_path / "batch.parquet")
    files = f"--holdout holdout.csv --label {LABEL} --scores score --segment region"

    checked = shell(f"check {files} --target batch.parquet --json --report check.html")
    replayed = shell(f"backtest {files} --history history.csv --period day --json --report backtest.html")

    assert {key: each["moved"] for key, each in checked.json["segments"].items()} == {
        name: True,
        "NA": False,
        "east": False,
        "west": False,
    }
    assert (checked.code, list(checked.json["segment_weights"])) == (3, [name])
    assert "within segments" in shell(f"check {files} --target batch.parquet").out
    by_segment = replayed.json["segment_loss"]
    assert by_segment[name]["gate"] < 0.8 * by_segment[name]["never"]
    assert by_segment["NA"]["gate"] == pytest.approx(by_segment["NA"]["never"])
    for page in ("check.html", "backtest.html"):
        assert "&lt;script&gt;" in (tmp_path / page).read_text()
        assert "<script>" not in (tmp_path / page).read_text()
    assert "at most 1,000" in shell(f"check {files.replace('region', 'amount')} --target batch.parquet").err
