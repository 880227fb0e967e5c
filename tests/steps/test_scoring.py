from dataclasses import replace

import mlflow.sklearn
import numpy as np
import pandas as pd
import pytest
from mlflow.models import infer_signature
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from airflow_labelshift import LoggedPredictions
from airflow_labelshift.data import open_files
from airflow_labelshift.data import source as source_module
from airflow_labelshift.data.callables import CallableSource
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.models.scorer import LocalScorer
from airflow_labelshift.stats.estimate import estimate_from_summary, estimate_shift
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.stats.summary import BatchSummary, merge_summaries
from airflow_labelshift.steps.scoring import read_features, score_holdout, score_labelled, summarize_batch

CLASSES = ("007", "101", "cat")
FEATURES = ["x", "y", "shop"]


def draw(rows, shares, seed):
    rng = np.random.default_rng(seed)
    label = rng.choice(3, rows, p=shares)
    return pd.DataFrame(
        {
            "x": rng.normal(2.0 * (label == 1)),
            "y": rng.normal(2.0 * (label == 2)),
            "shop": np.where(rng.random(rows) < 0.2 + 0.3 * label, "01", "1"),
            "label": np.array(CLASSES)[label],
            "customer": rng.integers(0, rows // 3 + 1, rows),
        }
    )


HOLDOUT = draw(1500, [0.4, 0.3, 0.3], 1)
BATCH = draw(6000, [0.7, 0.2, 0.1], 2)


def save(estimator, folder, **options):
    mlflow.sklearn.save_model(
        estimator, folder, serialization_format="cloudpickle", pip_requirements=[], **options
    )
    return LocalScorer(folder)


def table(frame):
    return CallableSource(lambda: frame)


def logged(frame, **columns):
    return table(frame).with_logged(LoggedPredictions("unused", **columns))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(source_module, "_MAX_ROWS", 700)


@pytest.fixture(scope="module")
def estimator():
    train = draw(1500, [0.4, 0.3, 0.3], 0)
    encode = make_column_transformer((OneHotEncoder(), ["shop"]), remainder="passthrough")
    return make_pipeline(encode, LogisticRegression()).fit(train[FEATURES], train["label"])


@pytest.fixture(scope="module")
def model(estimator, tmp_path_factory):
    return save(
        estimator, tmp_path_factory.mktemp("model") / "m", signature=infer_signature(HOLDOUT[FEATURES])
    )


@pytest.fixture(scope="module")
def holdout(model):
    return score_holdout(table(HOLDOUT), model, Measurement(label="label"))


def write(frame, path):
    if path.suffix == ".parquet":
        frame.to_parquet(path, row_group_size=500)
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False, sep=";", decimal=",")
    else:
        frame.to_json(path, orient="records", lines=True, double_precision=15)
    return open_files(path)


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".jsonl"])
def test_streaming_gives_what_scikit_learn_gives_in_memory(tmp_path, suffix, model, estimator):
    holdout = score_holdout(write(HOLDOUT, tmp_path / f"holdout{suffix}"), model, Measurement(label="label"))
    summary = summarize_batch(
        write(BATCH.iloc[:, ::-1], tmp_path / f"batch{suffix}"), model, holdout.measurement
    )

    scores = estimator.predict_proba(BATCH[FEATURES])
    assert holdout.classes == CLASSES
    assert (
        holdout.counts.tolist()
        == confusion_matrix(estimator.predict(HOLDOUT[FEATURES]), HOLDOUT["label"]).tolist()
    )
    assert summary.moments.counts.tolist() == np.bincount(scores.argmax(axis=1)).tolist()
    np.testing.assert_allclose(summary.moments.mean, scores.mean(axis=0), rtol=1e-10)
    np.testing.assert_allclose(summary.moments.covariance, np.cov(scores.T, bias=True), rtol=1e-8)


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".jsonl"])
def test_a_class_has_its_usual_spelling_in_every_format(tmp_path, suffix):
    labels = ["fraudé"] * 40 + ["FRAUDÉ", "fraude\u0301"] + ["genuine"] * 40 + [" genuine ", "GENUINE"]
    rows = pd.DataFrame({"label": labels, "p": [0.25] * 42 + [0.75] * 42})
    source = write(rows, tmp_path / f"holdout{suffix}").with_logged(LoggedPredictions("", scores="p"))

    holdout = score_holdout(source, None, Measurement(label="label"))

    assert holdout.classes == ("fraudé", "genuine")
    assert holdout.counts.tolist() == [[42, 0], [0, 42]]


@pytest.mark.parametrize("count", [2, 5, 20])
def test_shards_merge_to_the_in_memory_estimate(tmp_path, count, model, holdout, estimator):
    source = write(BATCH, tmp_path / "batch.parquet")
    parts = [
        summarize_batch(source, model, holdout.measurement, shard=(index, count)) for index in range(count)
    ]
    merged = merge_summaries(BatchSummary.from_bytes(part.to_bytes()) for part in parts)

    scores = estimator.predict_proba(BATCH[FEATURES])
    expected = estimate_shift(HOLDOUT["label"], estimator.predict_proba(HOLDOUT[FEATURES]), scores)
    gap = np.abs(estimate_from_summary(holdout, merged).prevalence - expected.prevalence)
    assert merged.moments.counts.tolist() == np.bincount(scores.argmax(axis=1)).tolist()
    assert (gap < np.sqrt(np.diag(expected.covariance)) / 4).all()


