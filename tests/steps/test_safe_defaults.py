"""Models and rows that default settings once misread."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from airflow_labelshift import LoggedPredictions
from airflow_labelshift.data import open_files
from airflow_labelshift.errors import LabelShiftError, ModelError
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.steps.scoring import score_holdout
from tests.support.classifiers import HOLDOUT, TRAIN, Bench, save_function
from tests.support.fraud import LABEL, SHIFTED, SOURCE, draw
from tests.support.gate_steps import Gate, run_gate


def test_a_correction_that_lost_its_mark_is_known_by_its_probabilities(fraud):
    run_gate(fraud, SHIFTED, 1)
    refit, copy = fraud.registry.load("fraud", "2"), LogisticRegression()
    vars(copy).update({name: value for name, value in vars(refit).items() if name.endswith("_")})
    fraud.registry.register("fraud", copy, draw(10, SOURCE, 1).drop(columns=LABEL))

    with pytest.raises(ModelError, match="same probabilities as models:/fraud/2"):
        run_gate(fraud, SHIFTED, 2, source_prevalence=SOURCE)

    fraud.register()
    assert run_gate(fraud, SHIFTED, 3).result["outcome"] == "promoted"


def test_a_batch_that_is_stored_in_another_zone_is_no_shift(fraud):
    def timed(seed):
        rows = draw(3000, SOURCE, seed)
        hours = np.where(rows.pop("velocity") > 1, 2, 14)
        return rows.assign(at=pd.Timestamp("2026-01-05", tz="America/New_York") + pd.to_timedelta(hours, "h"))

    timed(1).to_parquet(fraud.train)
    timed(2).to_parquet(fraud.holdout)
    by_hour = FunctionTransformer(lambda rows: rows.assign(at=rows["at"].dt.hour < 5))
    fraud.register(make_pipeline(by_hour, LogisticRegression()))
    batch = timed(2).drop(columns=LABEL)
    batch.assign(at=batch["at"].dt.tz_convert("UTC")).to_parquet(path := fraud.folder / "batch.parquet")

    for day in (1, 2):
        gate = Gate(fraud, str(path), day=day).run()
        assert gate.document("weights")["prevalence"][1] == pytest.approx(SOURCE, abs=0.01)


def test_unnamed_scores_are_not_adjusted_on_a_log_until_their_order_is_stated(tmp_path):
    fitted, (X, y) = LogisticRegression().fit(*TRAIN), HOLDOUT
    base = save_function(
        lambda rows: fitted.predict_proba(rows)[:, 1], tmp_path / "base", input_example=X[:5]
    )
    bench = Bench(base, tmp_path, HOLDOUT)
    pd.DataFrame({"p": fitted.predict_proba(X)[:, 1], "label": np.where(y, "fraud", "genuine")}).to_parquet(
        path := tmp_path / "log.parquet"
    )
    log = open_files(path).with_logged(LoggedPredictions(str(path), scores={"fraud": "p"}))

    def adjusted(**stated):
        bench.holdout = score_holdout(log, None, Measurement(**stated))
        bench.shared = {"rows": log, "holdout": bench.holdout}
        return bench.adjust({"fraud": 3, "genuine": 1}, states_order=bool(stated))[0]

    with pytest.raises(ModelError, match="which class each of its scores is for"):
        adjusted()
    assert (adjusted(positive_class="fraud").predict(X).scores > base.predict(X).scores).all()


def test_reversed_costs_are_refused_before_the_holdout_is_stored_though_it_was_scored_before(fraud):
    run_gate(fraud, SOURCE, 1, positive_class=0)
    gate = Gate(fraud, fraud.batch(SOURCE), day=2, positive_class=0, costs=[[0, 1], [20, 0]])

    with pytest.raises(LabelShiftError, match=r"a missed 0 costs 1.*Swap the two"):
        gate.run()

    assert "labelshift.key.holdout" not in gate.record.data.tags
