"""Measure the base on the holdout."""

import logging
from dataclasses import replace

from airflow_labelshift.data import Readable
from airflow_labelshift.errors import ModelError, TrackingError
from airflow_labelshift.report.documents import Confusion, describe_confusion
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.measurement import Measurement
from airflow_labelshift.steps.feasibility import check_at_the_start
from airflow_labelshift.steps.loading import loaded, scorer_for
from airflow_labelshift.steps.record import is_sealed, open_gate, under_source
from airflow_labelshift.steps.scoring import score_holdout
from airflow_labelshift.tracking.batch_run import BatchRun
from airflow_labelshift.tracking.documents import read_document, write_documents
from airflow_labelshift.tracking.holdouts import (
    HoldoutFile,
    checksum,
    latest_holdout,
    load_holdout,
    store_holdout,
)
from airflow_labelshift.tracking.names import digest
from airflow_labelshift.tracking.runs import log_values
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)

# Raise it whenever a model comes to be fed or read otherwise: stored scores would no longer match a batch's.
_FEEDING = 2


def measure_model(
    session: Session, run: BatchRun, *, holdout: Readable, measurement: Measurement
) -> Confusion:
    """Store the base's scores on the holdout, and its confusion matrix."""
    if is_sealed(session, run.run_id):
        try:
            load_holdout(session, run.run_id)
        except TrackingError:
            _score_or_reuse(session, run, holdout, measurement)
        return read_document(session, run.run_id, "confusion", Confusion)
    measured = _score_or_reuse(session, run, holdout, measurement)
    confusion = describe_confusion(under_source(session, run, open_gate(session, run), measured))
    write_documents(session, run.run_id, confusion=confusion)
    log_values(session, run.run_id, metrics={"sigma_min": confusion.sigma_min})
    return confusion


def _score_or_reuse(session: Session, run: BatchRun, source: Readable, measurement: Measurement) -> Holdout:
    fingerprint = source.fingerprint()
    key = fingerprint and digest(
        fingerprint, repr(source.logged), repr(measurement), _FEEDING, run.environment
    )
    holdout, last = latest_holdout(session, run) or (None, None)
    if holdout and last and key and key == last.key:
        log.info("The holdout has not changed, so its scores from MLflow run %s are used.", last.run_id)
    else:
        if measurement.segment and source.logged:
            measurement = replace(measurement, weights_by_segment=_takes(session, run, measurement.segment))
        with scorer_for(session, run, source) as base:
            holdout = score_holdout(source, base, measurement)
            if base is not None:
                check_at_the_start(run, base, holdout)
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
    )
    store_holdout(session, run, holdout, file)
    return holdout


def _takes(session: Session, run: BatchRun, column: str) -> bool:
    """Whether it is one of the base's inputs. A gate that only reads logs need not be able to load that."""
    try:
        with loaded(session, run.base_uri, run.environment) as base:
            return base.position_of(column) is not None
    except ModelError as error:
        log.warning("The segments will get no weights of their own. %s", error)
        return False
