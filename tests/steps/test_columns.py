"""Which input columns changed, from the table that is read to the words in the reason."""

import mlflow.sklearn
import numpy as np
import pandas as pd
import pytest
from mlflow.models import infer_signature
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

from airflow_labelshift import LoggedPredictions, Monitor
from airflow_labelshift.data import open_files
from airflow_labelshift.data import source as source_module
from airflow_labelshift.data.callables import CallableSource
from airflow_labelshift.decision.rules import without
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.models.scorer import LocalScorer
from airflow_labelshift.stats.columns import ColumnProfile, size_sums
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.stats.summary import BatchSummary, merge_summaries
from airflow_labelshift.steps.scoring import score_holdout, summarize_batch
from tests.support.fraud import SHIFTED, SOURCE
from tests.support.gate_steps import run_gate
from tests.support.shell import labelshift

pytestmark = pytest.mark.versions

FIT_RULES = ("poor fit", "covariate shift", "recent poor fits")
FEATURES = ["delay", "age", "country", "member"]


def draw(rows, share, seed):
    """Every feature predicts the class, so a label shift moves them all."""
    rng = np.random.default_rng(seed)
    label = (rng.random(rows) < share).astype(int)
    country = np.where(rng.random(rows) < 0.2 + 0.4 * label, "FR", rng.choice(["DE", "IT", "ES"], rows))
    return pd.DataFrame(
        {
            "delay": rng.lognormal(1 + label, 0.7),
            "age": rng.normal(40 + 8 * label, 10),
            "country": country,
            "member": (rng.random(rows) < 0.3 + 0.3 * label).astype(float),
            "label": label,
        }
    )


def table(frame):
    return CallableSource(lambda: frame)


@pytest.fixture(scope="module")
def estimator():
    train = draw(2000, SOURCE, 0)
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    return make_pipeline(
        make_column_transformer((codes, ["country"]), remainder="passthrough"),
        HistGradientBoostingClassifier(max_iter=20),
    ).fit(train[FEATURES], train["label"])


@pytest.fixture(scope="module")
def model(estimator, tmp_path_factory):
    folder, signature = tmp_path_factory.mktemp("model") / "m", infer_signature(draw(9, 0.5, 0)[FEATURES])
    mlflow.sklearn.save_model(
        estimator, folder, serialization_format="cloudpickle", pip_requirements=[], signature=signature
    )
    return LocalScorer(folder)


@pytest.fixture(scope="module")
def holdout(model):
    return score_holdout(table(draw(4000, SOURCE, 1)), model, Measurement())


def check(holdout, model, source):
    source = table(source) if isinstance(source, pd.DataFrame) else source
    summary = summarize_batch(source, model, holdout.measurement, columns=holdout.columns)
    return Monitor.from_holdout(holdout).check_summary(summary)


@pytest.mark.parametrize("share", [SOURCE, SHIFTED])
@pytest.mark.parametrize(
    ("column", "spoil", "words"),
    [
        ("delay", lambda values: values * 60, r"delay is about \d\d times its usual size"),
        ("delay", lambda values: values / 1000, r"delay is about 1/[\d,]+ of its usual size"),
        (
            "country",
            lambda values: values.where(values.index % 5 > 1),
            "country is missing in 40% of rows, up from 0%",
        ),
        (
            "country",
            lambda values: values.str.lower(),
            "country has values that the holdout seldom or never had in 100%",
        ),
        ("country", lambda values: "IT", 'country is "IT" in 100% of rows'),
        ("age", lambda values: 35.0, "age is stuck at 35"),
        ("age", lambda values: values + 20, r"age is about 2\d higher than its usual mean"),
        ("member", lambda values: values + 1, "member is about [0-9.]+ higher"),
    ],
)
def test_the_broken_column_is_named_first_and_described(holdout, model, share, column, spoil, words):
    batch = draw(3000, share, 2)

    found = check(holdout, model, batch.assign(**{column: spoil(batch[column])}))

    assert [change.name for change in found.columns] == [column]
    assert pd.Series([str(found.columns[0])]).str.match(words).all(), found.columns[0]


