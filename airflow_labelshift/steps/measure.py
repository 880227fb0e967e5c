"""Score with the base: the holdout, and a batch in shards on separate workers."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from airflow_labelshift.correction.holdout_checks import check_unseen
from airflow_labelshift.data import Readable
from airflow_labelshift.errors import DataError, LabelShiftError, ModelError, TrackingError
from airflow_labelshift.models.scorer import Scorer
from airflow_labelshift.report.documents import Confusion, describe_confusion
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.stats.summary import BatchSummary, merge_summaries
from airflow_labelshift.steps.loading import check_at_the_start, load, scorer_for
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.steps.scoring import hash_source, score_holdout, summarize_batch
from airflow_labelshift.tracking.batch_run import digest
from airflow_labelshift.tracking.documents import read_file, write_files
from airflow_labelshift.tracking.holdouts import (
    HoldoutFile,
    checksum,
    latest_holdout,
    load_holdout,
    store_holdout,
)

log = logging.getLogger(__name__)

# Raise it whenever a model comes to be fed or read otherwise: stored scores would no longer match a batch's.
_SCORING_VERSION = 2
_REDO = "Clear every score_shard task of this run, and the tasks after them."


def measure_model(
    run: OpenRun,
    *,
    holdout: Readable,
    measurement: Measurement,
    train: Readable | None = None,
) -> Confusion:
    """Store the base's scores on a holdout that has no rows of `train`, and its confusion matrix."""
    if run.is_sealed():
        try:
            load_holdout(run.session, run.run_id)
        except TrackingError:
            _score_or_reuse(run, holdout, measurement)
        return run.read("confusion", Confusion)
    measured = _score_or_reuse(run, holdout, measurement, train)
    confusion = describe_confusion(run.under_source(measured))
    run.write(confusion=confusion)
    run.log(metrics={"sigma_min": confusion.sigma_min})
    return confusion


def _score_or_reuse(
    run: OpenRun, source: Readable, measurement: Measurement, train: Readable | None = None
) -> Holdout:
    fingerprint = source.fingerprint()
    settings = [repr(source.logged), repr(measurement), _SCORING_VERSION, run.environment]
    key = fingerprint and digest(fingerprint, *settings, *([run.correction] if measurement.segment else []))
    holdout, last = latest_holdout(run.session, run) or (None, None)
    zones: Mapping[str, str] = {}
    if holdout and last and key and key == last.key:
        zones = last.zones
        log.info("The holdout has not changed, so its scores from MLflow run %s are used.", last.run_id)
    else:
        if measurement.segment and source.logged:
            can_differ = not run.has_model or _logged_can_differ(run, measurement.segment)
            measurement = replace(measurement, weights_by_segment=can_differ)
        with scorer_for(run, source, zones={}) as base:
            holdout = score_holdout(source, base, measurement)
            if base is not None:
                zones = base.zones
                check_at_the_start(run, base, holdout)
                can_differ = _can_differ_by(measurement.segment, base, run)
                holdout = replace(
                    holdout, measurement=replace(holdout.measurement, weights_by_segment=can_differ)
                )
    known = last.checked_with if last else None
    checked_with, unsearched = _search_training(run, source, holdout, train, known) if train else (None, None)
    file = HoldoutFile(
        run_id=run.run_id,
        sha256=holdout.checksum,
        key=key,
        source=source.description,
        fingerprint=fingerprint,
        label=measurement.label,
        entity=measurement.entity,
        segment=measurement.segment,
        weights_by_segment=holdout.measurement.weights_by_segment,
        changed=last is not None and last.sha256 != holdout.checksum,
        columns=checksum(holdout.columns.to_bytes()) if holdout.columns else None,
        check_columns=wanted if isinstance(wanted := measurement.check_columns, bool) else tuple(wanted),
        zones=dict(zones),
        states_order=bool(measurement.classes) or measurement.positive_class is not None,
        checked_with=checked_with,
        unsearched=unsearched,
    )
    store_holdout(run.session, run, holdout, file)
    return holdout


