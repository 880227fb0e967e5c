"""What a gate can ask of a person: the task in their words, and the commands that answer it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from airflow_labelshift.gate.snapshot import Acknowledgement
from airflow_labelshift.report.documents import Documents
from airflow_labelshift.report.formats import capitalised, plain

Kind = Literal["damaged", "failed", "not_owner", "investigate", "challenger", "contradicted", "silent"]
# A gate's state in a word or two, and what has happened.
TITLES = {
    "damaged": ("Cannot be read", "something cannot be read"),
    "failed": ("Run failed", "the run failed"),
    "not_owner": ("Only reports", "its gate only reports"),
    "investigate": ("Investigate", "a batch needs to be looked into"),
    "challenger": ("Challenger waits", "version {episode} waits for a person"),
    "contradicted": ("Labels contradict it", "labels contradict the gate"),
    "silent": ("Gone silent", "the gate has stopped running"),
}
_CAPTIONS = {
    "promote": "to serve version {version} from now on",
    "decline": "to turn version {version} down, so that its mix is not proposed again",
    "roll-back": "if version {version} does harm, to go back to the model that served before it",
    "reset": "to take the alias over, which also forgets this gate's batches",
    "acknowledge": "once that is in hand, to silence this problem without changing any model",
}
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
ANY_TASK = "look into this batch before any model is changed"


@dataclass(frozen=True)
class Commands:
    """Writes the shell commands that answer a gate. `options` say where it is, and tell it from others."""

    gate_id: str
    options: tuple[str, ...] = ()

    def to(self, verb: str, *options: str) -> str:
        gate, options = self.gate_id, (*options, *self.options)
        words = (*options, "--", gate) if gate.startswith("-") else (gate, *options)
        return " ".join(("labelshift", verb, *map(_quoted, words)))

    def need(self, kind: Kind, task: str, *verbs: str, version: str | None = None, **fields: Any) -> "Need":
        """Return a need that the `verbs` answer, the recommended one first. By default it is acknowledged."""
        offered = self.offered(*verbs or ["acknowledge"], kind=kind, version=version)
        return Need(kind, task, commands=tuple(offered), captions=tuple(offered.values()), **fields)

    def offered(self, *verbs: str, kind: Kind | None = None, version: str | None = None) -> dict[str, str]:
        """Return each verb's command with its caption. An acknowledgement is of the problem `kind` alone."""
        own, pinned = {"acknowledge": ("--kind", str(kind)), "reset": ()}, ("--version", str(version))
        return {
            self.to(verb, *own.get(verb, pinned)): _CAPTIONS[verb].format(version=version) for verb in verbs
        }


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
    """Something that a person must do.

    Attributes
    ----------
    task
        It follows "You need to".
    commands, captions
        The answers, of which the first is recommended, and what each does.
    episode
        It changes with the problem.
    run_id, approval
        The run whose report has the evidence, and the address of a request that is open in Airflow.
    """

    kind: Kind
    task: str
    reason: str = ""
    commands: tuple[str, ...] = ()
    captions: tuple[str, ...] = ()
    episode: str = ""
    since: datetime | None = None
    acknowledged: Acknowledgement | None = None
    run_id: str | None = None
    approval: str | None = None

    @property
    def outcome(self) -> str:
        return TITLES[self.kind][1].format(episode=self.episode)

    @property
    def offers(self) -> list[tuple[str, str]]:
        return offers(self.commands, self.captions, is_second=bool(self.approval))

    @property
    def sentence(self) -> str:
        answers = (f" {caption} `{command}`." for caption, command in self.offers)
        return f"You need to: {self.task}.{''.join(answers)}"


def offers(
    commands: Sequence[str], captions: Sequence[str], *, is_second: bool = False
) -> list[tuple[str, str]]:
    """Return each caption as it is shown, and its command. All but the recommended one start with "Or"."""
    return [
        (f"Or, {caption}:" if at or is_second else f"{capitalised(caption)}:", command)
        for at, (command, caption) in enumerate(zip(commands, captions, strict=True))
    ]


def task_for(documents: Documents) -> str:
    """Return what a batch whose action is `investigate` asks of a person."""
    code, columns = documents.verdict.cause, documents.fit.columns
    if code in ("other_shift", "changed_column") and columns:
        return f"check the input data, starting with the column {plain(columns[0].name, 60)}"
    return _TASKS.get(code or "", ANY_TASK)
