"""What each rule earns: the same draws, with one rule at a time switched off."""

import contextlib
import io
from dataclasses import replace
from itertools import chain, product

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from airflow_labelshift import detect_shift, estimate_shift
from airflow_labelshift.errors import InseparableClassesError
from airflow_labelshift.stats.arrays import normalise_rows
from airflow_labelshift.stats.detect import compare_moments
from airflow_labelshift.stats.estimate import estimate_from_summary
from airflow_labelshift.stats.holdout import holdout_from_arrays
from airflow_labelshift.stats.predictions import Measurement, parse_predictions
from airflow_labelshift.stats.sample import ScoreSample, thin
from airflow_labelshift.stats.shares import estimate_shares
from airflow_labelshift.stats.summary import summarize
from benchmarks.common import ROOT, show
from benchmarks.estimates.accuracy import FAMILIES, describe, ratios, score_estimate
from benchmarks.estimates.detection import pairs
from benchmarks.estimates.draws import (
    CARRIED,
    ORDINARY,
    RARE,
    RARE_SOURCE,
    Case,
    draw,
    load_scores,
    natural_mix,
    replayed,
    sample,
    score_files,
)
from benchmarks.estimates.switches import SWITCHES

FEW_ROWS = 30


def measured(drawn):
    measurement = Measurement(range(len(drawn.source)))
    holdout = holdout_from_arrays(drawn.labels, drawn.holdout, measurement)
    return holdout, summarize(parse_predictions(drawn.batch, measurement))


def small_cases(data):
    """Rules matter where data is scarce, so replays with a holdout of over 2,000 rows are left out."""
    for file in score_files(data):
        rare = RARE if len(load_scores(data, file)) == 2 else ()
        for (rows, batch), shift, repeat in product(
            ((500, 500), (1_000, 5_000), (1_000, FEW_ROWS)), (*ORDINARY, CARRIED, *rare), range(3)
        ):
            if shift in (CARRIED, *RARE) or not repeat:
                yield Case(file, rows, batch, shift, repeat)
    yield from (case for case in replayed(data, 8) if case.holdout_rows <= 2_000)


def estimates(data, method):
    drawn = {case: draw(data, case) for case in small_cases(data)}
    ready = {case: measured(each) for case, each in drawn.items()}

    def run(refit):
        rows = []
        for case, (holdout, summary) in ready.items():
            with contextlib.suppress(InseparableClassesError):
                found = estimate_from_summary(replace(holdout) if refit else holdout, summary, method=method)
                within = (found.prevalence - drawn[case].prevalence) ** 2 <= 1.96**2 * np.diag(
                    found.covariance
                )
                rows.append(
                    describe(case) | score_estimate(found, drawn[case]) | {"within_covariance": within.mean()}
                )
        return pd.DataFrame(rows)

    whole = run(refit=False)

    def figures(switch):
        found = run(refit=switch.where.startswith("calibration")) if switch else whole
        errors, widths = (ratios(found, whole, column, by="family") for column in ("error", "width"))
        rare, few = found.family == "rare", found.batch_rows == FEW_ROWS
        return {
            **{f"Error: {family}": errors[family] for family in FAMILIES},
            "Cover": found.covered[~rare & ~few].mean(),
            "Cover: rare": found.covered[rare & ~few].mean(),
            "Cover: 30 rows": found.covered[few].mean(),
            "Cover: covariance": found.within_covariance.mean(),
            "Cover: weights": found.weights_covered.mean(),
            "Width": np.exp(np.log(widths.drop("rare")).mean()),
            "Width: rare": widths["rare"],
        }

    return figures


def summaries(data):
    """A batch of 40,000 rows is thinned to 4,000, as one of a million is to 100,000 when it is stored."""
    files = [file for file in score_files(data) if len(load_scores(data, file)) > 2]
    cases = [Case(file, 4_000, 40_000, shift, 0) for file in files for shift in (*ORDINARY, CARRIED)]
    ready = [measured(draw(data, case)) for case in cases]
    exact = [estimate_from_summary(*each) for each in ready]
    # A model whose logits are a hundredth of what they should be is the histogram's hardest case.
    timid = draw(data, Case("shirt_lr", 4_000, 40_000, "tweak-one", 0))
    timid = replace(
        timid, holdout=normalise_rows(timid.holdout**0.01), batch=normalise_rows(timid.batch**0.01)
    )
    rows = ScoreSample(timid.batch, timid.batch.argmax(axis=1), np.ones(len(timid.batch)))
    timid_holdout, binned = measured(timid)
    unbinned = estimate_from_summary(timid_holdout, replace(binned, sample=rows))

    def figures(_):
        gaps, widths = [], []
        for (holdout, summary), whole in zip(ready, exact, strict=True):
            found = estimate_from_summary(holdout, replace(summary, sample=thin(summary.sample, 4_000)))
            gaps.extend((found.prevalence - whole.prevalence) / np.sqrt(np.diag(whole.covariance)))
            widths.extend(
                (found.prevalence_high - found.prevalence_low)
                / (whole.prevalence_high - whole.prevalence_low)
            )
        binned = estimate_from_summary(*measured(timid)).prevalence[1] - unbinned.prevalence[1]
        return {
            "Gap": np.sqrt(np.mean(np.square(gaps))),
            "Width": np.mean(widths),
            "Gap: two classes": abs(binned) / np.sqrt(unbinned.covariance[1, 1]),
        }

    return figures


