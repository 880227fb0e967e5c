"""What earlier releases stored, as the present format has it. Nothing else knows their fields.

Format 1 had no events, and format 2 stored class weights where format 3 stores a transform.
"""

from datetime import datetime
from typing import Any

import msgspec
import numpy as np
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from airflow_labelshift.correction.transforms import ClassWeights, with_segments
from airflow_labelshift.decision.judge import NOT_SURELY_WORSE, Margin
from airflow_labelshift.gate.snapshot import Call, LatestBatch, Snapshot
from airflow_labelshift.policy import Action
from airflow_labelshift.reasons import Reason
from airflow_labelshift.segment_keys import segment_key
from airflow_labelshift.stats.losses import floored_weights
from airflow_labelshift.tracking.batch_run import Tag
from airflow_labelshift.tracking.session import Session

Json = dict[str, Any]

# The last runs from before snapshots were kept, among which every gate that was then in use has one.
_UNMARKED_RUNS = 200
_FIELDS = {"tenure": "last_move", "rival_margin": "fit_margin"}
_CODES = {
    "anchor": "last_correction",
    "correction": "mix_moved",
    "return": "mix_returned",
    "rest_misfits": "rest_fits_poorly",
    "small_misfit": "poor_fit",
    "poor_record": "recent_poor_fits",
    "rival": "covariate_shift",
    "rivalled": "labels_could_tell",
}
_FIGURES = {
    "inseparable": {"least": "min_separation"},
    "small_gain": {"least": "min_gain"},
    "recent_poor_fits": {"misfits": "poor"},
}


def migrated(values: Any) -> Any:
    """Return a JSON record of format 1 or 2 in the present format. A plan needs `migrated_plan`."""
    if isinstance(values, list):
        return [migrated(each) for each in values]
    if not isinstance(values, dict):
        return values
    found = {name: migrated(each) for name, each in values.items()}
    if found.keys() == {"code", "figures"}:
        return _reason(found["code"], found["figures"])
    if isinstance(found.get("segments"), dict):  # A flag was "True" or "1", by the type of its column.
        found["segments"] = {segment_key(key): each for key, each in found["segments"].items()}
    if "record" in found or "verdict" in found:  # Elsewhere a key may be a user's class or segment.
        found = {_FIELDS.get(name, name): each for name, each in found.items()}
        found |= {"finding": _CODES["rivalled"]} if found.get("finding") == "rivalled" else {}
    if found.keys() >= {"causes", "since"}:
        found |= {
            "causes": [_CODES.get(each, each) for each in found["causes"]],
            "lack_of_fit": found.get("misfit"),
        }
    if found.get("event") == "Proposed" and found.get("weights"):
        found["transform"] = _transform(found["weights"], found.get("segments", {}))
    if found.keys() >= {"anchor", "weights", "base_version"}:
        found |= _correction(found["weights"], found["anchor"], found.get("source_prevalence"))
    return found


def migrated_plan(plan: Json, weights: Json, *, min_gain: float) -> Json:
    """Return a run's `anchor.json` in the present format, given its `weights.json`."""
    anchor, renewal, confirms = migrated(plan.get("anchor")), plan.get("renewal"), plan.get("confirms")
    candidate = {
        "basis": plan.get("basis", "scores"),
        "renewal": renewal,
        "confirms": confirms,
        "skipped": plan.get("skipped", []),
    }
    if anchor and weights["correction_weights"]:
        floored = floored_weights(np.array(weights["correction_weights"])).tolist()
        candidate |= {"transform": _correction(floored, anchor, None)["transform"], "reference": anchor}
        candidate["changed_segments"] = [segment_key(key) for key in plan.get("changed_segments", ())]
        trial = {
            "prevalence": anchor["prevalence"],
            "covariance": anchor["covariance"],
            "apart": list(anchor.get("segments", ())),
        }
    else:
        candidate["transform"] = None if renewal else _transform([1.0] * len(weights["classes"]), {})
        trial = {
            "prevalence": (not plan.get("at_source") and weights["prevalence"])
            or weights["source_prevalence"]
        }
    margin = NOT_SURELY_WORSE if plan.get("at_source") else Margin()
    if batches := plan.get("trial"):
        is_sure = (renewal or confirms) and not plan.get("changed_segments")
        trial, margin = (
            {"batches": batches},
            Margin(min_gain) if is_sure else Margin() if confirms else Margin(0.0, 0.0),
        )
    candidate["trial"] = trial | {"margin": msgspec.to_builtins(margin)}
    return {"candidate": candidate, "training": plan.get("training", []), "segment": plan.get("segment")}


