"""What a gate can ask of a person: the task in their words, and the commands that answer it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from msgspec import Struct

from airflow_labelshift.gate.snapshot import Acknowledgement, Challenger, Snapshot
from airflow_labelshift.reasons import Reason
from airflow_labelshift.report.formats import plain

Kind = Literal["damaged", "failed", "not_owner", "investigate", "challenger", "contradicted", "silent"]
_MORE_HOLDOUT = "add labelled rows to the holdout, or use a model that tells the classes apart better"
# By the code of the finding.
_TASKS = {
    "other_shift": "check this batch's data, and what feeds it, for a fault or a new class",
    "too_few_rows": "find out why this batch has so few rows, or use larger batches",
    "labels_could_tell": "have a sample of this batch labelled, which `labelshift sample` can draw",
    "unseen_source": "set source_prevalence to the class mix that the model was deployed for",
    "changed_column": "check the input data, or have a sample of this batch labelled",
    "refused": "review an earlier refusal, since the labels now speak for that correction",
    "newly_predicted": "find out why the model now predicts a class that it never predicted on the holdout",
    "unknown_segments": "check how the segments are spelled, or add rows of the new ones to the holdout",
    "unwatched_segment": "add rows of that segment to the holdout, or move the alias back to the base",
    "labels_stopped": "find out why no labels are arriving",
    "unrelated_labels": "check that the labels are not inverted, or joined to the wrong rows",
    "decayed": "train the model afresh on recent labels",
    "misdated": "correct the date of the batch that lies far ahead, or delete its MLflow run",
    **dict.fromkeys(
        (
            "never_predicted",
            "inseparable",
            "thin_class",
            "hidden_in_pools",
            "moved_in_pools",
            "paper_singular",
        ),
        _MORE_HOLDOUT,
    ),
}
_ANY_TASK = "look into this batch before any model is changed"
REVIEW = "check that the labels are right, and if they are, review the serving model"


@dataclass(frozen=True)
class Commands:
    """Writes the shell commands that answer a gate. `options` tell it from other gates with its id."""

    gate_id: str | None
    options: tuple[str, ...] = ()

    def to(self, verb: str, *options: str) -> str:
        gate, options = self.gate_id or "GATE", (*options, *self.options)
        words = (*options, "--", gate) if gate.startswith("-") else (gate, *options)
        return " ".join(("labelshift", verb, *map(_quoted, words)))

    def any_of(self, *verbs: str, version: str | None = None) -> tuple[str, ...]:
        """Return a command for each verb, or none without a gate. `version` keeps one off any newer model."""
        options = ("--version", version) if version else ()
        return tuple(self.to(verb, *options) for verb in verbs if self.gate_id)


def _quoted(word: str) -> str:
    """Quote a word for the shell. Characters that cannot be shown become escapes that Bash and Zsh read."""
    if word.isprintable():
        return shlex.quote(word)
    spelt = (
        char
        if char.isprintable() and char not in "'\\"
        else "".join(f"\\x{byte:02x}" for byte in char.encode())
        for char in word
    )
    return f"$'{''.join(spelt)}'"


class Need(Struct, frozen=True):
    """Something that a person must do. `task` follows "You need to"; `episode` changes with the problem."""

    kind: Kind
    task: str
    reason: str = ""
    commands: tuple[str, ...] = ()
    episode: str = ""
    since: datetime | None = None
    acknowledged: Acknowledgement | None = None

    @property
    def sentence(self) -> str:
        answers = " or ".join(f"`{command}`" for command in self.commands)
        return f"You need to: {self.task}.{f' Answer with {answers}.' if answers else ''}"


def cause_of(grounds: Reason) -> Reason:
    """Return the leading finding of a reason or, if that was blocked, what blocked it."""
    grounds = grounds.leading
    inner = grounds.figures.get("obstacle") if grounds.code == "blocked" else None
    return cause_of(inner) if isinstance(inner, Reason) else grounds


def task_for(code: str | None, columns: Sequence[str] = ()) -> str:
    if code in ("other_shift", "changed_column") and columns:
        return f"check the input data, starting with the column {plain(columns[0], 60)}"
    return _TASKS.get(code or "", _ANY_TASK)


def decide_on(
    version: str, commands: Commands, *, can_promote: bool, reason: str = "", since: datetime | None = None
) -> Need:
    """Ask for an answer on a challenger. A gate on a fixed version has no alias, so it cannot promote."""
    return Need(
        kind="challenger",
        task=f"promote version {version}, or decline it"
        if can_promote
        else f"serve version {version} and name it in model_uri, or decline it",
        reason=reason,
        commands=commands.any_of(*["promote"] * can_promote, "decline", version=version),
        episode=version,
        since=since,
    )


def free_alias(owner: str, commands: Commands, *, since: datetime | None = None) -> Need:
    return Need(
        kind="not_owner",
        task=f"reset this gate, if it should take the model over from the gate {plain(owner, 200)}",
        reason=f"The gate {owner!r} owns the alias, so this one only reports.",
        commands=commands.any_of("reset", "acknowledge"),
        episode=owner,
        since=since,
    )


def mend_run(
    task_id: str | None, error: str | None, commands: Commands, *, since: datetime | None = None
) -> Need:
    where = f"the task {plain(task_id, 200)}" if task_id else "its last task"
    return Need(
        kind="failed",
        task=f"mend what made {where} fail, and clear it in Airflow",
        reason=error or "The task's log in Airflow says why.",
        commands=commands.any_of("acknowledge"),
        episode=str(since),
        since=since,
    )


def standing_needs(
    snapshot: Snapshot,
    commands: Commands,
    *,
    owner: str | None,
    challenger: Challenger | None,
    can_promote: bool,
    correction: str | None,
) -> list[Need]:
    """Return what the gate's batches and labels still ask of a person.

    `owner` is another gate, if one has the alias, and `correction` the serving version, unless it is a base.
    """
    needs = [free_alias(owner, commands, since=snapshot.owned_since)] if owner else []
    answers = commands.any_of("acknowledge")
    if call := snapshot.call:
        task, episode = call.task or _ANY_TASK, f"{call.batch_id} {call.level}"
        needs.append(Need("investigate", task, call.reason, answers, episode, call.since))
    if challenger and not challenger.awaits_labels and not owner:
        needs.append(
            decide_on(
                challenger.version,
                commands,
                can_promote=can_promote,
                reason=challenger.reason,
                since=challenger.since,
            )
        )
    if found := snapshot.contradiction:
        undo = commands.any_of("roll-back", version=correction) if correction and not owner else ()
        needs.append(Need("contradicted", REVIEW, found.reason, undo + answers, found.batch_id, found.since))
    return needs
