import mlflow
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from tests.support.shell import SOURCE, labelshift, mail, packages_imported_by

CHECK = "check --holdout holdout.csv --target shifted.csv --label kind --json"
TRAIN = mail(3000, SOURCE, seed=0)


def fit(features):
    return LogisticRegression().fit(features, TRAIN["kind"])


def save(model):
    mlflow.sklearn.save_model(model, "model", serialization_format="cloudpickle", pip_requirements=[])


def test_a_models_folder_gives_the_answer_of_its_scores():
    model = fit(TRAIN[["links"]])
    save(model)
    for name in ("holdout.csv", "shifted.csv"):
        rows = pd.read_csv(name)
        rows.assign(own=model.predict_proba(rows[["links"]])[:, 1]).to_csv(name, index=False)

    by_model, by_scores = labelshift(f"{CHECK} --model model"), labelshift(f"{CHECK} --scores own")

    assert by_model.code == 3
    assert by_model.json["weights"] == pytest.approx(by_scores.json["weights"])


def test_a_registered_model_is_found_by_alias_without_airflow(registry, monkeypatch):
    registry.register("spam", fit(TRAIN[["links"]]), TRAIN[["links"]])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", registry.uri)

    code, packages = packages_imported_by(f"{CHECK} --model models:/spam@champion")

    assert (code, "mlflow" in packages, "airflow" in packages) == (3, True, False)


def test_a_missing_alias_is_one_message(registry, monkeypatch):
    registry.register("spam", fit(TRAIN[["links"]]), TRAIN[["links"]])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", registry.uri)

    answer = labelshift(f"{CHECK} --model models:/spam@best")

    assert (answer.code, answer.out) == (1, "")
    assert answer.err.splitlines()[-1].startswith("Error: ")
    assert "best" in answer.err


def test_a_corrected_model_is_warned_about(files):
    save(fit(TRAIN[["links"]]))
    (files / "model" / "labelshift").mkdir()
    (files / "model" / "labelshift" / "correction.json").write_text("{}")

    assert "Warning: This model is already a correction" in labelshift(f"{CHECK} --model model").err


def test_the_period_is_no_feature_of_a_model_without_column_names():
    save(fit(TRAIN[["links"]].to_numpy()))
    mail(2000, SOURCE, seed=1)[["links", "kind"]].to_csv("holdout.csv", index=False)
    mail(2000, 0.6, seed=2)[["links", "kind"]].assign(week=1).to_csv("history.csv", index=False)

    line = "backtest --holdout holdout.csv --history history.csv --label kind --period week --model model"
    [period] = labelshift(f"{line} --json").json["periods"]

    assert period["prevalence"][1] == pytest.approx(0.6, abs=0.04)