def format_1_batch(record: Json, weights: Json, *, was_promoted: bool, timestamp: float) -> Json:
    """Return the fields of a batch's event, from the `record.json` and `weights.json` of its run."""
    return {
        "record": record["record"],
        "classes": weights["classes"],
        "version": record["serving_version"],
        # No later batch has -1, so a promotion ends the history before it.
        "last_move": -1 if was_promoted else 0,
        "place": (timestamp, 0),
    }


def format_1_promotion(run: Run) -> tuple[str | None, str | None, str] | None:
    """Return the old version, the new one and the reason, if the run promoted before there were events."""
    tags = run.data.tags
    if tags.get(Tag.OUTCOME) != "promoted" or Tag.BASE_ID in tags:
        return None
    return tags.get(Tag.MODEL_VERSION), tags.get(Tag.NEW_VERSION), tags.get(Tag.REASON, "")


def snapshot_from_tags(run: Run) -> Snapshot:
    """Return the snapshot of a run from before snapshots were kept."""
    tags = run.data.tags
    if not all(tag in tags for tag in (Tag.VERDICT, Tag.ACTION, Tag.REASON, Tag.BATCH_TIME)):
        return Snapshot(dag_id=tags.get(Tag.DAG_ID))
    time = datetime.fromisoformat(tags[Tag.BATCH_TIME])
    said: dict[str, Any] = {"batch_id": tags[Tag.BATCH_ID], "reason": tags[Tag.REASON]}
    latest = LatestBatch(
        **said, batch_time=time, run_id=run.info.run_id, verdict=tags[Tag.VERDICT], action=tags[Tag.ACTION]
    )
    call = Call(**said, since=time, task="") if latest.action == Action.INVESTIGATE else None
    return Snapshot(dag_id=tags.get(Tag.DAG_ID), latest=latest, call=call)


def runs_without_snapshot(session: Session, experiment_ids: list[str]) -> list[Run]:
    """Return the latest runs that may be from before snapshots were kept."""

    def search(*clauses: str) -> list[Run]:
        text = " AND ".join((f"tags.`{Tag.GATE_KEY}` != ''", *clauses))
        return list(session.client.search_runs(experiment_ids, text, max_results=_UNMARKED_RUNS))

    try:
        return search(f"tags.`{Tag.SNAPSHOT}` IS NULL")
    except MlflowException as error:
        if error.error_code != "INVALID_PARAMETER_VALUE":
            raise
        return search()  # An older server cannot search for the lack of a tag.


def _correction(weights: list[float], anchor: Json, source: list[float] | None) -> Json:
    if source is None and min(weights) > 0:
        # Format 1 had none, but its weights lead from there to the anchor.
        shares = np.divide(anchor["prevalence"], weights)
        source = (shares / shares.sum()).tolist()
    own = {key: each["weights"] for key, each in anchor.get("segments", {}).items()}
    return {"transform": _transform(weights, own), "source_prevalence": source}


def _transform(weights: list[float], segments: dict[str, list[float]]) -> Json:
    own = {key: ClassWeights.of(each) for key, each in segments.items()}
    return with_segments(ClassWeights.of(weights), own).to_dict()


def _reason(code: str, figures: Json) -> Json:
    if code in ("doubted", "rivalled", "not_chased"):  # The objection was a clause, and is now the sentence.
        why = figures.pop("why")
        code, figures = code if code == "rivalled" else why["code"], figures | why["figures"]
    elif code == "overruled":
        figures = figures.pop("finding")["figures"] | figures
    elif code == "unconfirmed":
        move, saving = (msgspec.convert(figures[name], Reason) for name in ("move", "saving"))
        promise = "will be made if later batches show that the move lasts"
        text = f"{move}. A correction would save {saving}, and {promise}."
        code, figures = "text", {"text": text}
    code = _CODES.get(code, code)
    return {
        "code": code,
        "figures": {_FIGURES.get(code, {}).get(name, name): each for name, each in figures.items()},
    }