def test_a_pure_label_shift_moves_every_column_and_names_none(holdout, model):
    batches = [draw(3000, share, seed) for seed, share in enumerate(np.linspace(0.02, 0.9, 12), 10)]

    assert [check(holdout, model, batch).columns for batch in batches] == [()] * len(batches)


def test_a_fault_that_the_scores_show_has_its_column_in_the_reason(holdout, model):
    batch = draw(3000, SOURCE, 2)

    found = check(holdout, model, batch.assign(delay=batch["delay"] * 60))

    assert found.action == "investigate"
    assert "Beyond what the class mix explains, delay is about" in found.reason


@pytest.mark.parametrize("segment", [None, "country"])
@pytest.mark.parametrize("off", [(), ("changed column",)])
def test_a_default_value_in_a_quarter_of_the_rows_is_not_corrected_as_a_shift(model, segment, off):
    holdout = score_holdout(table(draw(4000, SOURCE, 1)), model, Measurement(segment=segment))
    monitor, actions = Monitor.from_holdout(holdout), []
    for seed in (2, 3):
        batch = draw(3000, SOURCE, seed)
        batch["delay"] = batch["delay"].where(batch.index % 4 > 0, 12.0)
        summary = summarize_batch(table(batch), model, holdout.measurement, columns=holdout.columns)
        # The scores' own fit is left out, since a fault that it sees never gets this far.
        with without(*FIT_RULES, *off):
            actions.append(monitor.check_summary(summary).action)

    assert actions == (["retrain"] * 2 if off else ["investigate", "keep"])


def test_a_column_that_changed_in_few_rows_does_not_bar_a_large_shift(holdout, model):
    batch = draw(3000, SHIFTED, 2)

    found = check(holdout, model, batch.assign(country=batch["country"].where(batch.index % 25 > 0)))

    assert ([change.name for change in found.columns], found.action) == (["country"], "retrain")


def test_a_sure_but_slight_move_is_not_named(model):
    large = score_holdout(table(draw(60_000, SOURCE, 1)), model, Measurement())
    batch = draw(16_000, SOURCE, 2)

    assert check(large, model, batch.assign(age=batch["age"] + 0.9)).columns == ()


def test_shards_and_chunks_count_as_one_pass_does(holdout, model, tmp_path, monkeypatch):
    batch = draw(3000, SHIFTED, 2)
    for part in range(3):
        batch[part::3].to_parquet(tmp_path / f"{part}.parquet", index=False)
    options = {"measurement": holdout.measurement, "columns": holdout.columns}
    whole = summarize_batch(table(batch), model, **options)

    monkeypatch.setattr(source_module, "_MAX_ROWS", 400)
    parts = [summarize_batch(open_files(str(tmp_path)), model, shard=(at, 4), **options) for at in range(4)]

    merged = merge_summaries(BatchSummary.from_bytes(part.to_bytes()) for part in parts)
    assert merged.columns.counts.tolist() == whole.columns.counts.tolist()
    assert merged.columns.sums == pytest.approx(whole.columns.sums)


def test_no_value_of_under_20_rows_is_stored(model):
    rows = draw(4000, SOURCE, 1)
    rows.loc[:18, "country"], rows.loc[100:119, "country"] = "Nineteenland", "Twentyland"

    stored = score_holdout(table(rows), model, Measurement()).columns.to_bytes()

    slots = {each.name: each for each in ColumnProfile.from_bytes(stored).slots}
    assert set(slots["country"].texts) == {"FR", "DE", "IT", "ES", "Twentyland"}
    assert not set(slots["delay"].edges) & set(rows["delay"])
    assert np.histogram(rows["delay"], [-np.inf, *slots["delay"].edges, np.inf])[0].min() >= 20


def test_the_sums_do_not_give_away_one_rows_value():
    refunds, amounts = np.append(np.zeros(2999), 48_213.57), np.append(np.linspace(1, 2, 2999), 48_213.57)

    assert size_sums(refunds).tolist() == [3000, 0, 0, 0, 0, 0]
    assert size_sums(amounts)[1] == pytest.approx(1.5 * 3000, abs=10)


