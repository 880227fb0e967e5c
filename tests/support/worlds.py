"""One story told twice: to a gate in this process, and to one on real MLflow.

A story is a list of acts, each a method with its arguments. Label shift holds in all sound batches.
"""

from copy import deepcopy
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from airflow_labelshift import Policy
from airflow_labelshift.decision.case import State
from airflow_labelshift.decision.promotion import check_promotion, evidence_for
from airflow_labelshift.errors import ModelError
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.gate.memory import SavedCorrection, Viewpoint
from airflow_labelshift.gate.source_mix import Lead
from airflow_labelshift.gate.store import ProcessAlias, ProcessStore
from airflow_labelshift.reasons import because
from airflow_labelshift.report.documents import Approval
from airflow_labelshift.stats.holdout import holdout_from_arrays
from airflow_labelshift.stats.losses import reweight_scores
from airflow_labelshift.stats.predictions import Measurement, parse_predictions
from airflow_labelshift.stats.summary import summarize
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.steps.promote import promote_model, record_decision
from airflow_labelshift.tracking.session import connect
from tests.support import gate_steps
from tests.support.fraud import LABEL, SOURCE, draw

BINARY, POLICY, FEATURES = Measurement((0, 1)), Policy(), ["amount", "velocity"]
SHARES = (0.05, SOURCE, SOURCE, 0.45, 0.6, 0.85)
PEOPLE = (
    "accept",
    "roll_back",
    "save_again",
    "pick",
    "switch_alias",
    "copy",
    "rename",
    "new_holdout",
    "new_base",
    "purge_run",
    "delete_version",
)


def story(seed, length):
    """Batches that shift, return, break, come late or come again, with people's acts between them."""
    rng, share, day, days = np.random.default_rng(seed), SOURCE, 10, {}
    for _ in range(length):
        kind = (
            rng.choice(["next", "backfill", "retry", "person"], p=[0.47, 0.06, 0.07, 0.4]) if days else "next"
        )
        if kind == "person":
            yield str(rng.choice(PEOPLE)), {"share": share, "seed": int(rng.integers(10, 10**6))}
        elif kind == "retry":
            yield "run", days[rng.choice(list(days)[-3:])]
        else:
            share = rng.choice(SHARES) if rng.random() < 0.5 else share
            day += 2 * (kind == "next")
            at = day if kind == "next" else day - 2 * int(rng.integers(3)) - 1
            batch = {
                "day": at,
                "share": share,
                "seed": int(rng.integers(10, 10**6)),
                "broken": rng.random() < 0.07,
            }
            yield (
                "run",
                days.setdefault(
                    at, batch | {"promote": (True, True, True, False, "decline")[rng.integers(5)]}
                ),
            )


@cache
def trained(share, seed):
    rows = draw(3000, share, seed)
    return LogisticRegression().fit(rows[FEATURES], rows[LABEL])


def batch_rows(share, seed, broken):
    rows = draw(2000, share, seed)[FEATURES]
    return rows.assign(amount=2.5) if broken else rows


@dataclass(frozen=True)
class Answer:
    """`believed` is what the gate takes `version` to add to the base's log odds."""

    verdict: str
    action: str
    outcome: str | None
    version: str
    believed: float


@dataclass(eq=False)
class Version:
    model: LogisticRegression
    base: "Version | None" = None
    correction: SavedCorrection | None = None

    @property
    def root(self):
        return self.base if self.correction else self

    @property
    def added_log_odds(self):
        return float(np.diff(np.log(self.correction.transform.weights))[0]) if self.correction else 0.0

    def scores(self, rows):
        scores = self.model.predict_proba(rows[FEATURES])
        return (
            reweight_scores(scores, np.array(self.correction.transform.weights))
            if self.correction
            else scores
        )


