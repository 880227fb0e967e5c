import numpy as np
import pandas as pd
import pytest

from airflow_labelshift import Monitor
from airflow_labelshift.errors import DataError
from airflow_labelshift.segment_keys import segment_key
from airflow_labelshift.stats.predictions import Measurement, as_predictions
from airflow_labelshift.stats.segments.harms import harms_on_labels
from airflow_labelshift.stats.segments.profile import shrink
from airflow_labelshift.stats.segments.rows import as_segments, segment_name
from airflow_labelshift.stats.summary import BatchSummary, merge_summaries, summarize
from tests.support.fraud import LABEL
from tests.support.regions import RATES, check, monitor_of, regions


def summary_of(rows):
    return summarize(as_predictions(Measurement((0, 1)), scores=rows["score"]).by(rows["region"]))


@pytest.mark.parametrize(
    ("key", "spellings"),
    [
        ("7", [7, 7.0, np.int8(7), "7", " 7.00"]),
        ("007", ["007"]),
        ("7.5", [7.5, "7.5"]),
        ("1", [True, np.True_, "true", "TRUE", 1, 1.0, "1"]),
        ("NA", ["NA"]),
        ("2024-01-01", ["2024-01-01", pd.Timestamp("2024-01-01"), np.datetime64("2024-01-01")]),
        ("(missing)", ["", "  "]),
    ],
)
def test_the_gate_and_an_adjusted_model_spell_a_segment_alike(key, spellings):
    assert {str(segment_name(each)) for each in spellings} == set(map(segment_key, spellings)) == {key}


def test_dates_are_named_alike_at_any_precision_and_blurred_ids_are_refused():
    assert as_segments(np.array(["2024-01-01"], "M8[ns]"), 1).keys == ("2024-01-01",)
    with pytest.raises(DataError, match="Store the column as text"):
        as_segments([2.0**60, np.nan], 2)


def test_totals_merge_exactly_and_keep_a_bounded_fair_sample():
    rows = regions(1, sizes={"north": 300_000, "west": 500}).sample(frac=1, random_state=0)
    parts = (summary_of(rows[start : start + 40_000]).to_bytes() for start in range(0, len(rows), 40_000))

    totals = merge_summaries(map(BatchSummary.from_bytes, parts)).segments

    expected = rows.groupby("region")["score"].agg(["size", "sum"]).loc[list(totals.segments.names)]
    np.testing.assert_allclose(np.c_[totals.rows, totals.sums[:, 1]], expected)
    sample = pd.Series(totals.sample.scores[:, 1]).groupby(
        np.array(totals.segments.names)[totals.segments.codes]
    )
    assert sample.size()["west"] == 500
    assert len(totals.sample) == pytest.approx(100_000, rel=0.02)
    assert sample.mean()["north"] == pytest.approx(0.1, abs=0.003)


def test_over_a_thousand_segments_are_refused_in_one_part_or_across_parts():
    rows = regions(1, 300).assign(region=range(1200))
    with pytest.raises(DataError, match=r"at least 1,200 segments.*at most 1,000"):
        summary_of(rows)
    with pytest.raises(DataError, match="at most 1,000"):
        merge_summaries([summary_of(rows[:600]), summary_of(rows[600:])])


def test_a_mean_is_drawn_to_the_others_only_as_far_as_they_are_alike():
    random, rows = np.random.default_rng(0), np.full((200, 1), 25.0)
    noise = random.normal(0, 0.2, (200, 1))
    for spread in (0.05, 0.2, 1):
        truth = random.normal(0, spread, (200, 1))
        found = shrink(truth + noise, rows, np.ones((200, 1)))
        # The normal model's posterior, had the spread been known.
        own = spread**2 / (spread**2 + 0.04)
        assert np.polyfit((truth + noise)[:, 0], found.mean[:, 0], 1)[0] == pytest.approx(own, abs=0.12)
        assert np.mean(np.abs(found.mean - truth) < 1.96 * np.sqrt(found.error)) > 0.9


def test_one_segment_that_is_unlike_the_others_keeps_its_own_mean():
    means = np.random.default_rng(0).normal(0, 0.1, (200, 1))
    means[0] = 0.6
    assert shrink(means, np.full((200, 1), 100.0), np.ones((200, 1))).mean[0, 0] > 0.55


def test_a_segment_with_many_rows_is_estimated_as_by_its_own_class_means():
    known, batch = regions(0, 20_000), regions(1, 5000, north=0.5)
    means = known[known["region"] == "north"].groupby(LABEL)["score"].mean()
    alone = (batch[batch["region"] == "north"]["score"].mean() - means[0]) / (means[1] - means[0])

    result = check(monitor_of(known), batch).segments["north"]

    assert result.prevalence[1] == pytest.approx(alone, abs=0.01)
    assert result.prevalence_low[1] < 0.5 < result.prevalence_high[1]
    assert result.source_prevalence[1] == pytest.approx(RATES["north"], abs=0.005)


def test_small_segments_borrow_and_their_intervals_still_cover():
    errors, covered = [], []
    for seed in range(6):
        known, batch = (
            regions(seed + 10 * at, sizes=dict.fromkeys(RATES, 0) | {"south": rows}, south=rate)
            for at, (rows, rate) in enumerate([(40 * 60, 0.2), (40 * 1000, 0.5)])
        )
        known["region"], batch["region"] = known.index % 40, batch.index % 40
        means = known.groupby(["region", LABEL])["score"].mean().unstack()
        alone = (batch.groupby("region")["score"].mean() - means[0]) / (means[1] - means[0])
        for name, result in check(monitor_of(known), batch).segments.items():
            errors.append(np.abs(np.array([result.prevalence[1], alone[name]]) - 0.5))
            covered.append(result.prevalence_low[1] < 0.5 < result.prevalence_high[1])
    ours, theirs = np.mean(errors, axis=0)
    assert ours < 0.6 * theirs
    assert np.mean(covered) >= 0.93


def test_labels_alone_and_three_classes_work_too():
    random = np.random.default_rng(0)

    def rows(mixes):
        labels = np.concatenate([random.choice(3, 3000, p=mix) for mix in mixes])
        guesses = np.where(random.random(len(labels)) < 0.8, labels, random.integers(3, size=len(labels)))
        return labels, guesses, np.repeat(["a", "b"], 3000)

    usual, shifted = [0.5, 0.3, 0.2], [0.1, 0.3, 0.6]
    labels, guesses, segments = rows([usual, usual])
    found = (
        Monitor(labels, guesses, segment=segments).check(rows([usual, shifted])[1], segment=segments).segments
    )

    assert (found["a"].moved, found["b"].moved) == (False, True)
    np.testing.assert_allclose([found["a"].prevalence, found["b"].prevalence], [usual, shifted], atol=0.04)


def test_harm_must_be_sure_and_more_than_slight():
    segments = as_segments(np.repeat(["sure", "slight", "unsure"], [10_000, 10_000, 5]), 20_005)
    noise = np.resize([-0.02, 0.02], 20_005)
    added = np.array([{"sure": 0.05, "slight": 0.002, "unsure": 0.01}[name] for name in segments.names])[
        segments.codes
    ]

    harms = harms_on_labels(segments, np.ones(20_005), np.ones(20_005), 1 + added + noise, worth=20_005)

    assert harms == {"sure": pytest.approx(0.05, abs=0.001)}
