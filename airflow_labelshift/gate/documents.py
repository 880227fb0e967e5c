"""An assessment as strict JSON, for MLflow, the report and the command line."""

from math import isfinite
from typing import Any

from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.findings import serving_mix
from airflow_labelshift.gate.memory import BatchRecord, Memory
from airflow_labelshift.stats.holdout import Holdout

_PER_CLASS = ("weights", "weights_low", "weights_high", "prevalence", "prevalence_low", "prevalence_high")
_HISTORY_FIELDS = ("batch_id", "batch_time", "verdict", "action", "rows", "prevalence", "low", "high")


def describe(assessment: Assessment, holdout: Holdout, memory: Memory) -> dict[str, dict[str, Any]]:
    """The documents by name. Every field is always present, and is None where it cannot be computed."""
    past = [record for record in memory.past if record.batch_id != assessment.batch_id]
    return {
        "confusion": describe_confusion(holdout),
        "weights": _weights(assessment, holdout, memory),
        "test": _test(assessment, memory),
        "verdict": _verdict(assessment, holdout),
        "fit": _fit(assessment, holdout),
        "history": {
            "classes": list(holdout.classes),
            "serving_batch_id": memory.serving and memory.serving.batch_id,
            "batches": [_history_row(record) for record in (*past, assessment.record)],
        },
    }


def describe_confusion(holdout: Holdout) -> dict[str, Any]:
    return {
        "classes": list(holdout.classes),
        "counts": holdout.counts.tolist(),
        "joint": holdout.joint.tolist(),
        "sigma_min": holdout.sigma_min,
        "separation": json_number(holdout.separation),
        "rows": holdout.rows,
        "threshold": holdout.threshold,
        "positive_class": holdout.classes[holdout.positive] if len(holdout.classes) == 2 else None,
    }


def _weights(assessment: Assessment, holdout: Holdout, memory: Memory) -> dict[str, Any]:
    estimate = assessment.estimate
    return {
        "classes": list(holdout.classes),
        **{name: json_numbers(getattr(estimate, name, None)) for name in _PER_CLASS},
        "correction_weights": json_numbers(assessment.correction_weights),
        "source_prevalence": json_numbers(holdout.source_prevalence),
        "serving_prevalence": json_numbers(serving_mix(holdout, memory)),
        "method": estimate and estimate.method,
        "confidence_level": assessment.policy.confidence_level,
        "widening": assessment.widening,
        "advice": str(estimate.advice) if estimate and estimate.advice else None,
    }


def _test(assessment: Assessment, memory: Memory) -> dict[str, Any]:
    test = assessment.test
    return {
        "method": test and test.method,
        "statistic": test and json_number(test.statistic),
        "pvalue": test and json_number(test.pvalue),
        "reference": "holdout" if memory.serving is None or assessment.policy.is_paper else "anchor",
    }


def _verdict(assessment: Assessment, holdout: Holdout) -> dict[str, Any]:
    test, fit, gain, serving = assessment.test, assessment.fit, assessment.gain, assessment.serving
    figures: dict[str, Any] = {
        "rows": assessment.rows,
        "effective_rows": assessment.moments.effective_rows,
        "sigma_min": holdout.sigma_min,
        "separation": holdout.separation,
        "statistic": test and test.statistic,
        "pvalue": test and test.pvalue,
        "evidence": assessment.evidence,
        "evidence_threshold": 1 / assessment.policy.alpha,
        "fit_pvalue": fit.pvalue if fit and fit.degrees else None,
        "fit_distance": fit.distance if fit and fit.degrees else None,
        "widening": assessment.widening,
        "expected_gain": gain and gain.value,
        "expected_gain_low": gain and gain.low,
        "expected_gain_share": gain and gain.share,
        "estimated_accuracy": serving and serving.accuracy,
        "estimated_precision": serving and serving.precision,
        "estimated_recall": serving and serving.recall,
        "estimated_loss": serving and serving.loss,
    }
    return {
        "verdict": assessment.verdict.value,
        "action": assessment.action.value,
        "reason": assessment.reason,
        "metric": assessment.policy.metric,
        "returns_to_base": assessment.returns_to_base,
        "figures": {name: json_number(value) for name, value in figures.items()},
    }


def _fit(assessment: Assessment, holdout: Holdout) -> dict[str, Any]:
    fit = assessment.fit
    return {
        "cells": fit and fit.cells.names(holdout.classes),
        "observed": fit and json_numbers(fit.observed),
        "fitted": fit and json_numbers(fit.fitted),
        "statistic": fit and json_number(fit.statistic),
        "degrees": fit and fit.degrees,
        "pvalue": json_number(fit.pvalue) if fit and fit.degrees else None,
        "distance": fit and json_number(fit.distance),
    }


def _history_row(record: BatchRecord) -> dict[str, Any]:
    values = record.to_dict()
    return {name: values[name] for name in _HISTORY_FIELDS}


def json_number(value: float | None) -> float | None:
    return float(value) if value is not None and isfinite(value) else None


def json_numbers(values: Any) -> list[float | None] | None:
    return None if values is None else [json_number(value) for value in values]