@dataclass
class ProcessWorld:
    """A registry in dictionaries. A person's act returns the same change for MLflow, if it makes one."""

    holdout: tuple = (SOURCE, 2)
    watched: str = "champion"
    stores: dict = field(default_factory=dict)
    results: dict = field(default_factory=dict)
    sources: dict = field(default_factory=dict)
    since_renaming: dict = field(default_factory=dict)

    def __post_init__(self):
        self._start(Version(trained(SOURCE, 1)))

    def _start(self, version):
        self.versions, self.last_version, self.watched = {"1": version}, 1, "champion"
        self.aliases = {name: ProcessAlias(name, {"serving": "1"}) for name in ("champion", "canary")}
        self.stores, self.results, self.since_renaming = {}, {}, {}

    @property
    def alias(self):
        return self.aliases[self.watched]

    @property
    def serving(self):
        return self.versions[self.alias.version("serving")]

    def run(self, day, share, seed, broken, promote):
        if (recorded := self.results.get((self.watched, day))) and recorded[2]:
            return recorded[0]
        over, base = self.alias.version("serving"), self.serving.root
        gate = Gate(
            gate_id="gate",
            base=next((number for number, version in self.versions.items() if version is base), "elsewhere"),
            alias=self.alias,
            store=self.stores.setdefault(base, ProcessStore(POLICY.remembered)),
            correction_of=lambda number: (
                (number in self.versions and self.versions[number].correction) or None
            ),
        )
        last = next(
            (found for (alias, _), found in reversed(self.results.items()) if alias == self.watched), None
        )
        gate.notice(over, came_from=last[3] if last and last[1] is not base else None)
        if (
            (challenger := self.versions.get(self.alias.version("challenger")))
            and challenger.correction
            and challenger.root is not base
        ):
            self.alias.point("challenger", None)
        rows, source = draw(3000, *self.holdout), self.sources.get(base.model)
        holdout = holdout_from_arrays(rows[LABEL], base.scores(rows), BINARY)
        holdout = gate.with_source(holdout, earlier=lambda: [Lead((0, 1), source)] if source else [])
        self.sources[base.model] = tuple(holdout.source_prevalence)
        time = datetime(2025, 12, 31, tzinfo=UTC) + timedelta(day)
        soon = (self.since_renaming.get((self.watched, day + days)) for days in range(1, 33))
        view = Viewpoint(f"day {day}", time, over, POLICY.remembered, next(filter(None, soon), None))
        summary = summarize(parse_predictions(base.scores(batch_rows(share, seed, broken)), BINARY))
        assessment = gate.assess(holdout, summary, POLICY, view)
        if recorded:
            self._forget(self.watched, day)
        gate.enter(assessment)
        self.since_renaming[self.watched, day] = assessment.record
        outcome = (
            self._correct(gate, assessment, view, rows, promote) if assessment.action == "retrain" else None
        )
        memory = assessment.memory
        believed = float(np.diff(np.log(assessment.case.serving.weights))[0])
        answer = Answer(assessment.verdict, assessment.action, outcome, memory.version, believed)
        self.results[self.watched, day] = (
            answer,
            base,
            outcome in ("challenger", "promoted", "declined"),
            self.alias.version("serving"),
        )
        return answer

    def _correct(self, gate, assessment, view, rows, promote):
        base, asked, over, holdout = (
            self.serving.root,
            assessment.candidate,
            view.version,
            assessment.case.holdout,
        )
        if hasattr(base.model, "was_corrected"):
            return "refused"
        built = base
        if not asked.is_base:
            built = Version(
                base.model,
                base,
                SavedCorrection(classes=(0, 1), transform=asked.transform, reference=asked.reference),
            )
        models = (parse_predictions(version.scores(rows), BINARY) for version in (built, self.serving))
        wins = check_promotion(asked, *models, evidence_for(asked, holdout, ()), POLICY).wins
        name, why = f"{self.watched} {assessment.batch_id}", because("adopted")
        gate.propose(name, asked, (0, 1), view)
        if not wins:
            return gate.move(name, State.LOST, why).state
        if built is base and gate.base != "elsewhere":
            candidate = gate.enlist(name, why, register=lambda: gate.base)
        else:
            candidate = gate.enlist(
                name, why, register=lambda: self._add(Version(base.model, base) if asked.is_base else built)
            )
        if promote == "decline":
            return gate.move(name, State.DECLINED, because("declined", by="A person")).state
        return (gate.promote(name, why, over=over) if promote else candidate).state

    def _add(self, version):
        self.last_version += 1
        self.versions[str(self.last_version)] = version
        return str(self.last_version)

    def _move(self, number):
        if number in self.versions:
            self.alias.point("serving", number)
            return "move", number
        return None

    def _forget(self, alias, day):
        for store in self.stores.values():
            batches = store._assessed.get(("gate", alias), [])
            batches[:] = [event for event in batches if event.record.batch_id != f"day {day}"]

    def accept(self, **_):
        return self._move(self.alias.version("challenger"))

    def roll_back(self, **_):
        return self._move(self.alias.version("previous"))

    def save_again(self, **_):
        """The serving correction is loaded and registered as if it were a model of its own."""
        if not self.serving.correction:
            return None
        model = deepcopy(self.serving.model)
        model.intercept_, model.was_corrected = model.intercept_ + self.serving.added_log_odds, True
        self._move(self._add(Version(model)))
        return ("save_again",)

    def pick(self, seed, **_):
        return self._move(list(self.versions)[seed % len(self.versions)])

    def switch_alias(self, **_):
        self.watched = "canary" if self.watched == "champion" else "champion"
        return "watch", self.watched

    def copy(self, **_):
        original = self.serving
        self._start(Version(original.model, original.root, original.correction))
        return ("copy",)

    def rename(self, **_):
        self.since_renaming = {}
        return ("rename",)

    def new_holdout(self, share, seed):
        # A base that is first measured on rows of another mix than its own is taken as deployed for that.
        if any(version.model not in self.sources for version in self.versions.values()):
            return None
        self.holdout = share, seed
        return "holdout", share, seed

    def new_base(self, seed, **_):
        self._move(self._add(Version(trained(self.holdout[0], seed))))
        return "register", self.holdout[0], seed

    def purge_run(self, seed, **_):
        earlier = list(self.results)[:-2]
        if not earlier:
            return None
        key = earlier[seed % len(earlier)]
        self._forget(*key)
        del self.results[key]
        self.since_renaming.pop(key, None)
        return "purge", *key

    def delete_version(self, seed, **_):
        serving = {alias.version("serving") for alias in self.aliases.values()}
        spare = [
            number
            for number, version in self.versions.items()
            if version.correction and number not in serving
        ]
        if not spare:
            return None
        del self.versions[number := spare[seed % len(spare)]]
        for alias in self.aliases.values():
            alias.versions = {role: version for role, version in alias.versions.items() if version != number}
        return "delete", number


