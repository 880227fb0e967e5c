"""What the top of the report says: the outcome, what moved, and what was done."""

from airflow_labelshift.reasons import Reason
from airflow_labelshift.report.documents import Decision, Documents, Progress
from airflow_labelshift.report.formats import counted, interval_name, is_reliable, p_equals, plain, span
from airflow_labelshift.report.tables import ClassRow, moved_names
from airflow_labelshift.report.templating import Banner

FAILED = Banner("!", "The run failed", "other_shift")

_MOVED = "\N{LEFT RIGHT ARROW}"
# Each verdict has a sign and words of its own, so that none depends on colour.
_VERDICTS = {
    "stable": ("=", "No sign that the predictions have moved"),
    "negligible": ("~", "The mix moved, but no correction is due"),
    "label_shift": (_MOVED, "The class mix moved, enough to correct"),
    "other_shift": ("!", "Something other than the class mix changed"),
    "inconclusive": ("?", "The gate cannot tell"),
}
_KEPT = {
    "other_shift": Banner("?", "The scores moved, but too unlike label shift to correct", "inconclusive"),
    "label_shift": Banner("~", "The class mix moved, but the model was left as it is", "negligible"),
}
# Where the action rests on labels, the verdict's words would mislead. These go by the reason's code.
_FINDINGS = {
    "overruled": "The scores suggest a shift, but the labels overrule them",
    "decayed": "The labels show that the model has decayed",
    "harmless": "The scores look odd, but the labels show no harm",
    "standing": "The scores look as odd as ever, and the gate goes by the labels",
    "blocked": "The labels call for a change that cannot be made now",
}
_FROM_LABELS = {
    "keep": ("=", "The labels call for no change", "stable"),
    "investigate": ("!", "The labels call for a person", "other_shift"),
    "retrain": (_MOVED, "The labels call for a correction", "label_shift"),
}
_ACTIONS = {
    "keep": "The serving model was kept.",
    "investigate": "No model was changed.",
    "retrain": "A correction was asked for. No model has been changed yet.",
}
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
        "Version {version} waits for {whom}",
        "Version {version} is the challenger. It does not serve until it is promoted.",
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
_NAMED_COLUMNS, _NAMED_SEGMENTS = 2, 3


def banner(documents: Documents) -> Banner:
    """Return the report's heading: a failure first, then a call for a person, an outcome or the verdict."""
    decision, progress, provenance = documents.verdict, documents.outcome, documents.provenance
    if documents.failure:
        return FAILED
    # A user's own retrained model is judged under any verdict, and does not answer a call for a person.
    if decision.action == "investigate":
        return _finding(decision)
    if progress and progress.outcome:
        sign, tone = (_MOVED, "label_shift") if progress.version else ("=", "stable")
        if progress.outcome == "challenger" and not progress.awaits_labels:
            sign, tone = "?", "inconclusive"
        return Banner(sign, _outcome(decision, progress)[0], tone)
    if provenance and provenance.owner:
        return Banner("!", "Another gate owns this model, so this one only reports", "inconclusive")
    if provenance and provenance.waiting and decision.action == "keep":
        return Banner(
            "?", f"Version {plain(provenance.waiting, 40)} still waits for a person", "inconclusive"
        )
    return _finding(decision)


def _finding(decision: Decision) -> Banner:
    if decision.basis == "scores":
        kept = _KEPT.get(decision.verdict) if decision.action == "keep" else None
        return kept or Banner(*_VERDICTS[decision.verdict], decision.verdict)
    sign, title, tone = _FROM_LABELS[decision.action]
    if decision.renews:
        title = "Enough labels are new to train the model afresh"
    elif decision.action == "retrain" and decision.returns_to_base:
        title = "The labels call for a return to the base model"
    elif decision.grounds:
        title = _FINDINGS.get(decision.grounds.leading.code, title)
    return Banner(sign, title, tone)