def _search_training(
    run: OpenRun, source: Readable, holdout: Holdout, train: Readable, known: str | None
) -> tuple[str | None, str | None]:
    """Refuse a holdout that has rows of `train`. Read nothing if the pair's key is `known`.

    Return that key, or else why `train` could not be searched.
    """
    try:
        # A query has no fingerprint and may return its rows in any order, so its counts stand for it.
        key = digest(
            source.fingerprint() or holdout.counts.tolist(), train.fingerprint() or train.description
        )
        if key == known:
            return key, None
        with load(run) as base:
            try:
                held, columns = hash_source(source, base, holdout.measurement)
            except DataError as error:
                if not source.logged:
                    raise
                log.warning("The holdout is a log that cannot be compared with the training rows. %s", error)
                return None, None
            trained, _ = hash_source(train, base, holdout.measurement, columns=columns)
    except (LabelShiftError, OSError) as error:
        # The training data may be within reach of the refit alone, which then searches it.
        if run.correction == "adjust":
            raise
        cause = run.session.endpoint.redact(str(error))
        return None, f"The holdout could not be searched for rows of {train.description}. {cause}"
    check_unseen(held, trained, train.description)
    return key, None


def _can_differ_by(column: str | None, base: Scorer, run: OpenRun) -> bool:
    """Whether a correction of the base can differ by `column`. Intercepts are the same for all rows."""
    return base.position_of(column) is not None and (run.correction != "adjust" or base.takes_any_transform)


def _logged_can_differ(run: OpenRun, column: str) -> bool:
    """The same for logged scores. False if the base cannot be loaded here."""
    try:
        with load(run) as base:
            return _can_differ_by(column, base, run)
    except ModelError as error:
        log.warning("The segments will get no weights of their own. %s", error)
        return False


def score_shard(run: OpenRun, *, target: Readable, index: int, count: int) -> dict[str, Any]:
    """Store one shard's summary in the run, and return the receipt that `merge_shards` needs."""
    if run.is_sealed():
        return {"index": index, "count": count}
    holdout, file = load_holdout(run.session, run.run_id, with_columns=True)
    inputs = _inputs_digest(run, target, file)
    with scorer_for(run, target, zones=file.zones) as base:
        summary = summarize_batch(
            target, base, holdout.measurement, shard=(index, count), columns=holdout.columns
        )
    content = summary.to_bytes()
    write_files(run.session, run.run_id, {_shard_file(index): content})
    return {
        "index": index,
        "count": count,
        "rows": summary.rows,
        "inputs": inputs,
        "sha256": checksum(content),
    }


def merge_shards(
    run: OpenRun,
    receipts: Iterable[Mapping[str, Any]],
    *,
    target: Readable,
    file: HoldoutFile,
) -> BatchSummary:
    """Merge the shards, provided that all are there and all were cut from the same files."""
    shards = sorted(receipts, key=lambda receipt: receipt["index"])
    found = [(shard["index"], shard["count"]) for shard in shards]
    if not shards or found != [(index, len(shards)) for index in range(len(shards))]:
        raise DataError(f"Only some shards of the batch were scored (index, count): {found}. {_REDO}")
    if {shard["inputs"] for shard in shards} != {_inputs_digest(run, target, file)}:
        raise DataError(
            f"{target.description}, the holdout or the model changed while the shards were scored, so rows "
            f"could be missed or counted twice. Wait until the batch is complete. {_REDO}"
        )
    return merge_summaries(_read_shard(run, shard) for shard in shards)


def _read_shard(run: OpenRun, shard: Mapping[str, Any]) -> BatchSummary:
    content = read_file(run.session, run.run_id, _shard_file(shard["index"]))
    if content is None or checksum(content) != shard["sha256"]:
        raise TrackingError(f"The summary of shard {shard['index']} is missing or damaged in MLflow. {_REDO}")
    return BatchSummary.from_bytes(content)


def _inputs_digest(run: OpenRun, target: Readable, file: HoldoutFile) -> str:
    return digest(run.base_version, file.sha256, target.fingerprint(), *filter(None, [file.columns]))


def _shard_file(index: int) -> str:
    return f"shards/{index}.npz"