def tests(data):
    pools = load_scores(data, "shirt_hgb")
    natural = natural_mix(pools)
    settings = {
        "Level: 1%, batch 30": (RARE_SOURCE, RARE_SOURCE, (2_000, 30)),
        "Level: 10%, batch 30": (natural, natural, (2_000, 30)),
        "Level: 10%, batch 2,000": (natural, natural, (500, 2_000)),
        "Power: 1% to 10%, batch 30": (RARE_SOURCE, natural, (2_000, 30)),
    }
    batches = {
        name: [[moments_of(side) for side in pair] for pair in pairs(name, pools, *setting, 1_000)]
        for name, setting in settings.items()
    }
    return lambda _: {
        name: np.mean([compare_moments(*pair).pvalue < 0.05 for pair in found])
        for name, found in batches.items()
    }


def moments_of(scores):
    return summarize(parse_predictions(scores, Measurement(range(scores.shape[1])))).moments


def entities(data, trials=300):
    rng, pools = np.random.default_rng(0), load_scores(data, "probs_cifar10")

    def rows(count, pools=pools):
        return sample(rng, pools, rng.multinomial(count, natural_mix(pools)))

    def few_entities():
        binary = load_scores(data, "probs_imdb")
        ids = np.repeat(np.arange(10), rng.geometric(0.1, 10))
        return rows(500, binary)[1], rows(10, binary)[1][ids], ids

    def one_class_repeats():
        # The holdout's mix is that of the rows, not of the entities.
        labels, scores = sample(rng, pools, rng.multinomial(905, np.append(5, np.full(9, 100)) / 905))
        ids = np.repeat(np.arange(len(labels)), np.where(labels == 0, 20, 1))
        return rows(2_000)[1], scores[ids], ids

    def leaning(count):
        """Each entity has a row of both classes, and pushes both scores the same way."""
        labels, ids = np.arange(2 * count) % 2, np.arange(2 * count) // 2
        positive = expit(labels - 0.5 + rng.normal(size=count)[ids] + 0.3 * rng.normal(size=2 * count))
        return labels, np.column_stack([1 - positive, positive]), ids

    quiet = {
        "Level: ten entities": [few_entities() for _ in range(trials)],
        "Level: one class repeats": [one_class_repeats() for _ in range(trials)],
    }
    holdouts, batch = [leaning(200) for _ in range(trials)], leaning(4_000)[1]

    def figures(_):
        found = (
            estimate_shift(y, scores, batch, holdout_entity=ids, method="bbse-soft")
            for y, scores, ids in holdouts
        )
        return {
            name: np.mean([detect_shift(*sides, target_entity=ids).pvalue < 0.05 for *sides, ids in draws])
            for name, draws in quiet.items()
        } | {
            "Cover: entities span classes": np.mean(
                [each.prevalence_low[1] <= 0.5 <= each.prevalence_high[1] for each in found]
            )
        }

    return figures


def shares(data, trials=1_000):
    """200 rows of a batch are labelled. A broken model is the sound one with its rows shuffled."""
    rng, pools = np.random.default_rng(0), load_scores(data, "probs_imdb")
    common, rare = (sample(rng, pools, counts) for counts in ([7_000, 3_000], [9_950, 50]))
    chosen = [rng.choice(10_000, 200, replace=False) for _ in range(trials)]

    def run(labels, scores):
        batch = {"batch_mean": scores.mean(axis=0), "batch_rows": len(labels)}
        found = [estimate_shares(labels[at], scores[at], np.ones(len(at)), **batch) for at in chosen]
        errors = np.abs([each.prevalence[1] - labels.mean() for each in found])
        return 100 * errors.mean(), np.mean(errors <= 1.96 * np.sqrt([each.variance[1] for each in found]))

    broken = common[0], rng.permutation(common[1])
    return lambda _: {
        "Error, points": run(*common)[0],
        "Error: broken model": run(*broken)[0],
        "Cover: variance, 0.5% class": run(*rare)[1],
    }


MEASURES = {
    "probabilities": lambda data: estimates(data, "efficient"),
    "labels": lambda data: estimates(data, "bbse"),
    "summaries": summaries,
    "tests": tests,
    "entities": entities,
    "shares": shares,
}


def ablate(data, groups=tuple(SWITCHES)):
    for group in groups:
        figures = MEASURES[group](data)
        table = {"Every rule": figures(None)}
        for switch in SWITCHES[group]:
            with switch.off():
                table[switch.change] = figures(switch)
        show(f"One rule off: {group}", pd.DataFrame(table).T, digits=3)


def run_test(name):
    (file,) = (each for each in (ROOT / "tests" / "stats").glob("*.py") if f"def {name}(" in each.read_text())
    with contextlib.redirect_stdout(io.StringIO()):
        return pytest.main(["-x", "--tb=no", "-p", "no:cacheprovider", f"{file}::{name}"])


def check_switches():
    """Each switch's test must pass with the rule and fail without it."""
    table = {}
    for switch in chain(*SWITCHES.values()):
        with switch.off():
            fails = run_test(switch.test) == pytest.ExitCode.TESTS_FAILED
        table[switch.change] = {"Test": switch.test, "Fails without the rule": fails}
    table = pd.DataFrame(table).T
    passes = {name: run_test(name) == pytest.ExitCode.OK for name in set(table.Test)}
    table["Passes with it"] = table.Test.map(passes)
    show("Tests of the rules", table.astype(str))
    if not table.drop(columns="Test").all(axis=None):
        raise SystemExit("Some rule is not held by its test.")