def key_points(documents: Documents, leading: ClassRow) -> list[tuple[str, str]]:
    """Return the title and sentence of each point under the heading, for the class `leading`."""
    verdict, level = documents.verdict.verdict, interval_name(documents.weights.confidence_level)
    changed = [plain(column.description) for column in (documents.fit.columns or [])[:_NAMED_COLUMNS]]
    points = [("What changed", f"{'; '.join(changed)}.")] * bool(changed)
    if moved := moved_names(documents, _NAMED_SEGMENTS):
        points.append(("Moved most", f"{', '.join(moved)}."))
    if leading.best is not None:
        best = f"{_move(leading, 'best')} ({level} {span(leading.best_low, leading.best_high)})."
        points += [("Best estimate", best), ("Scores alone", _estimate(leading, verdict, level))]
    else:
        title = "What moved" if verdict in ("negligible", "label_shift") else "Estimate"
        points.append((title, _estimate(leading, verdict, level)))
    if documents.outcome:
        points.append(("What was done", _what_was_done(documents.verdict, documents.outcome)))
    return points


def reason_of(documents: Documents) -> str:
    """Return the gate's reason, which stops saying that a correction is due once one has been judged."""
    is_judged = documents.outcome is not None and documents.outcome.outcome is not None
    return lasting_reason(documents.verdict) if is_judged else documents.verdict.reason


def lasting_reason(decision: Decision) -> str:
    """Return the gate's reason without saying that anything is due, so that it stays true later."""
    if decision.grounds is None:
        return decision.reason
    return " ".join(filter(None, (str(_as_done(decision.grounds)), decision.assumption)))


def _as_done(reason: Reason) -> Reason:
    figures = {
        name: _as_done(each) if isinstance(each, Reason) else each for name, each in reason.figures.items()
    }
    return Reason("done" if reason.code == "due" else reason.code, figures)


def certainty(documents: Documents) -> str:
    verdict, test, parts = documents.verdict, documents.test, []
    if verdict.verdict == "other_shift":
        parts.append(f"{p_equals(verdict.figures['fit_pvalue'])} in a test that some class mix fits")
    elif test.pvalue is not None:
        parts.append(f"{p_equals(test.pvalue)} in a test of no change")
    return "; ".join([*parts, counted(verdict.figures["rows"] or 0)]) + "."


def _estimate(row: ClassRow, verdict: str, level: str) -> str:
    if row.now is None:
        return "None could be made."
    text = _move(row, "now") if row.best is None else f"{row.shown['now']} now"
    if not is_reliable(verdict):
        return f"{text}, but do not rely on that."
    return (
        f"{text}."
        if row.low is None
        else f"{text} ({level} {span(row.low, row.high)}, if only the mix moved)."
    )


def _move(row: ClassRow, field: str) -> str:
    name = f"\N{LEFT DOUBLE QUOTATION MARK}{row.name}\N{RIGHT DOUBLE QUOTATION MARK}"
    return f"Class {name}: {row.shown['before']} before, {row.shown[field]} now"


def _what_was_done(decision: Decision, progress: Progress) -> str:
    if progress.outcome is not None:
        return _outcome(decision, progress)[1]
    asked = "A renewal was asked for. No model has been changed yet."
    return asked if decision.renews else _ACTIONS[decision.action]


def _outcome(decision: Decision, progress: Progress) -> tuple[str, str]:
    is_users = progress.build is not None and progress.build.method == "external"
    if progress.outcome == "promoted" and decision.returns_to_base and not is_users:
        return f"The base model, version {progress.version}, serves again", "The correction was withdrawn."
    kind = "retrained" if is_users else "renewed" if decision.renews else "corrected"
    words = {
        "version": progress.version,
        "kind": kind,
        "whom": "labels" if progress.awaits_labels else "a person",
    }
    title, done = (text.format(**words) for text in _OUTCOMES[str(progress.outcome)])
    return title, done + " It is the new base." * (progress.outcome == "promoted" and decision.renews)
