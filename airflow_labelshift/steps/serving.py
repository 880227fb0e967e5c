"""The correction that serves, as numbers: stored with each run, and brought up to date when it is read."""

from dataclasses import replace
from typing import Any

from msgspec import json, structs

from airflow_labelshift.correction.transforms import identity
from airflow_labelshift.decision.cutoffs import ServingCorrection, as_numbers, numbers_on
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.stats.classes import order_by_name, show
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.tracking.batch_run import BatchRun, Tag
from airflow_labelshift.tracking.corrections import CorrectionFile
from airflow_labelshift.tracking.holdouts import load_holdout
from airflow_labelshift.tracking.registry import RegistryAlias
from airflow_labelshift.tracking.runs import as_tags, get_run, read_tag
from airflow_labelshift.tracking.session import Session


def note_serving(run: OpenRun, holdout: Holdout, **of_log: Any) -> ServingCorrection:
    """Store and return what serves. `of_log` are the fields that say where the batch's scores were."""
    base = structs.replace(_of_the_base(holdout), **of_log)
    return serving_now(run, base, store=True)


def serving_in(session: Session, run: BatchRun) -> ServingCorrection:
    """Return the numbers that a run stored. For one from before they were, return its base's."""
    found = get_run(session, run.run_id)
    if Tag.SERVING in found.data.tags:
        return read_tag(found, Tag.SERVING, ServingCorrection)
    return _of_the_base(load_holdout(session, run.run_id)[0])


def serving_now(run: OpenRun, known: ServingCorrection, *, store: bool = False) -> ServingCorrection:
    """Return what serves now, given the `known` numbers. With `store`, the run keeps any that are new."""
    version = RegistryAlias(run.session, run.watch).version("serving") or run.model_version
    if known.version != version:
        known = numbers_of(run.gate, known, version)
        if store:
            run.write(serving=known)
            run.log(tags=as_tags(Tag.SERVING, known))
    return known


def serving_values(serving: ServingCorrection) -> dict[str, Any]:
    """Return what a task's output says of the serving correction."""
    values = json.decode(json.encode(serving))
    del values["classes"]  # The output has them already, and an XCom must stay small.
    return {"serving_correction": values, "serving_threshold": serving.threshold}


def numbers_of(gate: Gate, known: ServingCorrection, version: str) -> ServingCorrection:
    """Return the numbers of any version, given those that are `known` of another."""
    saved, rule, move = gate.correction_of(version), known.rule, gate.standing.move
    order = saved and order_by_name(saved.classes, known.classes)
    if saved and not order:
        raise ConfigurationError(
            f"Version {version} was made for the classes {show(saved.classes)}, but the gate last saw "
            f"{show(known.classes)}. Run the gate once under that version."
        )
    transform = saved.transform.reordered(order) if saved and order else identity(len(known.classes))
    file = saved if isinstance(saved, CorrectionFile) else None
    # The holdout shows a model's own cut only to within the gap between two of its scores.
    if file and file.cut and file.cut[0] == known.positive_class and not known.is_stated:
        rule = replace(rule, threshold=file.cut[1])
    return structs.replace(
        as_numbers(transform, replace(rule, segment=(saved and saved.segment) or rule.segment)),
        is_stated=known.is_stated,
        score_columns=known.score_columns,
        are_logged_raw=known.are_logged_raw,
        version=version,
        base_version=file.base_version if file else version,
        since=move.at if move and move.new == version else None,
        is_exact=file is None or file.method == "adjust",
    )


def _of_the_base(holdout: Holdout) -> ServingCorrection:
    return numbers_on(holdout, identity(len(holdout.classes)))
