"""Each rule of the estimator and of the one-batch tests, how to switch it off, and the test that then fails.

A switch edits one function's source for the length of a `with` block, so the product needs no flags.
"""

import inspect
import textwrap
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter
from types import CodeType


@dataclass(frozen=True)
class Switch:
    """`edits` maps text in the function `where`, under `airflow_labelshift.stats`, to what replaces it."""

    change: str
    where: str
    edits: dict
    test: str

    @contextmanager
    def off(self):
        module, name = self.where.split(":")
        found = attrgetter(name)(import_module(f"airflow_labelshift.stats.{module}"))
        function = getattr(found, "func", None) or getattr(found, "fget", found)
        source, original = textwrap.dedent(inspect.getsource(function)), function.__code__
        for old, new in self.edits.items():
            if old not in source:
                raise LookupError(f"{self.where} no longer has {old!r}. Update the switch {self.change!r}.")
            source = source.replace(old, new)
        constants = compile(source, f"<{self.change}>", "exec").co_consts
        (function.__code__,) = (each for each in constants if isinstance(each, CodeType))
        try:
            yield
        finally:
            function.__code__ = original


EFFICIENT, POOL = "efficient:efficient", "efficient:pool_weights"
BLEND, INTERVAL = "efficient:_blended_means", "intervals:Uncertainty.interval"
REBUILT = "test_the_manual_rebuilds_the_estimate_and_its_interval"
CONTROLS = "test_a_sample_gives_the_batch_s_mean_of_a_polynomial"
MENDS = "test_the_calibration_mends_scores_that_lose_their_meaning_at_a_floor"


def _without_term(name, index, test=MENDS):
    edits = {"return terms": f"terms[{index}] = 0; return terms"}
    return Switch(f"No term {name}", "calibration:flexible_basis", edits, test)


def _one_variance(name, index, test):
    edits = {"np.maximum(*": "(", "(self.inverse))": f"(self.inverse))[{index}]"}
    return Switch(f"{name} variances alone", "intervals:Uncertainty._within", edits, test)


def _without_controls(name, part):
    edits = {"return self._steps(terms)": f"terms[{part}] = 0; return self._steps(terms)"}
    return Switch(f"No {name} as controls", "mixture:Controls._own_steps", edits, CONTROLS)


AT_THE_ESTIMATE = Switch(
    "The variance is taken at the estimate",
    INTERVAL,
    {"squared =": "at_zero = at_one = self.variances; between = 2 * at_zero; squared ="},
    "test_a_batch_without_a_row_of_a_class_has_not_shown_that_there_is_none",
)
PLAIN_DISTANCE = Switch(
    "Ordinary least squares",
    "mixture:solve_on_simplex",
    {"whiten @ ": ""},
    "test_the_solution_is_generalised_least_squares_on_the_simplex",
)
NORMAL = Switch(
    "Normal quantiles",
    INTERVAL,
    {"self._degrees_of_freedom": "1e9"},
    "test_few_rows_of_a_class_widen_the_interval_as_student_s_t_does",
)

