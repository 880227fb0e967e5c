"""The record of one change of the serving version, for a reviewer to file. It is the same whenever made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from airflow_labelshift.decision.cutoffs import ServingCorrection
from airflow_labelshift.gate.events import AliasMoved
from airflow_labelshift.reasons import METRIC_NAMES
from airflow_labelshift.report.documents import Documents
from airflow_labelshift.report.formats import (
    aligned,
    batch_name,
    class_name,
    counted,
    moment,
    number,
    plain,
)
from airflow_labelshift.report.headline import lasting_reason
from airflow_labelshift.report.outlook import outlook_note, outlook_table
from airflow_labelshift.report.tables import comparison_table
from airflow_labelshift.report.templating import Banner, render


@dataclass(frozen=True, kw_only=True)
class Change:
    """A `move` of the alias, with the numbers `before` and `after` it.

    `documents` are those of the run that made the candidate, if one did and is still there. `labelled` are
    the batches on whose labels it was judged. `undo` is the command that takes it back, if one does.
    """

    gate_id: str
    model_uri: str
    move: AliasMoved
    before: ServingCorrection
    after: ServingCorrection
    documents: Documents | None
    labelled: Sequence[str]
    undo: str | None


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str]
    table: Sequence[Sequence[str]] = field(default_factory=list)
    command: str | None = None


def record_lines(change: Change) -> Iterator[str]:
    """Yield the record as plain text."""
    yield from (_title(change), _subtitle(change))
    for section in _sections(change):
        yield from ("", section.title, *(f"  {plain(text)}" for text in section.paragraphs))
        yield from (f"  {line}" for line in (*aligned(section.table), *filter(None, [section.command])))


def render_record(change: Change) -> str:
    banner = Banner("\N{RIGHTWARDS ARROW}", _title(change), "label_shift")
    return render("record.html", banner=banner, subtitle=_subtitle(change), sections=_sections(change))


def _title(change: Change) -> str:
    return f"Record of change: {plain(change.model_uri)}, from version {change.move.old} to {change.move.new}"


def _subtitle(change: Change) -> str:
    return f"The gate {plain(change.gate_id)}, at {moment(change.move.at)}"


def _sections(change: Change) -> list[Section]:
    undo = "While this version serves, the command below serves the earlier one again."
    undo = undo if change.undo else f"In MLflow, point the alias at version {change.move.old} again."
    return [
        _what_changed(change),
        _what_did_not(change),
        *(_evidence(change, change.documents) if change.documents else [_no_evidence(change)]),
        _approval(change),
        Section(
            "How to undo it", [f"{undo} Export again wherever the numbers are used."], command=change.undo
        ),
    ]


def _what_changed(change: Change) -> Section:
    before, after = change.before, change.after
    table: list[tuple[str, ...]] = [("", f"Version {change.move.old}", f"Version {change.move.new}")]
    for key in (None, *sorted({*before.segments, *after.segments})):
        old, new = (each.segments.get(key or "", each) for each in (before, after))
        where = "" if key is None else f", in segment {class_name(key)}"
        if old.threshold is not None:
            table.append(
                (f"Cut-off on the raw score{where}", number(old.threshold, 4), number(new.threshold, 4))
            )
        for label, *weights in zip(after.classes, old.weights, new.weights, strict=True):
            table.append((f"Weight of class {class_name(label)}{where}", *map(number, weights)))
    if before.base_version != after.base_version:
        what = f"Another model serves. Its base is version {after.base_version}, not {before.base_version}."
    elif after.version == after.base_version:
        what = "The correction was withdrawn, and the base serves as it was."
    elif after.is_exact:
        what = "Each class's score is multiplied by its weight, and the scores are scaled to add up to 1."
    else:
        what = (
            "The model was fitted again with these weights on its classes, so a cut-off only comes near it."
        )
    return Section("What changed", [what], table)


def _what_did_not(change: Change) -> Section:
    before, after = change.before, change.after
    kept = [f"The classes are {', '.join(map(class_name, after.classes))}."]
    if before.base_version == after.base_version:
        kept.append(f"The base is version {after.base_version}, and every correction starts from it.")
        if before.is_exact and after.is_exact and after.threshold is not None:
            within = " within a segment" * bool(before.segments or after.segments)
            kept.append(f"Its inputs, its raw scores and the order in which it ranks rows{within} stay.")
    if after.base_threshold is not None:
        kept.append(f"The threshold on the corrected score stays at {after.base_threshold:g}.")
    return Section("What did not change", kept)


def _no_evidence(change: Change) -> Section:
    return Section("Evidence", ["No run of the gate that is still in MLflow made this change or judged it."])


def _evidence(change: Change, documents: Documents) -> list[Section]:
    provenance, verdict = documents.provenance, documents.verdict
    check = documents.outcome.comparison if documents.outcome else None
    assert provenance is not None
    found = [
        f"Batch {batch_name(provenance.batch_id)}, dated {provenance.batch_time[:10]}, had "
        f"{counted(verdict.figures['rows'] or 0)}. {lasting_reason(verdict)}",
        *([check.reason] if check else []),
        *[f"The labels were those of the batches {', '.join(map(batch_name, change.labelled))}."]
        * bool(change.labelled),
        *(
            f"The {name} was {origin.source}, with the fingerprint {origin.fingerprint or 'unknown'}."
            for name, origin in provenance.data.items()
            if origin
        ),
        f"The holdout had {counted(documents.confusion.rows)}. All is in MLflow run {provenance.run_id}.",
    ]
    policy = provenance.policy
    assumed = [
        "The coming batches are like the labelled ones, and their labelled rows are a fair sample. Any "
        "outcomes that were still pending were projected from the delays of earlier batches."
        if change.labelled
        else "Only the class mix has changed: each class's rows are as in the holdout. No labels showed it.",
        f"Models are compared by their {METRIC_NAMES[policy.metric]}.",
        *[f"The costs, by true and then predicted class, are {policy.to_dict()['costs']}."]
        * bool(policy.costs),
        *[f"At most {counted(policy.capacity or 0)} of a batch can be acted on."] * bool(policy.capacity),
    ]
    return [Section("Evidence", found), Section("What was assumed", assumed), _effect(documents)]


def _effect(documents: Documents) -> Section:
    title, outlook = "Effect on alerts and cost", documents.verdict.outlook
    if outlook and outlook.candidate:
        return Section(title, [outlook_note(documents)], outlook_table(outlook, ("Before", "After")))
    check = documents.outcome.comparison if documents.outcome else None
    if check is None:
        return Section(title, ["No comparison was recorded."])
    compared = comparison_table(check)
    return Section(
        title, [compared.source], [("", "Before", "After"), *(row[:3] for row in compared.table[1:])]
    )


def _approval(change: Change) -> Section:
    move, provenance = change.move, change.documents and change.documents.provenance
    if provenance and provenance.approval and provenance.approval.decision == "approved":
        who = f"{move.by} approved it in Airflow at {provenance.approval.at}."
    elif move.by == f"the gate {move.gate_id}":
        who = "No person approved it. The gate is set to promote by itself, on the evidence above."
    else:
        who = f"The change was made by {move.by}."
    return Section("Who approved it", [who, *[str(move.why)] * (move.why.code != "compared")])