def named(before, now):
    """What is said of one more column beside logged predictions."""

    def logged(rows, seed, values):
        frame = draw(rows, SOURCE, seed)
        frame = frame.assign(p=frame["delay"] / (frame["delay"] + 8), extra=values)
        return table(frame).with_logged(LoggedPredictions("unused", scores=["p"]))

    holdout = score_holdout(logged(len(before), 1, before), None, Measurement(check_columns=["extra"]))
    return [str(change) for change in check(holdout, None, logged(len(now), 2, now)).columns]


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (["2026-01-01", "2026-01-02"] * 500, ["2026-03-01"] * 1000),
        (["01.01.2026", "02.01.2026"] * 500, ["01.03.2026"] * 1000),
        (np.arange(1000), np.arange(1000, 2000)),
        (["1", "2", "3", None] * 250, [1.0, 2.0, 3.0, None] * 250),
    ],
    ids=["dates", "dotted dates", "running number", "codes read as floats"],
)
def test_what_always_moves_on_or_is_only_typed_otherwise_is_not_named(before, now):
    assert named(before, now) == []


@pytest.mark.parametrize(
    ("before", "now", "words"),
    [
        (["a", "b"] * 500, [["a"]] * 1000, "extra has values that the holdout seldom or never had in 100%"),
        ([0] * 1000, [0] * 85 + [1] * 15, "extra is above"),
        (10**15 + np.arange(1000)[::-1], 10**15 + np.arange(1000, 2000), "extra is above"),
    ],
    ids=["lists", "a flag in few rows", "vast numbers"],
)
def test_an_odd_column_gets_a_true_description(before, now, words):
    (description,) = named(before, now)

    assert description.startswith(words)


def test_the_check_can_be_narrowed_or_switched_off(model):
    def measured(wanted):
        return score_holdout(table(draw(2000, SOURCE, 1)), model, Measurement(check_columns=wanted))

    broken = draw(2000, SOURCE, 2).assign(age=35.0, member=1.0)

    assert check(measured(False), model, broken).columns is None
    assert [change.name for change in check(measured(["age", "delay"]), model, broken).columns] == ["age"]
    with pytest.raises(ConfigurationError, match=r"check_columns names .*height.* the model's inputs are"):
        measured(["height"])


def test_logged_predictions_have_the_columns_that_are_named(estimator):
    def logged(frame):
        frame = frame.assign(p=estimator.predict_proba(frame[FEATURES])[:, 1])
        return table(frame).with_logged(LoggedPredictions("unused", scores=["p"]))

    holdout = score_holdout(logged(draw(3000, SOURCE, 1)), None, Measurement(check_columns=FEATURES))

    found = check(holdout, None, logged(draw(3000, SHIFTED, 2).assign(age=35.0)))

    assert [str(change) for change in found.columns] == ["age is stuck at 35"]


def test_the_command_line_names_the_column_and_keeps_it_as_text(model, tmp_path):
    draw(3000, SOURCE, 1).replace("IT", "<b>IT").to_csv(tmp_path / "holdout.csv", index=False)
    draw(2000, SOURCE, 2).assign(country="<b>IT").to_csv(tmp_path / "batch.csv", index=False)
    line = f"check --holdout {tmp_path}/holdout.csv --target {tmp_path}/batch.csv --label label"
    line += f" --model {model.directory}"

    printed = labelshift(f"{line} --report {tmp_path}/report.html").out

    assert 'country is "<b>IT" in 100% of rows' in printed
    assert "&lt;b&gt;IT" in (page := (tmp_path / "report.html").read_text())
    assert "<b>IT" not in page
    assert [each["name"] for each in labelshift(f"{line} --json").json["columns"]] == ["country"]
    assert labelshift(f"{line} --json --columns age,delay").json["columns"] == []
    assert labelshift(f"{line} --json --no-columns").json["columns"] is None


def test_a_gate_keeps_the_holdouts_counts_for_later_runs(fraud):
    first, second = run_gate(fraud, SHIFTED, 1, promote=False), run_gate(fraud, SOURCE, 2, broken=True)

    assert first.document("fit")["columns"] == []
    assert "amount is stuck at 2.5" in second.result["reason"]
    assert "amount is stuck at 2.5" in second.report()
    assert run_gate(fraud, SOURCE, 3, broken=True, check_columns=False).document("fit")["columns"] is None