# Grouped by what the ablation measures them on.
SWITCHES = {
    "probabilities": [
        _without_term("log(s + 1e-30)", 0),
        _without_term("log(s + 1e-6)", 1),
        _without_term("log(s + 0.01)", 2),
        _without_term("log(1 - s)", 3, "test_the_calibration_tells_degrees_of_certainty_apart"),
        Switch(
            "No penalty on the slopes",
            "calibration:fit_calibration",
            {"(f, penalty)": "(f, 1e-6)"},
            "test_a_small_holdout_without_an_error_does_not_make_the_calibration_certain",
        ),
        Switch(
            "One pass",
            EFFICIENT,
            {"_PASSES": "1"},
            "test_a_rare_class_is_estimated_nearly_as_well_as_by_the_true_likelihood",
        ),
        Switch("Two passes", EFFICIENT, {"_PASSES": "2"}, REBUILT),
        Switch(
            "The tilt ignores the holdout's noise",
            EFFICIENT,
            {" + mix**2 / holdout.effective_class_rows": ""},
            REBUILT,
        ),
        Switch("Passes on the empirical means", EFFICIENT, {"feature.means[1]": "feature.means[0]"}, REBUILT),
        PLAIN_DISTANCE,
        Switch(
            "The tilt is at the estimate",
            EFFICIENT,
            {"_PILOT_MARGIN": "1e-3"},
            "test_a_thin_class_that_one_pass_missed_is_found_by_the_next",
        ),
        Switch(
            "Empirical class means alone",
            BLEND,
            {"_TRUST": "1e-30"},
            "test_a_sound_calibration_steadies_the_means_of_thin_classes",
        ),
        Switch(
            "Implied class means alone",
            BLEND,
            {"_TRUST": "1e30"},
            "test_error_falls_with_size_on_scores_that_no_calibration_mends",
        ),
        Switch(
            "No pooling",
            POOL,
            {"len(mix) < 3": "True"},
            "test_many_classes_that_keep_their_odds_steady_each_other",
        ),
        Switch(
            "Two classes are pooled too",
            POOL,
            {"len(mix) < 3": "False"},
            "test_two_classes_are_never_pulled_towards_no_change",
        ),
        Switch(
            "The pull ignores how many agree",
            POOL,
            {"pulls.mean()": "1"},
            "test_two_weights_that_meet_by_chance_are_hardly_pulled",
        ),
        Switch(
            "The interval has the estimate's tilt", EFFICIENT, {"_INTERVAL_MARGIN": "_PILOT_MARGIN"}, REBUILT
        ),
        AT_THE_ESTIMATE,
        _one_variance("Empirical", 0, "test_a_class_that_has_made_no_error_yet_is_not_taken_for_flawless"),
        _one_variance("Implied", 1, "test_errors_that_the_calibration_cannot_express_widen_the_interval"),
        NORMAL,
        Switch(
            "The covariance is empirical alone",
            "mixture:Feature.within",
            {
                "self.means": "[self.means[0]] * 2",
                "holdout.posteriors[block] @ (weights / self._mass)": "row_weights",
            },
            REBUILT,
        ),
        Switch(
            "Weights take the holdout's shares as exact",
            "intervals:weight_interval",
            {"holdout.stated_prevalence is not None": "True"},
            "test_intervals_cover_when_the_holdout_is_the_noisy_side",
        ),
    ],
    "labels": [
        Switch(
            "No imagined rows",
            "mixture:HardFeature.means",
            {"(counts + 2 / len(rows)) / (rows + 2)": "counts / rows"},
            "test_a_class_that_has_made_no_error_yet_is_not_taken_for_flawless",
        ),
        PLAIN_DISTANCE,
        AT_THE_ESTIMATE,
        NORMAL,
    ],
    "summaries": [
        _without_controls("moments", ":"),
        _without_controls("products", "k:-k"),
        _without_controls("cubes", "-k:"),
        Switch(
            "No ridge",
            "mixture:Controls._among",
            {"1e-3": "1e-12"},
            "test_a_control_that_the_sample_has_hardly_seen_vary_is_muted",
        ),
        Switch(
            "The sample's noise is left out",
            "intervals:Uncertainty._sampling",
            {"noise = ": "noise = 0 * "},
            "test_the_sample_s_own_noise_widens_the_interval",
        ),
        Switch(
            "Classes are sampled in proportion",
            "sample:_spaced",
            {"np.sqrt(": "("},
            "test_a_rare_class_gets_more_than_its_share_of_the_sample",
        ),
        Switch(
            "Rows are not sorted by confidence",
            "sample:_cells",
            {"0x3FF": "0"},
            "test_the_sample_is_spread_evenly_over_confidence",
        ),
        Switch(
            "Bins of equal width",
            "sample:_histogram",
            {"np.arcsinh(LOGIT_STRETCH * logits)": "logits / 10"},
            "test_the_histogram_resolves_a_timid_model",
        ),
    ],
    "tests": [
        Switch(
            "The batch's own covariance",
            "detect:_mean_test",
            {"n / (n + m)": "0"},
            "test_score_is_the_pooled_quadratic_form",
        ),
        Switch(
            "The holdout is taken as exact",
            "detect:_mean_test",
            {"1 / n + 1 / m": "1 / m"},
            "test_about_one_quiet_batch_in_twenty_is_rejected",
        ),
        Switch(
            "No allowance for stray rows",
            "detect:_chance_of_rare_rows",
            {"_SPARSE_COUNT": "0"},
            "test_one_stray_row_of_a_rare_class_is_no_shift",
        ),
        Switch(
            "The commonest class has one too",
            "detect:_chance_of_rare_rows",
            {"= False": "|= False"},
            "test_one_stray_row_of_a_rare_class_is_no_shift",
        ),
    ],
    "entities": [
        Switch(
            "Plain residuals",
            "entities:design_effects",
            {" / (1 - sizes / total)": ""},
            "test_an_entity_that_supplies_most_rows_cannot_hide",
        ),
        Switch(
            "The plain mean over directions",
            "entities:design_effects",
            {"(ratios**2).sum() / np.trace(ratios)": "np.trace(ratios) / len(ratios)"},
            "test_entities_that_repeat_in_one_class_count_in_full",
        ),
        Switch(
            "Classes of the holdout are taken as independent",
            "entities:within_class_effects",
            {"np.maximum(effects, across)": "effects"},
            "test_an_entity_in_several_classes_ties_their_means",
        ),
    ],
    "shares": [
        Switch(
            "Scores are not used",
            "shares:_slopes",
            {"0, 1))": "0, 0))"},
            "test_good_scores_lower_the_error_and_broken_ones_do_not_raise_it",
        ),
        Switch(
            "Scores are trusted in full",
            "shares:_slopes",
            {"0, 1))": "1, 1))"},
            "test_good_scores_lower_the_error_and_broken_ones_do_not_raise_it",
        ),
        Switch(
            "No unseen half row",
            "shares:estimate_shares",
            {"_UNSEEN_ROWS": "0"},
            "test_without_scores_or_weights_the_limits_are_clopper_and_pearsons",
        ),
    ],
}
