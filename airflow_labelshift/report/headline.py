"""A batch in words: what happened, what was done and why. They stay true whatever happens later."""

from math import log

from airflow_labelshift.gate.audit import Audit
from airflow_labelshift.reasons import METRIC_NAMES, Reason
from airflow_labelshift.report.documents import Decision, Documents, Progress
from airflow_labelshift.report.formats import batch_name, performance, plain
from airflow_labelshift.report.mix import POOL_FINDINGS
from airflow_labelshift.report.tables import compared_loss

_VERDICTS = {
    "stable": "No sign that the predictions have moved",
    "negligible": "The mix moved, but no correction is due",
    "label_shift": "The class mix moved, enough to correct",
    "other_shift": "Something other than the class mix changed",
    "inconclusive": "The gate cannot tell",
}
_UNCORRECTED = {
    ("other_shift", "keep"): "The scores moved, but too unlike label shift to correct",
    ("label_shift", "keep"): "The class mix moved, but the model was left as it is",
    ("label_shift", "investigate"): "The class mix moved, but cannot be corrected for",
}
# Here the verdict's words would mislead. These go by the reason's code.
_FINDINGS = {
    "overruled": "The scores suggest a shift, but the labels overrule them",
    "decayed": "The labels show that the model has decayed",
    "harmless": "The scores look odd, but the labels show no harm",
    "standing": "The scores look as odd as ever, and the gate goes by the labels",
    **dict.fromkeys(POOL_FINDINGS, "The model cannot tell enough classes apart to measure the mix"),
}
_FROM_LABELS = {
    "keep": "The labels call for no change",
    "investigate": "The labels call for a person",
    "retrain": "The labels call for a correction",
}
_ACTIONS = {
    "keep": "The serving model was kept.",
    "investigate": "No model was changed.",
    "retrain": "A correction was asked for. No model has been changed yet.",
}
# What was due or waiting when a batch was assessed may since have been done or answered.
_IN_THE_PAST = {"due": "done", "hold_challenger": "held_challenger", "hold_unconfirmed": "held_unconfirmed"}
# The title, and what was done.
_OUTCOMES = {
    "lost": (
        "The serving model stays: a candidate did not beat it",
        "A candidate was built and compared, and was not registered.",
    ),
    "superseded": (
        "The serving model stays: events overtook a candidate",
        "A candidate was built, but was not promoted.",
    ),
    "challenger": (
        "Version {version} became the challenger",
        "The {kind} model, version {version}, beat the serving one and became the challenger.",
    ),
    "untried": (
        "A retrained model waits for labels",
        "A retrained model waits for labels that it has not seen. The serving model stays.",
    ),
    "declined": ("Version {version} was turned down", "The serving model stays."),
    "promoted": (
        "Version {version} was promoted",
        "The {kind} model, version {version}, beat the serving one and was promoted.",
    ),
    "dry_run": (
        "Dry run: a candidate beat the serving model",
        "A candidate was built and compared. Nothing was registered.",
    ),
}


def headline(documents: Documents) -> str:
    """Return what happened: a call for a person first, then what became of a candidate, or the finding."""
    decision, progress = documents.verdict, documents.outcome
    # A user's own retrained model is judged under any verdict, and does not answer a call for a person.
    if decision.action != "investigate" and progress and progress.outcome:
        return _outcome(decision, progress)[0]
    if decision.action == "keep" and documents.audit and documents.audit.outcome.contradicts:
        return "The batch's labels contradict what its scores showed"
    if decision.renews:
        return "Enough labels are new to train the model afresh"
    code = decision.grounds.leading.code if decision.grounds else ""
    if code in _FINDINGS:
        return _FINDINGS[code]
    if decision.basis == "scores":
        return _UNCORRECTED.get((decision.verdict, decision.action)) or _VERDICTS[decision.verdict]
    if decision.action == "retrain" and decision.returns_to_base:
        return "The labels call for a return to the base model"
    blocked = "The labels call for a change that cannot be made now"
    return blocked if code == "blocked" else _FROM_LABELS[decision.action]


def what_was_done(decision: Decision, progress: Progress | None) -> str:
    if progress is None:
        return "Nothing: a check changes no model."
    if progress.outcome is not None:
        return _outcome(decision, progress)[1]
    asked = "A renewal was asked for. No model has been changed yet."
    return asked if decision.renews else _ACTIONS[decision.action]


def _outcome(decision: Decision, progress: Progress) -> tuple[str, str]:
    is_users = progress.build is not None and progress.build.method == "external"
    is_return = decision.returns_to_base and not is_users
    if progress.outcome == "promoted" and is_return:
        return (
            f"The gate returned to the base model, version {progress.version}",
            "The correction was withdrawn.",
        )
    kind = "retrained" if is_users else "renewed" if decision.renews else "base" if is_return else "corrected"
    title, done = (
        text.format(version=progress.version, kind=kind) for text in _OUTCOMES[str(progress.outcome)]
    )
    return title, done + " It is the new base." * (progress.outcome == "promoted" and decision.renews)


def lasting_reason(decision: Decision) -> str:
    """Return the gate's reason without saying that anything is due or waits."""
    if decision.grounds is None:
        return decision.reason
    return " ".join(filter(None, (str(_as_done(decision.grounds)), decision.assumption)))


def _as_done(reason: Reason) -> Reason:
    figures = {
        name: _as_done(each) if isinstance(each, Reason) else each for name, each in reason.figures.items()
    }
    return Reason(_IN_THE_PAST.get(reason.code, reason.code), figures)


def compared_cautions(documents: Documents) -> dict[str, str]:
    """Return, by version, a sentence on the comparison's winner, if a constant answer beats it."""
    progress = documents.outcome
    if progress is None or (comparison := progress.comparison) is None:
        return {}
    has_won = progress.outcome in ("promoted", "challenger")
    version = progress.version if has_won else documents.verdict.serving_version
    losses = map(comparison.figures.get, ("candidate_loss" if has_won else "serving_loss", "baseline_loss"))
    rows = "On recent labelled rows" if comparison.basis == "labels" else "At the new class mix"
    said = _caution(rows, version, compared_loss(comparison), *losses)
    return {str(version): said} if said else {}


def measured_caution(audit: Audit, batch_id: str, metric: str) -> str | None:
    """Say so if the labels show that a constant answer, made from their mix, beats the model that served."""
    if not (mix := audit.true_prevalence) or not audit.outcome.is_usable:
        return None
    constant = {
        "log_loss": -sum(share * log(share) for share in mix if share > 0),
        "error_rate": 1 - max(mix),
        "brier": (1 - sum(share**2 for share in mix)) / (2 if len(mix) == 2 else 1),
    }
    rows, losses = (
        f"On the labels of batch {batch_name(batch_id)}",
        (audit.measured.get("loss"), constant.get(metric)),
    )
    return _caution(rows, audit.serving_version, METRIC_NAMES[metric], *losses)


def _caution(
    rows: str, version: str | None, name: str, loss: float | None, constant: float | None
) -> str | None:
    # Rows of a single class make a constant answer perfect, which says nothing of the model.
    if loss is None or not constant or loss <= constant:
        return None
    model = f"version {plain(version, 40)}" if version else "the serving model"
    figures = f"{performance('loss', loss)} against {performance('loss', constant)}"
    return f"{rows}, {model} does worse than a constant answer: its {name} is {figures}."
