"""Seeded histories of a gate in this process, and what each rendering of it says after every event."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from html import unescape

import msgspec
import numpy as np
from msgspec.structs import replace
from scipy.special import softmax

from airflow_labelshift import Monitor, Policy
from airflow_labelshift.decision.case import State
from airflow_labelshift.gate.player import check_answer
from airflow_labelshift.gate.snapshot import Acknowledgement, Snapshot
from airflow_labelshift.reasons import because
from airflow_labelshift.report.documents import Origin, Progress, Provenance, describe
from airflow_labelshift.report.formats import percent
from airflow_labelshift.report.messages import notices
from airflow_labelshift.report.needs import Commands
from airflow_labelshift.report.page import describe_run, render_report
from airflow_labelshift.report.status import GateStatus, LastRun
from airflow_labelshift.report.status_views import gate_lines, overview_lines, render_overview
from airflow_labelshift.report.view import Registry, after_audit, after_batch, after_change, top_of, view_of
from tests.support.pages import words

# The source mix, and where each class's rows lie. The last two classes of "pooled" lie together.
KINDS = {
    "two classes": ([0.8, 0.2], [[0, 0], [2, 0]]),
    "segments": ([0.8, 0.2], [[0, 0], [2, 0]]),
    "pooled": ([0.4, 0.3, 0.3], [[2, 0], [0, 0], [0, 0]]),
    "three classes": ([0.5, 0.3, 0.2], [[0, 0], [2, 0], [0, 2]]),
}
COMMANDS, URI = Commands("monitor"), "models:/fraud@champion"


class History:
    """It makes the calls that the steps make, with a `Monitor` in place of MLflow."""

    def __init__(self, kind, seed=0):
        self.rng, self.has_segments = np.random.default_rng(seed), kind == "segments"
        self.source, self.means = map(np.array, KINDS[kind])
        labels, scores, segment = self.draw(self.source, 3000)
        self.monitor = Monitor(labels, scores, segment=segment)
        self.gate, self.snapshot, self.records, self.unlabelled = self.monitor._gate, Snapshot(), {}, []

    def draw(self, mix, rows):
        """With segments, only the north has `mix`."""
        is_north = self.rng.random(rows) < (0.5 if self.has_segments else 1)
        labels = np.where(is_north, *(self.rng.choice(len(mix), rows, p=each) for each in (mix, self.source)))
        points = self.means[labels] + self.rng.normal(size=(rows, 2))
        scores = softmax(
            points @ self.means.T - (self.means**2).sum(axis=1) / 2 + np.log(self.source), axis=1
        )
        return labels, scores, np.where(is_north, "north", "south") if self.has_segments else None

    def batch(self, mix, *, broken=False, promote=True):
        name, time = (
            f"day{len(self.records)}",
            datetime(2026, 1, 1, tzinfo=UTC) + timedelta(len(self.records)),
        )
        labels, scores, segment = self.draw(np.array(mix), 1500)
        if broken:
            scores[::2] = scores[0]
        found = self.monitor.check(scores, batch_id=name, batch_time=time, segment=segment)
        self.unlabelled.append((name, time, labels, scores, segment))
        names = {
            "gate_id": "monitor",
            "batch_id": name,
            "run_id": name,
            "experiment_id": "1",
            "model_uri": URI,
        }
        versions = {"model_name": "fraud", "model_version": found.memory.version, "base_version": "base"}
        data = {"target": Origin(f"{name}.parquet", None)}
        known = Provenance(
            **names,
            **versions,
            batch_time=time.isoformat(),
            policy=Policy(),
            packages={},
            data=data,
            notes=[],
        )
        documents = replace(describe(found), outcome=Progress(), provenance=known)
        self.snapshot = after_batch(self.snapshot, found, documents, base="base")
        if found.action == "retrain":
            comparison = check_answer(self.monitor, found)
            self.monitor.adopt(found) if promote else self.monitor.hold(found)
            version = self.gate.alias.version("serving" if promote else "challenger")
            outcome = Progress(
                comparison=comparison, outcome="promoted" if promote else "challenger", version=version
            )
            documents = replace(documents, outcome=outcome)
        return self.publish(documents)

    def label(self, *, hidden=0.0):
        """Label the oldest unlabelled batch. The share `hidden` of its rows have turned to the last class."""
        name, time, labels, scores, segment = self.unlabelled.pop(0)
        labels = np.where(self.rng.random(len(labels)) < hidden, len(self.source) - 1, labels)
        audit = self.monitor.learn(name, labels, scores, segment=segment)
        audit = replace(audit, serving_version=self.records[name].verdict.serving_version)
        self.snapshot = after_audit(
            self.snapshot, audit, batch_id=name, batch_time=time, run_id=name, base="base"
        )
        return self.publish(replace(self.records[name], audit=audit))

    def answer(self):
        """A person answers the first need, or else rolls back."""
        need, serving, why = (
            next(iter(self.view().open_needs), None),
            self.monitor._version,
            because("adopted"),
        )
        if need and need.kind == "challenger":
            (waiting,) = self.gate.standing.within(State.CHALLENGER)
            if self.rng.random() < 0.5:
                self.gate.promote(waiting.id, why, over=serving)
            else:
                self.gate.move(waiting.id, State.DECLINED, why)
        elif need:
            seen = Acknowledgement(episode=need.episode, by="ada", why="Known.", at=datetime.now(UTC))
            self.snapshot = replace(
                self.snapshot, acknowledged=self.snapshot.acknowledged | {need.kind: seen}
            )
        elif serving != "base":
            self.gate.roll_back("base", because("undone", note="No."), over=serving, by="ada")
        self.snapshot = self.snapshot.with_candidates(self.gate.standing, is_owner=True)

    def publish(self, documents):
        self.records[documents.provenance.run_id] = documents
        self.snapshot = after_change(
            self.snapshot.with_candidates(self.gate.standing, is_owner=True), documents
        )
        return documents

    def view(self):
        names = dict.fromkeys(("experiment", "experiment_id", "key", "report_run_id"), "1")
        last = LastRun(list(self.records)[-1], datetime.now(UTC), "FINISHED")
        flags = {"dry_run": False, "needs_attention": False, "attention": []}
        gate = GateStatus(
            gate_id="monitor", model_name="fraud", model_uri=URI, last_run=last, **names, **flags
        )
        aliases = {role: self.gate.alias.version(role) for role in ("serving", "challenger")}
        return view_of(gate, self.snapshot, Registry(**aliases, base="base", owner="monitor"), COMMANDS)

    def report(self, run_id=None):
        return render_report(self.records[run_id or list(self.records)[-1]], self.view())


def play(seed, length=8):
    """Yield a random history after each of its events."""
    history = History(list(KINDS)[seed % len(KINDS)], seed)
    rng, mix = history.rng, history.source
    for _ in range(length):
        act = rng.choice(["batch", "label", "answer"], p=[0.5, 0.25, 0.25]) if history.records else "batch"
        if act == "label" and history.unlabelled:
            history.label(hidden=rng.choice([0, 0.4]))
        elif act == "answer":
            history.answer()
        else:
            mix = (mix, history.source, rng.dirichlet(2 * np.ones(len(mix))))[
                rng.choice(3, p=[0.3, 0.2, 0.5])
            ]
            history.batch(mix, broken=rng.random() < 0.15, promote=rng.random() < 0.7)
        yield history


@dataclass(frozen=True)
class Said:
    """What a reader finds in a text. None is for what that kind of text does not give."""

    tasks: tuple | None = None
    commands: tuple | None = None
    share: str | None = None
    action: str | None = None


def read(text, *, gives=("tasks", "commands", "share", "action")):
    text = " ".join(unescape(text).replace("\\", "").split())
    tasks = tuple(re.findall(r"You need to: (.*?)\.(?: |$)", text))
    share = re.search(r"Class “.*?” is ([\d.]+%)|class mix is (unknown)", text)
    action = re.search(r"(?:Last batch .*?: [a-z ]+,|, action) (keep|retrain|investigate)", text)
    found = {
        "tasks": ("both",) if tasks and "Nothing to do" in text else tasks,
        "commands": tuple(re.findall(r": `?(labelshift (?!status)\S+ \S+(?: --\w+ \w+)?)", text)),
        "share": (share[1] or share[2]) if share else "absent",
        "action": action[1] if action else "absent",
    }
    return Said(**{name: found[name] for name in gives})


def read_json(gate):
    needs = [need for need in gate["attention"] if gate["needs_attention"] and not need["acknowledged"]]
    share = gate["mix"].get(gate["followed"])
    commands = tuple(command for need in needs for command in need["commands"])
    shown = "unknown" if share is None else percent(share)
    return Said(tuple(need["task"] for need in needs), commands, shown, gate["action"])


def differences(history):
    """Return how the renderings differ from `status --json`, and which old reports still ask."""
    gate, (*_, latest) = history.view(), history.records.values()
    page, values = history.report(), json.loads(msgspec.json.encode(gate))
    expected = read_json(values)
    said = {
        "report": read(words(page)),
        "description": read(describe_run(latest, gate), gives=("tasks", "commands", "share")),
        "status": read("\n".join(overview_lines([gate]))),
        "status GATE": read("\n".join(gate_lines(gate))),
        "card": read(words(render_overview([gate]))),
        "todo": read(top_of(latest, gate).todo, gives=("tasks", "commands")),
        "trend": Said(share="unknown" if gate.trend[-1] is None else percent(gate.trend[-1])),
    }
    if 'id="shares"' in page:
        cell = re.search(rf"<tr><th>{gate.followed}</th><td>.*?</td><td><b>(.*?)</b>", page)
        said["table of shares"] = Said(share=cell[1])
    found = [
        f"{name} has the {field} {value}, and not {getattr(expected, field)}"
        for name, each in said.items()
        for field, value in vars(each).items()
        if value not in (None, getattr(expected, field))
    ]
    for kind, notice in notices(gate, history.snapshot, COMMANDS, lambda *_: {}):
        told = read(notice.for_templates()["text"])
        if (
            bool(told.tasks) != bool(expected.tasks)
            or not set(told.tasks) <= set(expected.tasks)
            or told.share != expected.share
        ):
            found.append(f"the notice of {kind} has {told}")
    if ('<header class="stable"' in page and (expected.tasks or expected.action != "keep")) or (
        expected.action == "investigate" and not gate.attention
    ):
        found.append("the report is calm although a person is called")
    for run_id, record in list(history.records.items())[:-1]:
        text = describe_run(record, gate)
        is_current = read(text).tasks == expected.tasks and run_id in gate.reports
        if not is_current and re.search("You need to|Nothing to do", text):
            found.append(f"the report of {run_id} still says what to do")
    return found
