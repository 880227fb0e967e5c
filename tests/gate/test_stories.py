"""Random stories of batches and people, with what must hold after every step."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import binom
from sklearn.metrics import log_loss

from tests.support.fraud import LABEL, draw
from tests.support.worlds import MlflowWorld, ProcessWorld, story

TRUTH = draw(10_000, 0.5, seed=3)


def true_loss(version, share):
    return log_loss(
        TRUTH[LABEL], version.scores(TRUTH), sample_weight=np.where(TRUTH[LABEL], share, 1 - share)
    )


def test_the_gate_believes_what_serves_and_promotes_only_what_is_better():
    seen, harmful = Counter(), 0
    for seed in range(60):
        world = ProcessWorld()
        for act, arguments in story(seed, 40):
            before, is_rerun = world.serving, (world.watched, arguments.get("day")) in world.results
            answer = getattr(world, act)(**arguments)
            seen[act if act != "run" else answer.outcome or answer.verdict] += answer is not None
            if act != "run" or is_rerun:
                continue
            tested_against = world.versions.get(answer.version)
            assert answer.believed == pytest.approx(tested_against.added_log_odds if tested_against else 0)
            if answer.outcome != "promoted":
                assert world.serving is before
            elif not arguments["broken"]:
                share = arguments["share"]
                harmful += true_loss(world.serving, share) > true_loss(before, share)
                # Compounded weights, or weights against another mix than the base's, would miss by far.
                mean = np.average(
                    world.serving.scores(TRUTH)[:, 1], weights=np.where(TRUTH[LABEL], share, 1 - share)
                )
                is_base = not world.serving.added_log_odds
                assert is_base or mean == pytest.approx(share, abs=0.08), (seed, arguments)

    assert min(*seen.values(), seen["declined"], seen["refused"]) >= 5, seen
    # Promotion rests on a one-sided 95% bound.
    assert harmful <= binom.ppf(0.999, seen["promoted"], 0.05)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_both_stores_give_the_same_answers(fraud, seed):
    here, there = ProcessWorld(), MlflowWorld(fraud)
    for step, (act, arguments) in enumerate(story(seed, 40)):
        answer = getattr(here, act)(**arguments)
        if act == "run":
            assert vars(there.run(**arguments)) == pytest.approx(vars(answer), abs=1e-6), (step, arguments)
            assert there.fraud.aliases.get(f"{here.watched}-challenger") == here.alias.version("challenger")
        elif answer:
            getattr(there, answer[0])(*answer[1:])
        np.testing.assert_allclose(there.scores(TRUTH[:50]), here.serving.scores(TRUTH[:50]), atol=1e-6)
