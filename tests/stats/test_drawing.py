import numpy as np
import pytest

from airflow_labelshift.stats import shares
from airflow_labelshift.stats.holdout import holdout_from_arrays
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.stats.shares import Forecast, Pool, add_to_pool, draw_from_pool, estimate_shares
from tests.support.shell import SOURCE, mail


def arrays(rows, share, seed):
    frame = mail(rows, share, seed)
    return (frame["kind"] == "spam").to_numpy(np.intp), frame[["p_ham", "p_spam"]].to_numpy()


def draw(scores, rows, seed, *, chunks=1):
    rng, mean = np.random.default_rng(seed), scores.mean(axis=0)
    pool, held = Pool.empty(scores.shape[1]), np.empty(0, np.intp)
    for part in np.array_split(np.arange(len(scores)), chunks):
        pool, kept = add_to_pool(pool, scores[part], mean, rows=rows, rng=rng)
        held = np.concatenate([held, part])[kept]
    chosen, chances = draw_from_pool(pool, rows=rows, rng=rng)
    return held[chosen], chances


def estimates(labels, scores, rows, trials=300):
    batch = {"batch_mean": scores.mean(axis=0), "batch_rows": len(labels)}
    draws = (draw(scores, rows, seed) for seed in range(trials))
    return [estimate_shares(labels[at], scores[at], 1 / chances, **batch) for at, chances in draws]


def saving(labels, scores, rows):
    """The variance of a uniform sample's plain share over ours."""
    share, found = labels.mean(), np.array([each.prevalence[1] for each in estimates(labels, scores, rows)])
    return share * (1 - share) * (1 / rows - 1 / len(labels)) / np.mean((found - share) ** 2)


@pytest.mark.parametrize("batch_rows", [12, 90])
def test_each_row_is_drawn_as_often_as_its_chance_says(batch_rows, monkeypatch):
    monkeypatch.setattr(shares, "_LEAST_POOL", 0)
    positive = np.r_[1, 0.3, np.linspace(0, 0.02, batch_rows - 2)]
    scores, total = np.column_stack([1 - positive, positive]), np.zeros(batch_rows)

    for seed in range(4000):
        at, chances = draw(scores, 6, seed)
        assert len(set(at)) == 6
        total[at] += 1 / chances

    assert total / 4000 == pytest.approx(1, abs=0.07 * np.sqrt(batch_rows / 6))
    assert total.mean() / 4000 == pytest.approx(1, abs=0.005)


def test_the_draw_does_not_depend_on_where_the_chunks_are_cut():
    _, scores = arrays(30_000, 0.1, seed=0)

    assert np.array_equal(draw(scores, 100, 0), draw(scores, 100, 0, chunks=7))


@pytest.mark.parametrize(("rows", "size"), [(10, 10_000), (2000, 20_000)])
def test_the_pool_is_bounded(rows, size):
    _, scores = arrays(30_000, 0.1, seed=0)

    pool, _ = add_to_pool(Pool.empty(2), scores, scores.mean(axis=0), rows=rows, rng=np.random.default_rng(0))

    assert len(pool.keys) == size


@pytest.mark.parametrize("scores", [np.tile([1.0, 0], (40, 1)), np.eye(2)[np.arange(40) % 9 // 8]])
@pytest.mark.parametrize("rows", [1, 20, 39, 40, 500])
def test_sure_scores_and_small_batches_give_the_rows_that_there_are(scores, rows):
    at, chances = draw(scores, rows, 0)

    assert len(set(at)) == len(at) == min(rows, 40)
    assert ((chances >= 0.8 * len(at) / 40 - 1e-9) & (chances <= 1)).all()


def test_a_rare_class_takes_far_fewer_labels_and_a_broken_model_hardly_more():
    rng = np.random.default_rng(0)
    positive = np.where(np.arange(5000) < 15, 0.8, rng.random(5000) * 4e-4)
    scores = np.column_stack([1 - positive, positive])

    assert saving((rng.random(5000) < positive).astype(np.intp), scores, 200) > 5
    assert saving((rng.random(5000) < 0.3).astype(np.intp), scores, 200) > 0.7


def test_the_top_of_the_sample_is_like_the_rest():
    _, scores = arrays(5000, 0.5, seed=0)

    drawn = scores[draw(scores, 1000, 0)[0], 1]

    assert drawn[:500].mean() == pytest.approx(drawn[500:].mean(), abs=0.07)


def forecast(share, **options):
    holdout = holdout_from_arrays(*arrays(5000, SOURCE, seed=1), Measurement((0, 1)))
    return Forecast(
        holdout, np.array([1 - share, share]), **{"batch_rows": 5000, "trusts_scores": True} | options
    )


def test_the_forecast_labels_settle_the_question_and_half_as_many_often_do_not():
    planned, batch = forecast(0.27), arrays(5000, 0.27, seed=2)

    _, needed = planned.labels_to_tell(np.array([1 - SOURCE, SOURCE]), alpha=0.05)

    enough, half = (
        np.array([each.limits(0.05) for each in estimates(*batch, rows)])[:, :, 1]
        for rows in (needed, needed // 2)
    )
    assert 0.75 < (enough[:, 0] > SOURCE).mean() < 0.95
    assert (half[:, 0] > SOURCE).mean() < 0.65
    assert enough.mean(axis=0) == pytest.approx(
        np.array(planned.shares(needed).limits(0.05))[:, 1], abs=0.006
    )


def test_scores_that_are_not_trusted_need_more_labels_and_no_gap_needs_them_all():
    other = np.array([1 - SOURCE, SOURCE])

    trusted, doubted, same = (
        each.labels_to_tell(other, alpha=0.05)[1]
        for each in (forecast(0.3), forecast(0.3, trusts_scores=False), forecast(SOURCE))
    )

    assert 1.5 * trusted < doubted < same == 5000