class MlflowWorld:
    def __init__(self, fraud):
        self.fraud, self.client, self.watched, self.runs = fraud, fraud.registry.client, "champion", {}
        fraud.move("1", "canary")

    def run(self, day, share, seed, broken, promote):
        batch_rows(share, seed, broken).to_parquet("batch.parquet")
        uri = f"models:/{self.fraud.name}@{self.watched}"
        gate = gate_steps.Gate(
            self.fraud, "batch.parquet", day=day, promote=promote is True, adjust=True, model_uri=uri
        )
        try:
            gate.run()
        except ModelError as error:
            if "on top of the first" not in str(error):
                raise
            gate.result["outcome"] = "refused"
        if promote == "decline" and gate.result.get("outcome") == "challenger":
            with connect(gate.endpoint) as session:
                run = OpenRun.of(session, gate.pinned)
                record_decision(run, Approval("rejected", gate.batch.batch_time, "A person"))
                gate.result["outcome"] = promote_model(run, promote="approval").values["outcome"]
        self.runs[self.watched, day] = gate
        weights, version = gate.document("weights"), gate.document("verdict")["serving_version"]
        believed = logit(weights["serving_prevalence"][1]) - logit(weights["source_prevalence"][1])
        return Answer(
            *gate.answer, gate.result.get("outcome"), version if version.isdigit() else "elsewhere", believed
        )

    def scores(self, rows):
        return self.fraud.registry.load(self.fraud.name, self.fraud.aliases[self.watched]).predict_proba(
            rows[FEATURES]
        )

    def move(self, number):
        self.fraud.move(number, self.watched)

    def save_again(self):
        model = self.fraud.registry.load(self.fraud.name, self.fraud.aliases[self.watched])
        self.fraud.registry.register(
            self.fraud.name, model, draw(10, SOURCE, 1)[FEATURES], alias=self.watched
        )

    def watch(self, alias):
        self.watched = alias

    def copy(self):
        original, self.fraud.name = f"models:/{self.fraud.name}@{self.watched}", f"{self.fraud.name}c"
        self.client.copy_model_version(original, self.fraud.name)
        self.watched, self.runs = "champion", {}
        for alias in ("champion", "canary"):
            self.fraud.move("1", alias)

    def rename(self):
        self.client.rename_registered_model(self.fraud.name, f"{self.fraud.name}r")
        self.fraud.name += "r"

    def holdout(self, share, seed):
        draw(3000, share, seed).to_parquet(self.fraud.holdout)

    def register(self, share, seed):
        draw(3000, share, seed).to_parquet(self.fraud.train)
        self.fraud.register(alias=self.watched)

    def purge(self, alias, day):
        self.fraud.registry.purge(self.runs.pop((alias, day)).pinned.run_id)

    def delete(self, number):
        self.client.delete_model_version(self.fraud.name, number)