def test_an_empty_batch_is_a_summary_of_no_rows(tmp_path, model, holdout):
    assert summarize_batch(write(BATCH[:0], tmp_path / "batch.csv"), model, holdout.measurement).rows == 0


def test_repeated_entities_count_for_less(tmp_path, model, holdout):
    rows = BATCH[:1000].assign(customer=range(1000))
    source = write(pd.concat([rows] * 5), tmp_path / "batch.csv")
    summary = summarize_batch(source, model, replace(holdout.measurement, entity="customer"))
    assert summary.moments.design_effect == pytest.approx(5, rel=0.15)


def test_a_model_without_column_names_gets_neither_label_nor_entity(tmp_path):
    estimator = LogisticRegression().fit(HOLDOUT[["x", "y"]].to_numpy(), HOLDOUT["label"])
    model = save(estimator, tmp_path / "m")
    columns = ["label", "x", "customer", "y"]
    holdout = score_holdout(table(HOLDOUT[columns]), model, Measurement(label="label", entity="customer"))
    summary = summarize_batch(table(BATCH[columns]), model, holdout.measurement)
    np.testing.assert_allclose(
        summary.moments.mean, estimator.predict_proba(BATCH[["x", "y"]].to_numpy()).mean(0)
    )


def test_labelled_rows_and_training_rows(tmp_path, model, holdout, estimator):
    source = write(
        BATCH.assign(label=BATCH["label"].replace("cat", " Cat"), weight=0.5), tmp_path / "rows.csv"
    )
    expected = [CLASSES.index(label) for label in BATCH["label"]]

    labels, predictions = score_labelled(source, model, holdout.measurement)
    assert labels.tolist() == expected
    np.testing.assert_allclose(predictions.scores, estimator.predict_proba(BATCH[FEATURES]))

    frame, labels, *_ = read_features(source, model, holdout.measurement, extra=["weight"])
    assert labels.tolist() == expected
    pd.testing.assert_frame_equal(frame, BATCH[FEATURES].assign(weight=0.5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda f: f.assign(label=f["label"].mask(f.index.isin([9, 900]))),
            "missing in 2 of 1,500 rows.*line 11",
        ),
        (
            lambda f: f.assign(label=f["label"].replace("cat", "dog")),
            r"holdout.csv: .*\['dog'\].*'007', '101', 'cat'",
        ),
        (lambda f: f[f["label"] != "cat"], r"no rows of \['cat'\]"),
        (lambda f: f.drop(columns="shop"), "holdout.csv has no column 'shop'"),
        (lambda f: f[:0], "no rows in .*holdout.csv"),
    ],
)
def test_a_bad_holdout_is_named(tmp_path, model, change, message):
    with pytest.raises(DataError, match=message):
        score_holdout(write(change(HOLDOUT), tmp_path / "holdout.csv"), model, Measurement(label="label"))


LOG = pd.DataFrame(
    {"y": [2, 2, 10, 10], "p2": [0.9, 0.4, 0.3, 0.2], "p10": [0.1, 0.6, 0.7, 0.8], "said": [2, 10, 10, 10]}
)


@pytest.mark.parametrize(
    "scores", ["p10", ["p2", "p10"], {10: "p10", 2: "p2"}, {"2": "p2"}, {10: "p10"}, "both"]
)
def test_logged_scores_need_no_model(scores):
    source = logged(LOG.assign(both=LOG[["p2", "p10"]].to_numpy().tolist()), scores=scores)
    holdout = score_holdout(source, None, Measurement(label="y"))
    assert holdout.counts.tolist() == [[1, 0], [1, 2]]
    np.testing.assert_allclose(summarize_batch(source, None, holdout.measurement).moments.mean, [0.45, 0.55])


def test_the_threshold_cuts_the_batch_as_it_cut_the_holdout():
    source = logged(LOG, scores="p10")
    holdout = score_holdout(source, None, Measurement(label="y", threshold=0.75))
    assert summarize_batch(source, None, holdout.measurement).moments.counts.tolist() == [3, 1]


@pytest.mark.parametrize(
    ("suffix", "kind", "classes"), [(".csv", str, (2, 10)), (".jsonl", str, ("10", "2"))]
)
def test_without_a_model_only_untyped_labels_become_numbers(tmp_path, suffix, kind, classes):
    source = write(LOG.astype({"y": kind, "said": kind}), tmp_path / f"log{suffix}")
    holdout = score_holdout(
        source.with_logged(LoggedPredictions("unused", prediction="said")), None, Measurement(label="y")
    )
    assert holdout.classes == classes
    assert np.trace(holdout.counts) == 3


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (table(LOG), ConfigurationError, "needs a model"),
        (
            logged(LOG, scores={2: "p2", 3: "p10"}),
            ConfigurationError,
            r"\[2, 3\], but the classes are \[2, 10\]",
        ),
        (
            logged(LOG.assign(p10=[0.1, np.nan, 0.2, 0.3]), scores="p10"),
            DataError,
            "missing in 1 of 4 rows.*row 2",
        ),
        (logged(LOG.assign(p10=[1, 2, 3, 40]), scores="p10"), DataError, r"<lambda>\(\): .* hold 40"),
        (
            logged(LOG.assign(p10=[[1.0], [0.5, 0.5], [1.0], [1.0]]), scores="p10"),
            DataError,
            "lists .* one length",
        ),
    ],
)
def test_bad_logs(source, error, message):
    with pytest.raises(error, match=message):
        score_holdout(source, None, Measurement(label="y"))
