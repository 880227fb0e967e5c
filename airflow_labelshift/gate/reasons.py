"""Each verdict in one or two sentences: the figures, then what happens or what to do."""

import numpy as np

from airflow_labelshift.gate.findings import Findings
from airflow_labelshift.gate.memory import Hold
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.classes import show
from airflow_labelshift.stats.gain import Gain
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.summary import Moments

OLD_BATCH = "a later batch has already been assessed, so this old one changes nothing"
METRIC_NAMES = {"log_loss": "log-loss", "error_rate": "error rate", "brier": "Brier score", "cost": "cost"}
_HOLDS = {
    "waiting": "{} was made for this mix and waits for a person, so promote it or turn it down",
    "lost": "{} was made for this mix and did not beat the serving model, so it is not built again",
    "declined": "{} was made for this mix and was turned down, so it is not built again",
    "rolled_back": "a person rolled back {}, which was made for this mix, so it is not promoted again",
}


def too_few_rows(moments: Moments, policy: Policy) -> str:
    found = f"The batch has {moments.rows:,} row{'' if moments.rows == 1 else 's'}"
    if moments.rows >= policy.min_rows:
        found += f", but from so few entities that they are worth {int(moments.effective_rows):,}"
    return f"{found}, and the minimum is {policy.min_rows:,}. Check its source, or use larger batches."


def inseparable(holdout: Holdout, moments: Moments, policy: Policy) -> str:
    if holdout.never_predicted and (holdout.predictions.scores is None or not holdout.separation):
        unseen = [c for c in holdout.never_predicted if moments.counts[holdout.classes.index(c)]]
        in_batch = f" (in the batch it predicts {show(unseen)})" if unseen else ""
        return (
            f"On the holdout the model never predicts {show(holdout.never_predicted)}, out of "
            f"{show(holdout.classes)}{in_batch}, so the class mix cannot be measured. "
            "Give the gate probabilities that tell the classes apart, or a larger holdout."
        )
    first, second = holdout.confused_classes
    return (
        f"On the holdout the model does not tell class {first!r} from class {second!r} well enough to "
        f"measure the mix (separation {holdout.separation:.1f}, and {policy.min_separation:g} is needed). "
        "Label more holdout rows of those classes, merge them, or use a better model."
    )


def other_shift(found: Findings) -> str:
    fit = found.fit
    worst = int(((fit.observed - fit.fitted) / np.sqrt(fit.observed + fit.fitted + 1e-12)).argmax())
    cell = fit.cells.names(found.holdout.classes)[worst]
    still = ", as in an earlier batch" if found.continues_fault else ""
    widened = f" and its intervals are widened {found.widening:.1f} times" if found.widening > 1 else ""
    serving = "" if found.memory.serving is None else ": the serving correction may no longer fit"
    return (
        f"No class mix explains the scores ({pvalue(fit.pvalue)}{still}): {percent(fit.observed[worst])} of "
        f'rows fall under "{cell}" where the best mix has {percent(fit.fitted[worst])}, so the estimate is '
        f"unreliable{widened}. Check the features and the upstream data for a fault or a new class, and "
        f"label a sample{serving}."
    )


def stable(found: Findings) -> str:
    since = "the holdout" if found.memory.serving is None else "the serving model was corrected"
    figures = f"evidence {found.evidence:.2g}, alarm at {1 / found.policy.alpha:.3g}"
    if found.policy.horizon == 1:
        figures = f"{pvalue(found.test.pvalue)}, alarm at {found.policy.alpha:g}"
    return (
        f"There is no evidence that the predictions have moved since {since} ({figures}){_widened(found)}. "
        "The serving model stays."
    )


def too_little(found: Findings, gain: Gain) -> str:
    if gain.value <= 0:
        outcome = f"is not expected to lower the {METRIC_NAMES[found.policy.metric]}"
    elif gain.share < found.policy.min_gain:
        outcome = f"would save {_saving(found, gain)}, under the {percent(found.policy.min_gain)} required"
    else:
        outcome = f"would save {_saving(found, gain)}, which is within the error of that figure"
    return f"{_move(found)}. A correction {outcome}, so the serving model stays."


def unconfirmed(found: Findings, gain: Gain) -> str:
    return (
        f"{_move(found)}. A correction would save {_saving(found, gain)}, "
        "and will be made if later batches show that the move lasts."
    )


def quarantined(found: Findings, ago: int) -> str:
    when = "the last batch" if ago == 1 else f"the batch {ago} runs ago"
    return (
        f"{_move(found)}, but no class mix explained {when}, and the same fault may be behind this. "
        f"Check the data; a correction needs {found.policy.quarantine} sound batches before it."
    )


def label_shift(found: Findings, gain: Gain, *, to_base: bool, obstacle: str | None) -> str:
    remedy = "The base model fits this mix again, and returning to it" if to_base else "A correction"
    saving = f"{_move(found)}. {remedy} should save {_saving(found, gain)}"
    if obstacle:
        return f"{saving}, but {obstacle}."
    return f"{saving}, so {'the return' if to_base else 'one'} is due."


def held(hold: Hold) -> str:
    return _HOLDS[hold.kind].format(hold.name)


def only_reports(owner: str) -> str:
    return f"the gate {owner!r} owns the alias, so this one only reports"


def percent(share: float) -> str:
    """A share with a decimal, or with two digits that count if it is tiny."""
    if 0 < share < 0.01:
        return f"{100 * share:.{min(1 - int(np.floor(np.log10(100 * share))), 4)}f}%"
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


def pvalue(value: float) -> str:
    return "p < 0.0001" if value < 1e-4 else f"p = {value:.2g}"


def _move(found: Findings) -> str:
    """The class that moved most, on a scale where a rare class's doubling counts."""
    estimate, before = found.estimate, found.serving_mix
    moves = np.abs(np.sqrt(estimate.prevalence) - np.sqrt(before))
    index = found.holdout.positive if len(before) == 2 else int(moves.argmax())
    interval = f"{percent(estimate.prevalence_low[index])} to {percent(estimate.prevalence_high[index])}"
    return (
        f"Class {estimate.classes[index]!r} moved from {percent(before[index])} to "
        f"{percent(estimate.prevalence[index])} ({interval}){_widened(found)}"
    )


def _widened(found: Findings) -> str:
    if found.widening == 1:
        return ""
    return (
        f", with intervals widened {found.widening:.1f} times because a class mix fits the scores poorly "
        f"({pvalue(found.fit.pvalue)})"
    )


def _saving(found: Findings, gain: Gain) -> str:
    return f"{percent(gain.share)} of the {METRIC_NAMES[found.policy.metric]}"
